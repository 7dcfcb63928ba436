"""The classic rewards: format, language, and scores in steps."""

from collections.abc import Sequence
from typing import Any

from grpo_rewards.languages import is_in_language, script_of
from grpo_rewards.parsing import TAGS, Completion, answer_of, is_well_formed, text_of


def xmlcount(completions: Sequence[Completion], **_: Any) -> list[float]:
    """0.125 for each tag that occurs exactly once, less 0.001 for each character after the last `</answer>`."""
    scores = []
    for text in map(text_of, completions):
        trailing = text.rpartition(TAGS[-1])[2].strip() if TAGS[-1] in text else ""
        scores.append(max(0.0, 0.125 * sum(text.count(tag) == 1 for tag in TAGS) - 0.001 * len(trailing)))
    return scores


def soft_format(completions: Sequence[Completion], **_: Any) -> list[float]:
    """0.5 if all eight tags occur, in any order."""
    return [0.5 * all(tag in text for tag in TAGS) for text in map(text_of, completions)]


def strict_format(completions: Sequence[Completion], **_: Any) -> list[float]:
    """1 if the four blocks occur in order, none empty, with only white space between them."""
    return [float(is_well_formed(completion)) for completion in completions]


def language(completions: Sequence[Completion], answer: Sequence[str], **_: Any) -> list[float]:
    """1 if the answer is in the reference's language."""
    pairs = zip(map(answer_of, completions), answer, strict=True)
    return [float(is_in_language(text, script_of(reference), reference=reference)) for text, reference in pairs]
