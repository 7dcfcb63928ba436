"""What a lyric file holds besides the words that are sung: time stamps, tags and headings."""

import re
from typing import NamedTuple

_TIME = r"\d{1,3}:\d{1,2}(?:[.:]\d{1,3})?"
_SECTION = (
    r"(?:intro|outro|verse|(?:pre|post)[- ]?chorus|chorus|refrain|bridge|hook|interlude|instrumental|solo|repeat"
    r"|前奏|间奏|間奏|尾奏|主歌|副歌|桥段|橋段|重复|重複)(?: ?[\d一二三四五六]{1,2})?(?: ?[x×] ?\d| ?\d ?[x×])?"
)
# Before the words: stamps, tags such as [ti:Title], and headings such as [Verse 1], (Chorus) or Chorus:
_LEAD = re.compile(
    rf"(?:\s|\[[a-z]{{2,8}}:.*\]\s*$|\[[^\[\]]{{0,80}}\]|【[^【】]{{0,80}}】|[(（]{_SECTION}[)）]|{_SECTION} ?[:：]"
    rf"|(?:作词|作詞|作曲|编曲|編曲|词|詞|曲) ?[:：].*|(?:verse \d|chorus)\s*$)*+",
    re.IGNORECASE,
)
_TRAIL = re.compile(rf"(?:\[{_TIME}\]|<{_TIME}>|[(（\[](?:[x×] ?\d|\d ?[x×])[)）\]])\Z", re.IGNORECASE)
_WORD_STAMP = re.compile(rf"<{_TIME}>|\[{_TIME}\]")


class Line(NamedTuple):
    """`words` is empty for a line that is not sung. Stamps between words fit no translation, so they are dropped."""

    before: str
    words: str
    after: str


def parse_line(line: str) -> Line:
    start = lead.end() if (lead := _LEAD.match(line)) else 0
    end = max(start, len(line.rstrip()))
    if trail := _TRAIL.search(line, max(start, end - 16), end):
        end = max(start, len(line[: trail.start()].rstrip()))
    return Line(line[:start], _WORD_STAMP.sub("", line[start:end]).strip(), line[end:])


def lines_of(text: str) -> list[str]:
    """The words of each line that is sung."""
    return [words for line in text.splitlines() if (words := parse_line(line).words)]
