"""Translate a whole song, line for line, and keep its stamps, tags and layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import NamedTuple

from grpo_rewards.languages import is_in_language, script_of
from grpo_rewards.markup import lines_of, parse_line
from grpo_rewards.padding import is_padded
from grpo_rewards.sounds import count_syllables, ending_of, rhyme_scheme, units_of

LONGEST_STANZA, VERSE_LINES = 6, 4  # a longer run of lines, as in an LRC file, is taken four at a time
RHYME_KEEPS = 0.7  # for a rhyme's sake, a line may fall to this share of its best score

Stanza = tuple[str, ...]
# For each text, its translations with their scores. The number says how often these lines were tried before.
Translate = Callable[[list[str], int], list[list[tuple[str, float]]]]


class Candidate(NamedTuple):
    """They sort from worst to best."""

    fits: bool
    score: float
    text: str


def fits(line: str, source: str, syllables: int, language: str) -> bool:
    """Whether a line has its count, in the right language and without padding."""
    return count_syllables(line) == syllables and is_in_language(line, language) and not is_padded(line, source)


class Song:
    """Lines with the same words are one line here, so a chorus has one translation. `language` is the target's."""

    def __init__(self, text: str, language: str, *, by_stanza: bool) -> None:
        self.language, self.by_stanza = language, by_stanza
        self.layout = list(map(parse_line, text.split("\n")))
        spellings: dict[tuple[str, ...], str] = {}
        self.sources = []  # for each line of the layout; empty where there is nothing to translate
        for line in self.layout:
            units = tuple(units_of(line.words))
            is_foreign = units and script_of(line.words) != language
            self.sources.append(spellings.setdefault(units, line.words) if is_foreign else "")
        runs = [tuple(run) for is_sung, run in groupby(self.sources, key=bool) if is_sung]
        self.stanzas = list(dict.fromkeys(stanza for run in runs for stanza in _stanzas(run)))
        self.candidates: dict[str, set[Candidate]] = {source: set() for source in self.sources if source}
        self.chosen: dict[str, Candidate] = {}

    def translate(self, translate: Translate, retries: int) -> None:
        """With `retries`, lines that miss their count or their rhyme are drawn again."""
        wanted = set(self.candidates)
        for attempt in range(1 + retries):
            if self.by_stanza:
                self._draw([stanza for stanza in self.stanzas if wanted.intersection(stanza)], translate, attempt)
                wanted = {source for source in wanted if not self.candidates[source]}  # no reply had as many lines
            self._draw([(source,) for source in self.candidates if source in wanted], translate, attempt)
            self._choose()
            wanted = {source for source in self.candidates if not self._fits(source)} | self._unrhymed()

    def text(self) -> str:
        """A line without a translation stays as it was."""
        return "\n".join(
            line.before + (self.chosen[source].text if source in self.chosen else line.words) + line.after
            for line, source in zip(self.layout, self.sources, strict=True)
        )

    def report(self) -> list[str]:
        """Each line's count beside its target."""
        lines = []
        for source in filter(None, self.sources):
            text = self.chosen[source].text if source in self.chosen else ""
            count, target = count_syllables(text), count_syllables(source)
            if not text:
                note = f"{source}  <- not translated"
            elif count != target:
                note = f"{text}  <- misses"
            else:
                note = text if self._fits(source) else f"{text}  <- padded, or in the wrong language"
            lines.append(f"{count:>3}/{target:<3} {note}")
        return [*lines, f"{sum(map(self._fits, filter(None, self.sources)))} of {len(lines)} lines fit."]

    def _draw(self, parts: list[Stanza], translate: Translate, attempt: int) -> None:
        if not parts:
            return
        for part, translations in zip(parts, translate(["\n".join(part) for part in parts], attempt), strict=True):
            for translation, score in translations:
                lines = lines_of(translation)
                if len(part) == 1 and lines:
                    lines = [" ".join(lines)]
                if len(lines) != len(part):
                    continue
                for source, line in zip(part, lines, strict=True):
                    is_fitting = fits(line, source, count_syllables(source), self.language)
                    self.candidates[source].add(Candidate(is_fitting, score, line))

    def _choose(self) -> None:
        self.chosen = {source: max(candidates) for source, candidates in self.candidates.items() if candidates}
        settled: set[str] = set()  # by an earlier stanza's rhyme
        for group in self._rhyme_groups():
            options = {source: [self.chosen[source]] if source in settled else self._good(source) for source in group}
            rhyming = _best_rhyme(options)
            self.chosen |= rhyming
            settled |= rhyming.keys()

    def _good(self, source: str) -> list[Candidate]:
        """Best first."""
        fitting = sorted((candidate for candidate in self.candidates[source] if candidate.fits), reverse=True)
        return [own for own in fitting if own.score >= fitting[0].score - (1 - RHYME_KEEPS) * abs(fitting[0].score)]

    def _fits(self, source: str) -> bool:
        return source in self.chosen and self.chosen[source].fits

    def _rhyme_groups(self) -> Iterable[list[str]]:
        """The lines of a stanza that rhyme in the source."""
        for stanza in self.stanzas:
            groups = defaultdict(list)
            for letter, source in zip(rhyme_scheme("\n".join(stanza)), stanza, strict=False):
                groups[letter].append(source)
            yield from (group for group in groups.values() if len(group) > 1)

    def _unrhymed(self) -> set[str]:
        unrhymed = set()
        for group in self._rhyme_groups():
            if len(_best_rhyme({source: [self.chosen[source]] for source in group if source in self.chosen})) < len(
                group
            ):
                unrhymed.update(group)
        return unrhymed


def _stanzas(run: Stanza) -> list[Stanza]:
    size = len(run) if len(run) <= LONGEST_STANZA else VERSE_LINES
    return [run[start : start + size] for start in range(0, len(run), size)]


def _best_rhyme(options: dict[str, list[Candidate]]) -> dict[str, Candidate]:
    """For as many lines as possible, candidates that end on one sound, each with a word of its own. Or nothing."""
    by_sound = defaultdict[str, dict[str, Candidate]](dict)
    words = set()
    for source, candidates in options.items():
        for candidate in candidates:
            ending = ending_of(candidate.text)
            if ending and source not in by_sound[ending.sound] and ending not in words:
                by_sound[ending.sound][source] = candidate
                words.add(ending)
    rhymes = [rhyme for rhyme in by_sound.values() if len(rhyme) > 1]
    return max(rhymes, key=lambda rhyme: (len(rhyme), sum(own.score for own in rhyme.values())), default={})
