"""Continuous rewards for agreement with the references, from 0 to 1."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import CHRF

from grpo_rewards.parsing import Completion, answer_of, references_of

_PUNCTUATION = str.maketrans("。、“”‘’「」", '.,""\'\'""')


def normalise(text: str) -> str:
    """Full-width forms become their plain ones."""
    return unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)


def chrf(
    completions: Sequence[Completion], answer: Sequence[Any], references: Sequence[Any] | None = None, **_: Any
) -> list[float]:
    """sacrebleu's chrF against the closest reference."""
    return [
        CHRF().sentence_score(normalise(answer_of(completion)), [normalise(text) for text in own]).score / 100
        for completion, own in zip(completions, references_of(answer, references), strict=True)
    ]
