"""A song that is being translated line for line, and keeps its stamps, chords, tags and layout.

A draft is the lyricist's own translation of some lines, which are paired with the song's and kept.
"""

import html
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

from grpo_rewards.lyrics.languages import HAN, is_in_language, languages_of, script_of
from grpo_rewards.lyrics.markup import Line, parse
from grpo_rewards.lyrics.sounds import UNIT, count_syllables, rhyme_scheme, units_of
from grpo_rewards.lyrics.tricks import is_cut_off, is_padded

LONGEST_STANZA = 6
VERSE_LINES = 4  # a run of lines that is longer than a stanza, as in an LRC file, is taken this many at a time

_SOURCE_WORD = {"en_to_zh": re.compile("[A-Za-z]"), "zh_to_en": re.compile(f"[{HAN}]")}
_BACKING_VOCAL = re.compile(r"([(（])([^()（）]+)([)）])")

_TIME = re.compile(r"(?<![\d:])(?:(\d{1,2}):(?=\d\d:\d\d[.,]))?(\d{1,3}):(\d{1,2})(?:[.,:](\d{1,3}))?")


class Candidate(NamedTuple):
    """One translation of a line. Candidates sort from worst to best."""

    fits: bool
    is_translated: bool
    score: float
    text: str


@dataclass(eq=False)
class SungLine:
    """A line to translate. Lines with the same words share one `SungLine`, so a chorus has one translation."""

    source: str
    direction: str
    syllables: int
    chosen: Candidate | None = None
    is_drafted: bool = False  # `chosen` is the lyricist's own, and stays
    candidates: set[Candidate] = field(default_factory=set)

    @property
    def language(self) -> str:
        """The language of the translation."""
        return languages_of(self.direction)[1]

    @property
    def text(self) -> str:
        return self.chosen.text if self.chosen else ""

    @property
    def fits(self) -> bool:
        return bool(self.chosen and self.chosen.fits)

    def candidate(self, text: str, score: float) -> Candidate:
        is_fitting = fits(text, self.source, self.syllables, self.language)
        return Candidate(is_fitting, is_in_language(text, self.language), score, text)

    def keep(self, draft: str) -> None:
        """Take the lyricist's own line. It may keep a word of the other language, as in "Baby 我爱你"."""
        is_translated = script_of(draft) == self.language
        is_fitting = is_translated and _scans(draft, self.source, self.syllables)
        self.chosen = Candidate(is_fitting, is_translated, 0.0, draft)
        self.is_drafted = True


Stanza = tuple[SungLine, ...]


def has_source_words(line: str, direction: str) -> bool:
    return _SOURCE_WORD[direction].search(line) is not None


def groups_of(lines: Sequence[SungLine], scheme: str) -> list[list[SungLine]]:
    """Return each group of lines that have one letter in the rhyme scheme."""
    groups = defaultdict(list)
    for letter, line in zip(scheme, lines, strict=False):
        groups[letter].append(line)
    return [group for group in groups.values() if len(group) > 1]


def fits(line: str, source: str, syllables: int, language: str) -> bool:
    """Return whether a line is in the right language, and scans."""
    return _scans(line, source, syllables) and is_in_language(line, language)


def _scans(line: str, source: str, syllables: int) -> bool:
    """Return whether a line has its syllable count, and is neither padded nor cut off."""
    return count_syllables(line) == syllables and not is_padded(line, source) and not is_cut_off(line)


class Song:
    def __init__(
        self, text: str, direction_of: Callable[[str], str], syllables: Sequence[int] = (), draft: str = ""
    ) -> None:
        """Parse the song. `direction_of` is called on each block between blank lines."""
        self.has_given_counts = bool(syllables)
        self.layout = _parsed(text)
        self._is_webvtt = text.startswith("WEBVTT")
        # The keys of `drafted` and `sung` are places in the layout.
        self.drafted = _paired(self.layout, _parsed(draft))
        self.sung = self._sung_lines(_directions(self.layout, direction_of), syllables)
        self.lines = list(dict.fromkeys(self.sung.values()))
        self.stanzas = list(dict.fromkeys(self._stanzas()))

    def text(self) -> str:
        """Return the translated song. A line without a translation stays as it was."""
        return "\n".join(line.before + self._body(place) + line.after for place, line in enumerate(self.layout))

    def rhyme_groups(self) -> Iterator[list[SungLine]]:
        """Yield each group of a stanza's lines that rhyme in the source."""
        for stanza in self.stanzas:
            yield from groups_of(stanza, rhyme_scheme("\n".join(line.source for line in stanza)))

    def _sung_lines(self, directions: list[str], syllables: Sequence[int]) -> dict[int, SungLine]:
        sources = {
            place: line.words
            for place, line in enumerate(self.layout)
            if has_source_words(line.words, directions[place])
        }
        if syllables and len(syllables) != len(sources):
            raise ValueError(
                f"`syllables` has {len(syllables)} number(s), and the song has {len(sources)} line(s) to translate. "
                "Give one for each, or none."
            )
        drafts = {place: line.words for place, line in self.drafted.items() if place in sources}
        first_drafts = {_key(sources[place]): drafts[place] for place in reversed(drafts)}
        shared: dict[object, SungLine] = {}
        sung = {}
        counts = syllables or [count_syllables(words) for words in sources.values()]
        for place, count in zip(sources, counts, strict=True):
            key = _key(sources[place])
            draft = drafts.get(place) or first_drafts.get(key)  # a draft may give a repeated line two translations
            line = shared.setdefault((key, draft), SungLine(sources[place], directions[place], count))
            sung[place] = line
            if syllables and line.syllables != count:
                raise ValueError(
                    f"`syllables` gives the line {line.source!r} two counts. A repeated line has one translation."
                )
            if draft:
                line.keep(draft)
        return sung

    def _stanzas(self) -> Iterator[Stanza]:
        lines = (self.sung.get(place) for place, line in enumerate(self.layout) if not line.is_interleaved)
        runs = [tuple(filter(None, lines_or_gaps)) for _, lines_or_gaps in groupby(lines, key=bool)]
        is_double_spaced = len(self.sung) >= VERSE_LINES and max(map(len, runs)) == 1
        if is_double_spaced and len({line.direction for line in self.lines}) == 1:
            runs = [tuple(self.sung.values())]
        for run in runs:
            size = LONGEST_STANZA if len(run) <= LONGEST_STANZA else VERSE_LINES
            yield from (run[start : start + size] for start in range(0, len(run), size))

    def _body(self, place: int) -> str:
        line = self.layout[place]
        draft = self.drafted.get(place)
        if draft and draft.marks:
            return draft.body
        if draft:
            words = draft.words
        elif place in self.sung:
            words = self.sung[place].text
        else:
            words = ""
        if not words:
            return line.body
        return "".join(
            (html.escape(piece, quote=False) if self._is_webvtt else piece) + mark
            for piece, mark in _with_marks(words, line)
        )


