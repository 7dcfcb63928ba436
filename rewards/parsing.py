"""The one parser of completions. It only ever scans forwards, so any text takes linear time."""

import re
from collections.abc import Sequence
from typing import Any

TextOrMessages = str | Sequence[dict[str, Any]]

BLOCKS = ("why1", "why2", "why3", "answer")
TAGS = tuple(tag for block in BLOCKS for tag in (f"<{block}>", f"</{block}>"))
NOTE = "♪"  # with a count, it begins each line of the counted form:  ♪4 The3 moon2 is1 high0

_COUNTED = re.compile(f"{NOTE}[0-9]")
# A rhyme in braces, or a count. A longer run of digits stays in the answer, or a model could run on at no cost.
_NOT_SUNG = re.compile(rf"{NOTE}[0-9]+ ?\{{[^{{}}\n]*\}}?|{NOTE}|(?<![0-9])[0-9]{{1,3}}(?![0-9])")
_OPEN_ANSWER, _CLOSE_ANSWER = (re.compile(tag, re.IGNORECASE | re.ASCII) for tag in TAGS[-2:])
_SURROGATE = re.compile("[\ud800-\udfff]")
_JOINTS = [re.compile(rf"</{block}>\s*<{following}>") for block, following in zip(BLOCKS, BLOCKS[1:], strict=False)]


def text_of(completion: TextOrMessages) -> str:
    text = completion if isinstance(completion, str) else completion[-1]["content"] if completion else ""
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


def is_well_formed(completion: TextOrMessages) -> bool:
    """Return whether the four blocks occur in order, none empty, with only white space between them."""
    text = text_of(completion)
    if (start := text.find(TAGS[0])) < 0:
        return False
    body = start + len(TAGS[0])
    for joint in _JOINTS:  # the earliest joint leaves the most room for the rest, so it never backtracks
        if not (found := joint.search(text, body + 1)):
            return False
        body = found.end()
    return text.find(TAGS[-1], body + 1) >= 0


def references_of(answer: Sequence[Any], references: Sequence[Any] | None) -> list[list[str]]:
    """Return each row's references: its `answer`, and then its other `references`."""
    rows = zip(answer, references or [None] * len(answer), strict=True)
    return [list(dict.fromkeys([*_texts(first), *filter(None, _texts(others))])) for first, others in rows]


def _texts(value: Any) -> list[str]:
    return [str(text) for text in (value if isinstance(value, list | tuple) else [value]) if text is not None]
