"""Separate the sung words of a lyric from its markup: time stamps, tags, headings, credits, chords and cues.

[00:12.50][G]Amazing [C]grace (x2)
|-- before -||----- body ---||after|       the words are "Amazing grace"
"""

import html
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

# A credit line, such as "Composed by: Ann" or "混音 : 小明", names a role. Credits are matched in any case.
_ROLE = (
    r"(?:[作填] ?[词詞]|[作编編谱譜] ?曲|[词詞曲]|[演主]唱|原唱|翻唱|演奏|歌手|歌名|[专專][辑輯]|[制製]作"
    r"|[监監][制製]|出品|[发發]行|企[划劃]"
    r"|[统統][筹籌]|[混录錄]音|[缩縮]混|母[带帶]|[后後]期|[和人][声聲]|配唱|[编編][写寫辑輯]|翻[译譯]|吉他|[贝貝]斯|鼓|[钢鋼]琴|[键鍵][盘盤]"
    r"|[大中小]提琴|和音|策[划劃]|[总總][监監]|violin|cello|isrc"
    r"|弦[乐樂]|[变變][调調][夹夾]|(?:lyricist|composer|arranger|(?:song)?writer|producer|engineer|artist|singer|guitar"
    r"|(?:backing )?vocal|keyboard|drum|string)s?|lyrics|words|music|written|composed|arranged|arrangement|produced"
    r"|performed|sung|translated|translation|(?:mix|master|record)(?:ed|ing)|mix|bass|piano|title|album|tuning|tempo"
    r"|key|capo|[os]p)"
)
# What may stand around a role, as in "Executive producer:", "Words and music by:" or "混音工程师 Mixing Engineer:".
_BEFORE_A_ROLE = r"(?:executive |lead |co-|音[乐樂]|[总總电電木])"
_AFTER_A_ROLE = r"(?:[ /&,、]|and|by|at|studio|\(s\)|工程|[师師人室棚手]|助理|公司|[处處]理)"
_NOT_A_NAME = r"(?-i: [a-z]+ [a-z]+ [a-z])"  # as in "Music: my only friend"
_CREDIT = (
    rf"{_BEFORE_A_ROLE}?{_ROLE}(?:{_ROLE}|{_AFTER_A_ROLE}){{0,12}}+(?:[:：](?!{_NOT_A_NAME})|(?-i:(?<= by )[A-Z])).*"
)

_TIME = r"(?:\d{1,2}:)?\d{1,3}:\d{1,2}(?:[.,:]\d{1,3})?"
_REPEAT = r"(?:[x×] ?\d|\d ?[x×])"
_NUMBERING = rf"(?: ?(?:[\d一二三四五六]{{1,2}}|one|two|three|four|five))?(?: ?{_REPEAT})?"
_SECTION = (
    r"(?:intro|outro|verse|(?:pre|post)[- ]?chorus|chorus|refrain|bridge|interlude|instrumental"
    rf"|前奏|间奏|間奏|尾奏|主歌|副歌|桥段|橋段){_NUMBERING}"
)
# Alone on a line these words may well be sung, so they are headings only in parentheses or before a colon.
_HEADING = rf"(?:{_SECTION}|(?:repeat |重[复複]){_SECTION}|(?:hook|(?:[a-z]{{3,9}} )?solo|repeat|重[复複]){_NUMBERING})"
_SINGER = r"(?:男女|[男女合][声聲唱]?|both)"
_PITCH = "[A-G][#b♯♭]?"
_QUALITY = r"(?:\(?(?:maj|min|dim|aug|sus|add)|[mM+°*]|[(/]?[#b-]?(?:1[13]|[2-9])\)?)"
_CHORD = rf"(?-i:{_PITCH}{_QUALITY}{{0,4}}+(?:/{_PITCH})?|N\.?C\.?)"
_TAG = r"</?(?:[biuvc]|font|lang)(?:[ .][^<>]{0,80})?>|\{\\[^{}]{0,80}\}"  # of SRT and WebVTT
_ENTITY = re.compile(r"&(?:amp|lt|gt|nbsp|lrm|rlm|quot|apos|#\d{2,5});")

_BRACKETED = r"\[[a-z]{2,8}:(?:[^\[\]]|\[[^\[\]]*+\])*+\]|\[[^\[\]]{0,80}\]|【[^【】]{0,80}】"  # [ti:Title], [Verse 1]
_LABEL = rf"[(（](?:{_HEADING}|{_SINGER})[)）]|(?:{_HEADING}|{_SINGER}) ?[:：]"
_TABLATURE = r"[a-g] ?\|[-\d|hpbx/\\~ ]{4,}+"
_WHOLE_LINE = rf"(?:{_SECTION}(?: ?\({_REPEAT}\))?|capo \d(?:[a-z]{{2}} fret)?|\{{[^{{}}]*+\}}|# .*+|{_TABLATURE})\s*$"
_LEAD = re.compile(rf"(?:\s|{_BRACKETED}|<{_TIME}>|{_TAG}|{_LABEL}|{_CREDIT}|{_WHOLE_LINE})*+", re.IGNORECASE)
_TRAIL = re.compile(rf"(?:[(（\[]{_REPEAT}[)）\]]|(?<= )[x×]\d)\Z", re.IGNORECASE)
_AMONG_WORDS = re.compile(rf"(<{_TIME}>|\[{_TIME}\]|\[{_CHORD}\]|{_TAG})", re.IGNORECASE)
_CHORDS = re.compile(rf"(?i:{_SECTION} )?[\s|(:]*+(?:{_CHORD}(?:[\s|()/%.:-]++|\Z))++(?:{_REPEAT}\)?)?\s*+")

