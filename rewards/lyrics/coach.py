"""An environment that tells the model which lines miss their count or their rhyme, and lets it revise."""

from typing import Any

from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.singability import rhyme_target, syllable_target
from grpo_rewards.lyrics.sounds import count_syllables, ending_of
from grpo_rewards.parsing import TextOrMessages, answer_of


class LyricCoach:
    """Asks for up to `revisions` rewrites. Rewards see the last turn, so it is the final revision that is scored."""

    def __init__(self, revisions: int = 2) -> None:
        self._revisions = revisions

    def reset(self, lyric: str, answer: Any = None, syllables: Any = None, rhyme_scheme: Any = None, **_: Any) -> None:
        """Take the targets from the row, or else from the reference as the rewards do, or else from the source."""
        self._counts = syllable_target(syllables, answer or lyric)
        self._scheme = rhyme_target(rhyme_scheme, answer or lyric)
        self._revisions_left = self._revisions

    def user_turn(self, messages: TextOrMessages) -> str | None:
        faults = self._faults(lines_of(answer_of(messages)))
        if not faults or self._revisions_left <= 0:
            return None
        self._revisions_left -= 1
        return " ".join([*faults, "Write it all again."])

    def _faults(self, lines: list[str]) -> list[str]:
        if not lines:
            return ["There is no translation in the format that was asked for."]
        if len(lines) != len(self._counts):
            return [f"That has {len(lines)} line(s), not {len(self._counts)}."]
        faults = []
        for number, (line, wanted) in enumerate(zip(lines, self._counts, strict=True), 1):
            count = count_syllables(line)
            if count != wanted:
                faults.append(f"Line {number} has {count} syllable(s), not {wanted}.")
        endings = list(map(ending_of, lines))
        for index, (letter, ending) in enumerate(zip(self._scheme, endings, strict=False)):
            first = self._scheme.index(letter)
            if first < index and not (ending and ending.rhymes_with(endings[first])):
                faults.append(f"Line {index + 1} must rhyme with line {first + 1}, on another word.")
        return faults


lyric_coach = LyricCoach
