"""The lyric task for whole stanzas, in countdown.py's form with its rhymes.

Each line of the prompt begins as its translation must: with its syllables, and with braces if it answers a rhyme.
They hold how many lines back that rhyme is, or else the word that a single line should rhyme with.

    ♪6 月亮正在升起        ♪6 The5 moon4 is3 rising1 now0
    ♪6 {1} 光穿过了树隙    ♪6 {now, bough} And5 shining3 through2 the1 bough0
"""

from itertools import starmap, zip_longest

from grpo_rewards.countdown import counted_line
from grpo_rewards.markup import lines_of
from grpo_rewards.parsing import NOTE
from grpo_rewards.singability import rhyme_fit
from grpo_rewards.sounds import ending_of, rhyme_scheme
from grpo_rewards.task import CountedLyricTask, LyricRow


class StanzaLyricTask(CountedLyricTask):
    system_prompt = "Translate the lyric, to be sung, into {target_language}."
    translates_stanzas = True

    def completion(self, translation: str) -> str:
        lines = lines_of(translation)
        endings = [ending and ending.word for ending in map(ending_of, lines)]
        distances = enumerate(_rhyme_distances(rhyme_scheme(translation)))
        answered = [endings[index - distance] if distance else None for index, distance in distances]
        return "\n".join(map(counted_line, lines, answered))

    def _demonstration(self, translation: str, row: LyricRow) -> str:
        if word := _rhyme_met_by(translation, row):
            return counted_line(lines_of(translation)[0], word)
        return self.completion(translation)

    def _targets_met_by(self, translation: str, row: LyricRow) -> LyricRow:
        return super()._targets_met_by(translation, row) | {"rhymes_with": _rhyme_met_by(translation, row)}

    def _prompt(self, row: LyricRow, system_prompt: str | None) -> list[dict[str, str]]:
        lines = lines_of(row["lyric"])
        rhymes = _rhyme_distances(row["rhyme_scheme"]) if len(lines) > 1 else [row.get("rhymes_with")]
        request = "\n".join(starmap(_asked_line, zip_longest(row["syllables"], rhymes, lines)))
        return [{"role": "system", "content": self._system(row, system_prompt)}, {"role": "user", "content": request}]


def _asked_line(count: int | None, rhyme: int | str | None, line: str | None) -> str:
    """Any part may be missing, since a reference need not have as many lines as its source."""
    return " ".join(filter(None, [f"{NOTE}{count}" if count else "", f"{{{rhyme}}}" if rhyme else "", line]))


def _rhyme_distances(scheme: str) -> list[int]:
    """Return how many lines back each line's letter last stood, or 0 if it is new."""
    earlier = [scheme.rfind(letter, 0, index) for index, letter in enumerate(scheme)]
    return [index - place if place >= 0 else 0 for index, place in enumerate(earlier)]


def _rhyme_met_by(translation: str, row: LyricRow) -> str | None:
    word = row.get("rhymes_with")
    return word if len(lines_of(translation)) == 1 and rhyme_fit(translation, "A", word) else None


lyrics_stanzas = StanzaLyricTask("lyrics_stanzas")
