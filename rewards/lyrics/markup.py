"""Separate the sung words of a lyric from its markup: time stamps, tags, headings, credits, chords and cues.

[00:12.50][G]Amazing [C]grace (x2)
|-- before -||----- body ---||after|       the words are "Amazing grace"
"""

import html
import re
from collections.abc import Iterable, Sequence
from html.entities import html5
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
_BRACKETED_CHORD = rf"\[(?:{_CHORD}|(?-i:[A-H][#b♯♭]?(?:mi|ma)?{_QUALITY}{{0,4}}+(?:/[A-H][#b♯♭]?)?))\]"  # H is B
# WebVTT's ruby text, which spells a word that is there.
_READING = r"<rt(?:\.[^<>]{0,80})?>(?:[^<>]|</?[bciu](?:\.[\w.-]{1,40})?>){0,80}(?:</rt>)?"
_TAG_NAME = "(?:[biusvc]|font|lang|ruby|span|big|small|su[bp]|tt|sym)"  # those of SRT, WebVTT and ChordPro
_TAG = rf"{_READING}|</?{_TAG_NAME}(?:[ .][^<>]{{0,400}})?>|\{{(?:/?[biu]|y:[biu]|\\[^{{}}]{{0,400}})\}}"
_ENTITY = re.compile(r"&(?:#\d{1,7}|#[xX][\da-fA-F]{1,6}|([A-Za-z\d]{2,31}));")

_BRACKETED = r"\[[a-z]{2,8}:(?:[^\[\]]|\[[^\[\]]*+\])*+\]|\[[^\[\]]{0,80}\]|【[^【】]{0,80}】"  # [ti:Title], [Verse 1]
_LABEL = rf"[(（](?:{_HEADING}|{_SINGER})[)）]|(?:{_HEADING}|{_SINGER}) ?[:：]"
_VOICE = r"(?:(?<=\d\])|(?<=\d\] ))(?-i:[FMD]|v\d)[:：]"  # after a stamp in LRC: female, male, duet or a number
_HEADER = r"@[a-z][\w-]{0,20} ?[:=].*+"  # as in "@title: Home"
_TABLATURE = r"[a-g] ?\|[-\d|hpbx/\\~ ]{4,}+"
_DIRECTIVE = r"\{(?:[^{}]|\{[^{}]*+\})*+\}"  # its value may have braces too, as in {comment: %{title}}
_WHOLE_LINE = rf"(?:{_SECTION}(?: ?\({_REPEAT}\))?|capo \d(?:[a-z]{{2}} fret)?|{_DIRECTIVE}|# .*+|{_TABLATURE})\s*$"
_LEAD = re.compile(
    rf"(?:\s|{_BRACKETED}|<{_TIME}>|{_TAG}|{_LABEL}|{_VOICE}|{_HEADER}|{_CREDIT}|{_WHOLE_LINE})*+", re.IGNORECASE
)
_TRAIL = re.compile(rf"(?:[(（\[]{_REPEAT}[)）\]]|(?<= )[x×]\d)\Z", re.IGNORECASE)
_AMONG_WORDS = re.compile(rf"(<{_TIME}>|\[{_TIME}\]|{_BRACKETED_CHORD}|\[\*[^\[\]]{{0,80}}\]|{_TAG})", re.IGNORECASE)
_CHORDS = re.compile(rf"(?i:{_SECTION} )?[\s|(:]*+(?:{_CHORD}(?:[\s|()/%.:-]++|\Z))++(?:{_REPEAT}\)?)?\s*+")

# A ChordPro file is known by a directive, or by a chord before a word. Whatever it has in brackets is a chord.
_CHORDPRO = re.compile(
    rf"^[ \t]*+\{{[a-z_-]{{2,30}}(?:[: ][^{{}}\n]*+)?\}}[ \t\r]*+$|^\{{[tc]:|{_BRACKETED_CHORD}\w", re.MULTILINE
)
_IN_CHORDPRO = re.compile(rf"(\[[^\[\]]{{0,80}}\]|<{_TIME}>|{_TAG})", re.IGNORECASE)
_UNSUNG_BLOCK = re.compile(r"\s*+\{(?:(start|end)_of_(?:tab|grid|abc|ly|svg|textblock)|([se])o[tg])\b", re.IGNORECASE)