# The cues of an SRT or WebVTT file.
_CUE_TIMES = re.compile(rf"\s*+{_TIME}\s*+-->\s*+(?:{_TIME})?(?:\s++[A-Za-z]\w*+:\S++)*+")  # with its settings
_NOT_A_CUE = re.compile(r"(?:NOTE|STYLE|REGION)\b")
# Subtitles mark singing with notes, and a second voice with a dash.
_SUNG_IN_A_CUE = re.compile(rf"(?:[\s♪♫-]|{_TAG})*+")


_BARE_STAMP = re.compile(rf"\s*+\(?({_TIME})(?: ?[-–] ?{_TIME})?\)?(?:\s*+[-–—](?=\s))?(?![\d:a-z])")


class Line(NamedTuple):
    """A line in three parts, which together spell it."""

    before: str
    body: str = ""  # the words, with any chords, stamps or tags among them
    after: str = ""
    is_interleaved: bool = False  # a line without words that ends no stanza: a row of chords, or a cue's times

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


def parse(text: str) -> list[Line]:
    """Parse each line of a lyric. Whether a number is sung depends on the other lines."""
    lines = text.split("\n")
    if any(map(_CUE_TIMES.match, lines)):
        return _parse_subtitles(lines)
    stamps = [_BARE_STAMP.match(line) for line in lines]
    times = {stamp[1] for stamp in stamps if stamp}
    if len(times) < 3 and not any(time.startswith("0") or "." in time for time in times):  # "7:30 comes too soon"
        stamps = [None] * len(lines)
    parsed = [
        parse_line(line, stamp.end())._replace(is_interleaved=stamp.end() == len(line)) if stamp else parse_line(line)
        for line, stamp in zip(lines, stamps, strict=True)
    ]
    return _with_more_credits(parsed)


def lines_of(text: str) -> list[str]:
    """Return the words of each line that is sung."""
    return [words for line in parse("\n".join(text.splitlines())) if (words := line.words)]


def has_stray_markup(text: str, originals: Iterable[str]) -> bool:
    """Return whether more lines have markup than in any original.

    Rewards ignore markup, so a policy could hide text in it.
    """
    allowed = max(map(_lines_with_markup, originals), default=0)
    return _lines_with_markup(text) > allowed


def parse_line(line: str, start: int = 0) -> Line:
    """Parse a line whose first `start` characters are known to be markup."""
    if _CHORDS.fullmatch(line, start):
        return Line(line, is_interleaved=True)
    lead = _LEAD.match(line, start)
    if lead:
        start = lead.end()
    if _CHORDS.fullmatch(line, start) or _is_only_marks(line):
        return Line(line, is_interleaved=not re.search(_TIME, line))
    end = max(start, len(line.rstrip()))
    trail = _TRAIL.search(line, max(start, end - 8), end)
    if trail:
        end = max(start, len(line[: trail.start()].rstrip()))
    return Line(line[:start], line[start:end], line[end:])


def _is_only_marks(line: str) -> bool:
    return bool(line.strip()) and not _AMONG_WORDS.sub("", line).strip()


def _lines_with_markup(text: str) -> int:
    return sum(line.has_markup for line in parse("\n".join(text.splitlines())))


def _parse_subtitles(lines: Sequence[str]) -> list[Line]:
    """Parse each line. A cue is an optional name, its times, and then its text, which may begin with a blank."""
    parsed = []
    is_text = False
    for earlier, line, following in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        starts_a_block = not earlier.strip()
        is_name = _CUE_TIMES.match(following) and (starts_a_block or line.strip().isdigit())
        times = _CUE_TIMES.match(line)
        is_text = bool(times) or (is_text and not (starts_a_block and _NOT_A_CUE.match(line)))
        start = times.end() if times else 0
        if is_text and line[start:].strip() and (times or not is_name):
            text = _cue_text(line[start:])
            parsed.append(text._replace(before=line[:start] + text.before))
        else:
            parsed.append(Line(line, is_interleaved=True))
    return parsed


def _cue_text(text: str) -> Line:
    lead = _SUNG_IN_A_CUE.match(text)
    line = parse_line(text, lead.end() if lead else 0)
    note = re.search("[♪♫]", line.body)
    if not note or not _SUNG_IN_A_CUE.fullmatch(line.body[note.start() :]):
        return line
    body = line.body[: note.start()].rstrip()
    return Line(line.before, body, line.body[len(body) :] + line.after)


def _with_more_credits(lines: list[Line]) -> list[Line]:
    """Mark what only its place shows to be a credit: "Title - Singer" before credits, or "Role: Name" among them."""
    credits = [
        place for place, line in enumerate(lines) if not line.body and re.search(_CREDIT, line.before[:200], re.I)
    ]
    more = []
    if credits and credits[0] > 0 and " - " in lines[credits[0] - 1].body:
        more.append(credits[0] - 1)
    for first, second in pairwise(credits):
        if all(re.search("[:：]", line.body) for line in lines[first + 1 : second]):
            more += range(first + 1, second)
    for place in more:
        lines[place] = Line("".join(lines[place][:3]))
    return lines
