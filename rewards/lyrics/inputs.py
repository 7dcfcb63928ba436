"""What the lyric rewards read: a completion in the format of four blocks, and the optional columns of its row."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from grpo_rewards.parsing import TextOrMessages, text_of

Column = Sequence[Any] | None

BLOCKS = ("why1", "why2", "why3", "answer")
TAGS = tuple(tag for block in BLOCKS for tag in (f"<{block}>", f"</{block}>"))
PLACEHOLDER = "the translation alone"  # what the system prompt shows in the answer block

_JOINTS = [re.compile(rf"</{block}>\s*<{following}>") for block, following in pairwise(BLOCKS)]


def is_well_formed(completion: TextOrMessages) -> bool:
    """Return whether the four blocks occur in order, none empty, with only white space between them."""
    text = text_of(completion)
    start = text.find(TAGS[0])
    if start < 0:
        return False
    body = start + len(TAGS[0])
    for joint in _JOINTS:  # the earliest joint leaves the most room for the rest, so the search never backtracks
        found = joint.search(text, body + 1)
        if not found:
            return False
        body = found.end()
    return text.find(TAGS[-1], body + 1) >= 0


def each(column: Column, completions: Sequence[TextOrMessages]) -> Sequence[Any]:
    """Return an optional column's values, or a None for each completion if the column is missing."""
    return [None] * len(completions) if column is None else column


def references_of(answer: Sequence[Any], references: Column) -> list[list[str]]:
    """Return each row's references: its `answer`, and then its other `references`."""
    rows = zip(answer, references or [None] * len(answer), strict=True)
    return [list(dict.fromkeys([*_texts(first), *filter(None, _texts(others))])) for first, others in rows]


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    return [str(text) for text in values if text is not None]