# The cues of an SRT or WebVTT file.
_CUE_TIMES = re.compile(rf"\s*+{_TIME}\s*+-->\s*+(?:{_TIME})?(?:\s++[A-Za-z]\w*+:\S++)*+")  # with its settings
_NOT_A_CUE = re.compile(r"(?:NOTE|STYLE|REGION)\b")
# Subtitles mark singing with notes, or with # where they have none, and a second voice with a dash or with >>.
_NOTE_SIGNS = "♪♫♬🎵🎶"
_NOTE = rf"[{_NOTE_SIGNS}]|&(?:#983[456]|#x266[abcABC]|sung);|(?<![^\s>])#(?![^\s<])"
_SUNG_IN_A_CUE = re.compile(rf"(?:[\s>-]|&(?:gt|lrm|rlm);|{_NOTE}|{_TAG})*+")


_BARE_STAMP = re.compile(rf"\s*+\(?({_TIME})(?: ?[-–] ?{_TIME})?\)?(?:\s*+[-–—](?=\s))?(?![\d:a-z])")


class Line(NamedTuple):
    """A line in three parts, which together spell it."""

    before: str
    body: str = ""  # the words, with any chords, stamps or tags among them
    after: str = ""
    is_interleaved: bool = False  # a line without words that ends no stanza: a row of chords, or a cue's times
    mark: re.Pattern[str] = _AMONG_WORDS  # what counts as markup in the body

    @property
    def text(self) -> str:
        return self.before + self.body + self.after

    @property
    def words(self) -> str:
        words, marks = self.mark.subn("", self.body)
        words = _unescaped(words)
        return " ".join(words.split()) if marks else words

    @property
    def has_markup(self) -> bool:
        """Whether markup stands before or among the words."""
        return bool(self.before.strip() or self.mark.search(self.body))

    @property
    def marks(self) -> list[tuple[str, str]]:
        """The markup among the words, each piece with all the words before it."""
        pieces = self.mark.split(self.body)
        return [(_unescaped("".join(pieces[:index:2])), pieces[index]) for index in range(1, len(pieces), 2)]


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
    if _CHORDPRO.search(text):
        parsed = _as_chordpro(parsed)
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


def _unescaped(text: str) -> str:
    def character(entity: re.Match[str]) -> str:
        return html5.get(f"{entity[1]};", entity[0]) if entity[1] else html.unescape(entity[0])

    return _ENTITY.sub(character, text)


def _as_chordpro(lines: list[Line]) -> list[Line]:
    """Mark the comments, and the blocks of tablature, grids and notation."""
    marked = []
    is_in_block = False
    for line in lines:
        text = line.text
        edge = _UNSUNG_BLOCK.match(text)
        if edge:
            is_in_block = (edge[1] or edge[2]).lower().startswith("s")
        if text.startswith("#") or (is_in_block and not edge):
            marked.append(Line(text, is_interleaved=True))
        else:
            marked.append(line._replace(mark=_IN_CHORDPRO))
    return marked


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
    """Parse a line of a cue. If a pair of notes encloses its words, then nothing outside them is sung."""
    notes = list(re.finditer(_NOTE, text))
    start = 0
    end = len(text)
    if len(notes) == 2 and not _SUNG_IN_A_CUE.fullmatch(text, notes[0].start(), notes[1].start()):
        start = notes[0].start()
        end = notes[1].start()
    elif notes and _SUNG_IN_A_CUE.fullmatch(text, notes[-1].start()):
        end = len(text[: notes[-1].start()].rstrip(_NOTE_SIGNS + " "))
    lead = _SUNG_IN_A_CUE.match(text, start, end)
    line = parse_line(text[:end], lead.end() if lead else 0)
    return line._replace(after=line.after + text[end:])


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
        lines[place] = Line(lines[place].text)
    return lines
