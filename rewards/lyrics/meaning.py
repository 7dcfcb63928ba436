"""Continuous rewards for agreement with the references, from 0 to 1. They need no tokenizer."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from grpo_rewards.lyrics.inputs import references_of
from grpo_rewards.lyrics.languages import HAN, normalise, script_of
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.parsing import TextOrMessages, answer_of

# What unrelated English lines score on `similarity`'s scale, by sharing common letters.
ENGLISH_CHANCE = 0.15

_TOKEN = re.compile(rf"[^\W{HAN}]+|\S")  # a word, or else one character
_NOT_A_LETTER = re.compile(r"[\W_]+")


def chrf(
    completions: Sequence[TextOrMessages], answer: Sequence[Any], references: Sequence[Any] | None = None, **_: Any
) -> list[float]:
    """Score sacrebleu's chrF against the closest reference."""
    return _score(CHRF(), normalise, completions, references_of(answer, references))


def bleu_smooth(
    completions: Sequence[TextOrMessages], answer: Sequence[Any], references: Sequence[Any] | None = None, **_: Any
) -> list[float]:
    """Score smoothed BLEU on words and Chinese characters, up to the n-gram order that the answer's length allows."""
    metric = BLEU(tokenize="none", effective_order=True, force=True)
    return _score(metric, _tokenized, completions, references_of(answer, references))


def similarity(text: str, references: Sequence[str]) -> float:
    """Return a variant of chrF on which an unrelated line scores next to nothing in either language.

    Case and punctuation do not count, precision counts as much as recall, Chinese n-grams stop at 3 characters,
    and English scores below chance are squeezed towards 0, keeping their order.
    """
    if not references:
        return 0.0
    is_chinese = script_of(references[0]) == "zh"
    metric = CHRF(char_order=3 if is_chinese else 6, beta=1)
    score = _sentence_score(metric, _letters(text), [_letters(reference) for reference in references])
    return score if is_chinese else max(score / 10, (score - ENGLISH_CHANCE) / (1 - ENGLISH_CHANCE))


def _tokenized(text: str) -> str:
    return " ".join(_TOKEN.findall(normalise(text)))


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", normalise("".join(lines_of(text))).casefold()) or text


def _score(
    metric: BLEU | CHRF, clean: Callable[[str], str], completions: Sequence[TextOrMessages], references: list[list[str]]
) -> list[float]:
    def sung(text: str) -> str:
        return clean("\n".join(lines_of(text)) or text)

    return [
        _sentence_score(metric, sung(answer_of(completion)), list(map(sung, row_references)))
        for completion, row_references in zip(completions, references, strict=True)
    ]


def _sentence_score(metric: BLEU | CHRF, text: str, references: list[str]) -> float:
    return min(1.0, metric.sentence_score(text, references).score / 100) if text and references else 0.0
