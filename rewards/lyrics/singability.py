"""Rewards for fitting the tune, from 0 to 1."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from grpo_rewards.lyrics.inputs import Column, each
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.sounds import count_syllables, ending_of
from grpo_rewards.lyrics.sounds import rhyme_scheme as scheme_of
from grpo_rewards.parsing import TextOrMessages, answer_of


def syllables(
    completions: Sequence[TextOrMessages], answer: Column = None, syllables: Column = None, **_: Any
) -> list[float | None]:
    """Score each line's count against `syllables`, or else the reference's. A missing or extra line scores 0."""
    rows = zip(completions, each(syllables, completions), each(answer, completions), strict=True)
    return [syllable_fit(answer_of(text), syllable_target(given, reference)) for text, given, reference in rows]


def rhyme(
    completions: Sequence[TextOrMessages],
    answer: Column = None,
    rhyme_scheme: Column = None,
    rhymes_with: Column = None,
    **_: Any,
) -> list[float | None]:
    """Score the share of the target's rhymes that the answer has, or None if there are none, as in one line."""
    schemes = map(rhyme_target, each(rhyme_scheme, completions), each(answer, completions))
    rows = zip(completions, schemes, each(rhymes_with, completions), strict=False)
    return [rhyme_fit(answer_of(completion), scheme, word) for completion, scheme, word in rows]


def syllable_target(given: Any, text: str | None) -> tuple[int, ...]:
    """Return the counts in `given`, a number, a list or text such as "7, 7, 5". Without any, count `text`'s lines."""
    counts = tuple(int(float(count)) for count in re.findall(r"[0-9]+(?:\.0)?", str(given)))
    return counts or tuple(map(count_syllables, lines_of(text or "")))


def rhyme_target(given: str | None, text: str | None) -> str:
    return "".join(filter(str.isalpha, str(given or ""))).upper() or scheme_of(text or "")


def syllable_fit(text: str, target: Sequence[int]) -> float | None:
    if not target:
        return None
    lines = lines_of(text)
    pairs = zip(map(count_syllables, lines), target, strict=False)
    total = sum(max(0.0, 1 - abs(count - wanted) / max(1, wanted)) for count, wanted in pairs)
    return total / max(len(lines), len(target))


def rhyme_fit(text: str, scheme: str, rhymes_with: str | None = None) -> float | None:
    """Return the share of the scheme's rhymes that the text has. Repeating a word does not count as a rhyme.

    A scheme of one line has no rhyme, unless `rhymes_with` gives it a word to answer.
    """
    if rhymes_with and len(scheme) == 1:
        ending = ending_of(" ".join(lines_of(text)[:1]))
        asked = ending_of(rhymes_with)
        return float(ending is not None and ending.rhymes_with(asked))
    wanted = len(scheme) - len(set(scheme))
    if not wanted:
        return None
    words = defaultdict(set)
    for letter, line in zip(scheme, lines_of(text), strict=False):
        ending = ending_of(line)
        if ending:
            words[letter, ending.sound].add(ending.word)
    return sum(len(rhyming) - 1 for rhyming in words.values()) / wanted
