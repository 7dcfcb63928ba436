"""Separate the sung words of one line from its markup: time stamps, tags, headings, credits and chords.

[00:12.50][G]Amazing [C]grace (x2)
|-- before -||----- body ---||after|       the words are "Amazing grace"
"""

import html
import re
from typing import NamedTuple

from grpo_rewards.credits import CREDIT

TIME = r"(?:\d{1,2}:)?\d{1,3}:\d{1,2}(?:[.,:]\d{1,3})?"
_REPEAT = r"(?:[x×] ?\d|\d ?[x×])"
_NUMBERING = rf"(?: ?(?:[\d一二三四五六]{{1,2}}|one|two|three|four|five))?(?: ?{_REPEAT})?"
_SECTION = (
    r"(?:intro|outro|verse|(?:pre|post)[- ]?chorus|chorus|refrain|bridge|interlude|instrumental"
    rf"|前奏|间奏|間奏|尾奏|主歌|副歌|桥段|橋段){_NUMBERING}"
)
# Alone on a line these may well be sung, so they are headings only in parentheses or before a colon.
_HEADING = rf"(?:{_SECTION}|(?:repeat |重[复複]){_SECTION}|(?:hook|(?:[a-z]{{3,9}} )?solo|repeat|重[复複]){_NUMBERING})"
_SINGER = r"(?:男女|[男女合][声聲唱]?|both)"
_PITCH, _QUALITY = "[A-G][#b♯♭]?", r"(?:\(?(?:maj|min|dim|aug|sus|add)|[mM+°*]|[(/]?[#b-]?(?:1[13]|[2-9])\)?)"
_CHORD = rf"(?-i:{_PITCH}{_QUALITY}{{0,4}}+(?:/{_PITCH})?|N\.?C\.?)"
TAG = r"</?(?:[biuvc]|font|lang)(?:[ .][^<>]{0,80})?>|\{\\[^{}]{0,80}\}"  # of SRT and WebVTT
_ENTITY = re.compile(r"&(?:amp|lt|gt|nbsp|lrm|rlm|quot|apos|#\d{2,5});")

_BRACKETED = r"\[[a-z]{2,8}:(?:[^\[\]]|\[[^\[\]]*+\])*+\]|\[[^\[\]]{0,80}\]|【[^【】]{0,80}】"  # [ti:Title], [Verse 1]
_LABEL = rf"[(（](?:{_HEADING}|{_SINGER})[)）]|(?:{_HEADING}|{_SINGER}) ?[:：]"
_TABLATURE = r"[a-g] ?\|[-\d|hpbx/\\~ ]{4,}+"
_WHOLE_LINE = rf"(?:{_SECTION}(?: ?\({_REPEAT}\))?|capo \d(?:[a-z]{{2}} fret)?|\{{[^{{}}]*+\}}|# .*+|{_TABLATURE})\s*$"
_LEAD = re.compile(rf"(?:\s|{_BRACKETED}|<{TIME}>|{TAG}|{_LABEL}|{CREDIT}|{_WHOLE_LINE})*+", re.IGNORECASE)
_TRAIL = re.compile(rf"(?:[(（\[]{_REPEAT}[)）\]]|(?<= )[x×]\d)\Z", re.IGNORECASE)
_AMONG_WORDS = re.compile(rf"(<{TIME}>|\[{TIME}\]|\[{_CHORD}\]|{TAG})", re.IGNORECASE)
_CHORDS = re.compile(rf"(?i:{_SECTION} )?[\s|(:]*+(?:{_CHORD}(?:[\s|()/%.:-]++|\Z))++(?:{_REPEAT}\)?)?\s*+")


class Line(NamedTuple):
    """A line in three parts, which together spell it."""

    before: str
    body: str = ""  # the words, with any chords, stamps or tags among them
    after: str = ""
    is_interleaved: bool = False  # it has no words, but does not end a stanza: a row of chords, or a cue's times

    @property
    def words(self) -> str:
        words, marks = _AMONG_WORDS.subn("", self.body)
        words = _ENTITY.sub(lambda entity: html.unescape(entity[0]), words)
        return " ".join(words.split()) if marks else words

    @property
    def has_markup(self) -> bool:
        """Whether markup stands before or among the words."""
        return bool(self.before.strip() or _AMONG_WORDS.search(self.body))

    @property
    def marks(self) -> list[tuple[str, str]]:
        """The markup among the words, each piece with all the words before it."""
        pieces = _AMONG_WORDS.split(self.body)
        return [("".join(pieces[:index:2]), pieces[index]) for index in range(1, len(pieces), 2)]


def parse_line(line: str, start: int = 0) -> Line:
    """Parse a line whose first `start` characters are known to be markup."""
    if _CHORDS.fullmatch(line, start):
        return Line(line, is_interleaved=True)
    start = lead.end() if (lead := _LEAD.match(line, start)) else start
    if _CHORDS.fullmatch(line, start) or _is_only_marks(line):
        return Line(line, is_interleaved=not re.search(TIME, line))
    end = max(start, len(line.rstrip()))
    if trail := _TRAIL.search(line, max(start, end - 8), end):
        end = max(start, len(line[: trail.start()].rstrip()))
    return Line(line[:start], line[start:end], line[end:])


def _is_only_marks(line: str) -> bool:
    return bool(line.strip()) and not _AMONG_WORDS.sub("", line).strip()
