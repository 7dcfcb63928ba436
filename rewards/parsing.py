"""Find the text and the answer of a completion. The parser only scans forwards, so any text takes linear time."""

import re
from collections.abc import Sequence
from typing import Any

TextOrMessages = str | Sequence[dict[str, Any]]

NOTE = "♪"  # a note and a count begin each line of the counted form:  ♪4 The3 moon2 is1 high0

_COUNTED = re.compile(f"{NOTE}[0-9]")
# A rhyme in braces, or a count. A longer run of digits stays in the answer, or a model could run on at no cost.
_NOT_SUNG = re.compile(rf"{NOTE}[0-9]+ ?\{{[^{{}}\n]*\}}?|{NOTE}|(?<![0-9])[0-9]{{1,3}}(?![0-9])")
_OPEN_ANSWER = re.compile("<answer>", re.IGNORECASE | re.ASCII)
_CLOSE_ANSWER = re.compile("</answer>", re.IGNORECASE | re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(completion: TextOrMessages) -> str:
    if not completion:
        return ""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return _SURROGATE.sub("\ufffd", text or "")  # tokenizers cannot encode a lone surrogate


def answer_of(completion: TextOrMessages) -> str:
    """Return the first answer block's stripped text (tags in any case), the counted form's words, or nothing."""
    text = text_of(completion)
    if is_counted(text):
        return "\n".join(line.strip() for line in _NOT_SUNG.sub("", text).strip().splitlines())
    opening = _OPEN_ANSWER.search(text)
    closing = opening and _CLOSE_ANSWER.search(text, opening.end())
    return text[opening.end() : closing.start()].strip() if opening and closing else ""


def is_counted(completion: TextOrMessages) -> bool:
    return _COUNTED.match(text_of(completion)) is not None
