"""The texts of a rollout that can be searched, as SQL, and the patterns that search them."""

import re
from typing import Literal, NamedTuple

from grpo.view.store import Store

Within = Literal["completion", "prompt", "replies"]
HAN = "\u3040-\u30ff\u3400-\u9fff"  # and kana. Both are written without spaces, so each character counts as a word
LETTER = rf"[^\W{HAN}]"  # of a word that spaces set apart
# The keys that a parser adds to a tool call. The model has not written them.
CALL_KEYS = '"id": "[^"]*", |"type": "function", |"function": '


class Excerpt(NamedTuple):
    before: str
    match: str
    after: str


def text_sql(store: Store, within: Within) -> str:
    """Return the SQL for what the model wrote, what it was asked, or what its tools and its environment replied."""
    if within == "prompt":
        return f"coalesce({_joined('prompt_messages')}, prompt)"
    if within == "replies":
        return _joined("list_filter(messages, lambda _turn: _turn.role != 'assistant')")
    parsed = _joined("list_filter(messages, lambda _turn: _turn.role = 'assistant')")
    return f"coalesce({store.or_null('sampled_text')}, {parsed})"


def _joined(messages: str) -> str:
    # The names that a query makes up start with _ or #, so that they are not taken for a column of the data.
    calls = f"regexp_replace(_turn.tool_calls, '{CALL_KEYS}', '', 'g')"
    turn = f"concat_ws(chr(10), _turn.reasoning_content, _turn.content, {calls})"
    return f"array_to_string(list_transform({messages}, lambda _turn: {turn}), chr(10))"


def sql_pattern(text: str, *, whole_words: bool) -> str:
    """Return a regular expression for DuckDB that matches this text, in any letter case."""
    escaped = re.sub(r"[^\w\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)
    no_letter = rf"[^\pL\pN_]|[{HAN}]"
    start = f"(?:^|{no_letter})" if whole_words and re.match(LETTER, text[0]) else ""
    end = f"(?:$|{no_letter})" if whole_words and re.match(LETTER, text[-1]) else ""
    return f"(?i){start}{escaped}{end}"


def python_pattern(text: str, *, whole_words: bool) -> re.Pattern[str]:
    start = f"(?<!{LETTER})" if whole_words and re.match(LETTER, text[0]) else ""
    end = f"(?!{LETTER})" if whole_words and re.match(LETTER, text[-1]) else ""
    return re.compile(start + re.escape(text) + end, re.IGNORECASE)


def excerpt(text: str, pattern: re.Pattern[str] | None, size: int) -> Excerpt:
    """Return about `size` characters around the pattern's first match, or else from the start."""
    match = pattern.search(text) if pattern else None
    start, end = match.span() if match else (0, 0)
    first = max(0, start - size // 2)
    last = max(first + size, end)
    opening = "…" if first > 0 else ""
    closing = "…" if len(text) > last else ""
    return Excerpt(opening + text[first:start], text[start:end], text[end:last] + closing)
