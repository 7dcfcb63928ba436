"""A reward for tasks whose answer is a few words. It gives partial credit, so a weak model has something to climb."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_rewards.parsing import TextOrMessages, text_of

_NUMBER = re.compile(r"((?<!\w)-?\d+(?:[.,]\d+)*(?!\w))")  # its sign and its point are no punctuation
_THOUSANDS = re.compile(r",(?=\d{3}(?!\d))")
_WITHIN_WORDS = re.compile("['\u2019`]")  # these marks are dropped, where other punctuation parts two words
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, in which each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def word_f1(completions: Sequence[TextOrMessages], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Score the F1 of the completion's words against the best of the row's answers, or None if no answer has a word."""
    scores = []
    for completion, cell in zip(completions, answer, strict=True):
        found = _words(text_of(completion))
        references = filter(None, map(_words, _answers_in(cell)))
        scores.append(max((_f1(found, expected) for expected in references), default=None))
    return scores


def _answers_in(cell: Any) -> list[str]:
    """Return a cell's answers as text. A table's empty cell may be None or NaN, and its whole number a float."""
    if isinstance(cell, Mapping):
        if "text" not in cell:
            raise ValueError(f"word_f1 needs text in `answer`, or a list of texts. It has the keys {list(cell)}.")
        return _answers_in(cell["text"])  # as SQuAD stores its answers
    if isinstance(cell, list | tuple):
        return [text for item in cell for text in _answers_in(item)]
    if isinstance(cell, float):
        return [] if math.isnan(cell) else [str(cell).removesuffix(".0")]
    return [] if cell is None else [str(cell)]


def _f1(found: Counter[str], expected: Counter[str]) -> float:
    return 2 * (found & expected).total() / (found.total() + expected.total())


def _words(text: str) -> Counter[str]:
    """Count a text's words, without regard to case or punctuation."""
    parts = _NUMBER.split(unicodedata.normalize("NFKC", text).casefold())
    numbers = [_THOUSANDS.sub("", number) for number in parts[1::2]]
    prose = _WITHIN_WORDS.sub("", " ".join(parts[::2]))
    spaced = "".join(" " if unicodedata.category(character).startswith("P") else character for character in prose)
    return Counter([*numbers, *_WORD.findall(spaced)])
