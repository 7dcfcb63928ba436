"""What `--best` does with lyrics: find translations of each line, score them, and choose among them.

The same model proposes and judges, so a better model gives a better song, trained or not.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from grpo.data.task import TextModel
from grpo_rewards.lyrics.back_translation import Translated, posteriors
from grpo_rewards.lyrics.choice import choose, near_best, rhyming
from grpo_rewards.lyrics.line_search import can_be_searched, has_a_stray_symbol, request_for, texts_of
from grpo_rewards.lyrics.song import SungLine, fits
from grpo_rewards.lyrics.sounds import Ending, ending_of

BEAMS = 48
MORE_BEAMS = 128  # for a line of which too few translations fit
FINALISTS = 12  # the likeliest translations of a line, which are scored
RHYMING_FINALISTS = 4  # those that are scored besides, for a rhyme that is still missing

Translation = tuple[SungLine, str]


@dataclass
class Search:
    model: TextModel
    rhyme_groups: Sequence[Sequence[SungLine]]
    finish: Callable[[SungLine, str], str]  # converts a translation to the script that is wanted
    score: Callable[[list[Translation]], list[float]] | None = None  # in place of the model's own judgement
    _found: dict[SungLine, list[str]] = field(default_factory=dict)  # the lines that fit, the likeliest first

    def run(self, drawn: Mapping[SungLine, Sequence[str]], alternatives: int = 0) -> None:
        """Choose a translation for each of these lines. Those that were drawn for it compete with those found."""
        lines = list(drawn)
        self._find(lines, BEAMS)
        self._find([line for line in lines if len(self._found.get(line, ())) <= alternatives], MORE_BEAMS)
        finalists = [(line, text) for line in lines for text in drawn[line] if not has_a_stray_symbol(text, line)]
        for line, texts in self._found.items():
            finalists += [(line, text) for text in texts[: max(FINALISTS, 1 + alternatives)]]
        self._add(finalists)
        choose(lines, self.rhyme_groups)

        self._add(self._rhyming_finalists())
        choose(lines, self.rhyme_groups)

    def _find(self, lines: Iterable[SungLine], beams: int) -> None:
        lines = list(filter(can_be_searched, lines))
        found = self._fitting([(line, None) for line in lines], beams)
        for line, texts in zip(lines, found, strict=True):
            self._found[line] = list(dict.fromkeys([*texts, *self._found.get(line, ())]))

    def _fitting(self, wishes: Sequence[tuple[SungLine, Ending | None]], beams: int) -> list[list[str]]:
        found = self.model.search_lines([request_for(line, rhyme) for line, rhyme in wishes], beams)
        return [
            [text for text in texts_of(line, each) if fits(text, line.source, line.syllables, line.language)]
            for (line, _), each in zip(wishes, found, strict=True)
        ]

    def _rhyming_finalists(self) -> list[Translation]:
        """Return more translations for the groups that do not rhyme yet.

        A drafted line fixes its group's sound, which is worth a search of its own. In any other group, a line offers
        what the first search found on a sound that another line can take.
        """
        finalists: list[Translation] = []
        wishes: list[tuple[SungLine, Ending | None]] = []
        for group in self.rhyme_groups:
            if len(rhyming(group)) == len(group):
                continue
            open_lines = [line for line in group if line in self._found and not line.is_drafted]
            draft = next((line for line in group if line.is_drafted), None)
            if draft:
                wishes += [(line, ending_of(draft.text)) for line in open_lines if not _rhyme(line, draft)]
            else:
                finalists += [(line, text) for line in open_lines for text in self._found_rhymes(line, group)]
        for (line, _), texts in zip(wishes, self._fitting(wishes, BEAMS), strict=True):
            finalists += [(line, text) for text in texts[:FINALISTS]]
        return finalists

    def _found_rhymes(self, line: SungLine, group: Sequence[SungLine]) -> list[str]:
        others = (candidate for other in group if other is not line for candidate in near_best(other))
        endings = [ending for candidate in others if (ending := ending_of(candidate.text))]

        def rhymes(text: str) -> bool:
            own = ending_of(text)
            return any(ending.rhymes_with(own) for ending in endings)

        return list(islice(filter(rhymes, self._found[line][FINALISTS:]), RHYMING_FINALISTS))

    def _add(self, translations: Iterable[Translation]) -> None:
        """Score the translations that are new, and make candidates of them."""
        finished = dict.fromkeys((line, self.finish(line, text)) for line, text in translations)
        new = [(line, text) for line, text in finished if all(text != known.text for known in line.candidates)]
        if not new:
            return
        if self.score:
            scores = self.score(new)
        else:
            scores = posteriors(self.model, [Translated(line.source, text, line.direction) for line, text in new])
        for (line, text), score in zip(new, scores, strict=True):
            line.candidates.add(line.candidate(text, score))


def _rhyme(first: SungLine, second: SungLine) -> bool:
    return len(rhyming([first, second])) == 2