def _parsed(text: str) -> list[Line]:
    """Parse a song, and treat parentheses around a whole line as layout."""
    layout = []
    for line in parse(text):
        vocal = _BACKING_VOCAL.fullmatch(line.body)
        if vocal:
            line = line._replace(before=line.before + vocal[1], body=vocal[2], after=vocal[3] + line.after)
        layout.append(line)
    return layout


def _directions(layout: list[Line], direction_of: Callable[[str], str]) -> list[str]:
    directions: list[str] = []
    for _, block in groupby(layout, key=lambda line: bool(line.before.strip() or line.body or line.is_interleaved)):
        words = [line.words for line in block]
        directions += [direction_of("\n".join(words))] * len(words)
    return directions


def _key(words: str) -> tuple[object, ...]:
    return *units_of(words), words.endswith(("?", "？"))


def _with_marks(translation: str, source: Line) -> Iterator[tuple[str, str]]:
    """Cut a translation into pieces, each with the mark that follows it. A chord or a stamp stays on its syllable."""
    units = list(UNIT.finditer(translation))
    starts = [*(unit.start() for unit in units), len(translation)]
    sung_after = list(accumulate(count_syllables(unit[0]) for unit in units))
    syllables = max(sung_after, default=0)
    source_syllables = max(1, count_syllables(source.words))
    start = 0
    for earlier_words, mark in source.marks:
        position = count_syllables(earlier_words) * syllables / source_syllables
        end = max(start, starts[bisect_right(sung_after, position)])
        yield translation[start:end], mark
        start = end
    yield translation[start:], ""


def _paired(song: Sequence[Line], draft: Sequence[Line]) -> dict[int, Line]:
    """Return the draft's lines by their places in the song.

    A line with no letters, such as "?", or with the source's own words, leaves a gap.
    """
    sources = {tuple(units_of(line.words)) for line in song}
    pairs = {}
    for number, place in _places(song, draft):
        line = draft[number]
        if place is None:
            raise _out_of_place(number, line)
        units = units_of(line.words)
        if units and units != units_of(song[place].words):
            if tuple(units) in sources and script_of(line.words) == script_of(song[place].words):
                raise _out_of_place(number, line)  # it is another line of the source, so the draft has shifted
            pairs[place] = line
    return pairs


def _out_of_place(number: int, line: Line) -> ValueError:
    return ValueError(
        f"Line {number + 1} of the draft, {line.words!r:.60}, does not stand where the song has such a line. "
        "Copy the song and write over its lines, or give one line for each sung line, with ? for a gap."
    )


def _places(song: Sequence[Line], draft: Sequence[Line]) -> Iterator[tuple[int, int | None]]:
    """Yield each draft line's number with its place in the song, if it has one: by time, in order, or by number."""
    song_times = _by_time(song)
    draft_times = _by_time(draft)
    sung = [place for place, line in enumerate(song) if line.words]
    written = [number for number, line in enumerate(draft) if line.words]
    if song_times and draft_times:
        for time, numbers in draft_times.items():
            places = song_times.get(time, [])
            if len(numbers) != len(places):  # a bilingual file has the source's lines too
                sources = {song[place].words for place in places}
                numbers = [number for number in numbers if draft[number].words not in sources]
            if len(numbers) == len(places):
                yield from zip(numbers, places, strict=True)
            else:
                yield from ((number, None) for number in numbers)
    elif len(sung) == len(written):
        yield from zip(written, sung, strict=True)
    else:
        for number in written:
            is_sung = number < len(song) and song[number].words
            yield number, (number if is_sung else None)


def _by_time(lines: Sequence[Line]) -> dict[tuple[int, str], list[int]]:
    """Return the places of the sung lines that follow each stamp."""
    places = defaultdict(list)
    now = None
    for place, line in enumerate(lines):
        stamp = _TIME.search(line.before) if line.words or line.is_interleaved else None
        if stamp:
            hours, minutes, seconds, fraction = stamp.groups("0")
            now = 3600 * int(hours) + 60 * int(minutes) + int(seconds), fraction.ljust(2, "0")[:2]
        if line.words and now:
            places[now].append(place)
    return places
