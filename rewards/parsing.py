"""Find the text and the answer of a completion. The parser only scans forwards, so any text takes linear time."""

import re
from collections.abc import Sequence
from typing import Any

TextOrMessages = str | Sequence[dict[str, Any]]

NOTE = "♪"  # in the noted form, a note begins each line, and a line break ends the last:  ♪ The moon ♪ is high

_OPEN_ANSWER = re.compile("<answer>", re.IGNORECASE | re.ASCII)
_CLOSE_ANSWER = re.compile("</answer>", re.IGNORECASE | re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(completion: TextOrMessages) -> str:
    if not completion:
        return ""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return _SURROGATE.sub("\ufffd", text or "")  # tokenizers cannot encode a lone surrogate


def answer_of(completion: TextOrMessages) -> str:
    """Return the first answer block's stripped text (tags in any case), the noted form's lines, or nothing."""
    text = text_of(completion)
    opening = _OPEN_ANSWER.search(text)
    if is_noted(text) and not opening:
        lines = text.partition("\n")[0].split(NOTE)
        return "\n".join(filter(None, map(str.strip, lines)))
    closing = opening and _CLOSE_ANSWER.search(text, opening.end())
    return text[opening.end() : closing.start()].strip() if opening and closing else ""


def is_noted(completion: TextOrMessages) -> bool:
    return text_of(completion).lstrip(" ").startswith(NOTE)
