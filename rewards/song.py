"""A song that is being translated line for line, and keeps its stamps, chords, tags and layout."""

import html
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

from grpo_rewards.drafts import paired
from grpo_rewards.fragments import is_cut_off
from grpo_rewards.languages import HAN, is_in_language, script_of
from grpo_rewards.lines import Line
from grpo_rewards.markup import parse
from grpo_rewards.padding import is_padded
from grpo_rewards.sounds import UNIT, count_syllables, rhyme_scheme, units_of

LONGEST_STANZA, VERSE_LINES = 6, 4  # a longer run of lines, as in an LRC file, is taken four at a time

_SOURCE_WORD = {"en_to_zh": re.compile("[A-Za-z]"), "zh_to_en": re.compile(f"[{HAN}]")}
_BACKING_VOCAL = re.compile(r"([(（])([^()（）]+)([)）])")


class Candidate(NamedTuple):
    """One translation of a line. Candidates sort from worst to best."""

    fits: bool
    is_translated: bool
    score: float
    text: str


@dataclass(eq=False)
class SungLine:
    """A line to translate. Lines with the same words share one, so a chorus has one translation."""

    source: str
    direction: str
    syllables: int
    chosen: Candidate | None = None
    is_drafted: bool = False  # `chosen` is the lyricist's own, and stays
    candidates: set[Candidate] = field(default_factory=set)

    @property
    def text(self) -> str:
        return self.chosen.text if self.chosen else ""

    @property
    def fits(self) -> bool:
        return bool(self.chosen and self.chosen.fits)

    def candidate(self, text: str, score: float) -> Candidate:
        language = self.direction[-2:]
        return Candidate(fits(text, self.source, self.syllables, language), is_in_language(text, language), score, text)

    def keep(self, draft: str) -> None:
        """Take the lyricist's own line. It may keep a word of the other language, as in "Baby 我爱你"."""
        is_translated = script_of(draft) == self.direction[-2:]
        self.chosen = Candidate(is_translated and _scans(draft, self.source, self.syllables), is_translated, 0.0, draft)
        self.is_drafted = True


Stanza = tuple[SungLine, ...]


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
        self.layout, self._is_webvtt = _parsed(text), text.startswith("WEBVTT")
        self.drafted = paired(self.layout, _parsed(draft))  # by their places in the layout
        self.sung = self._sung_lines(_directions(self.layout, direction_of), syllables)  # likewise
        self.lines = list(dict.fromkeys(self.sung.values()))
        self.stanzas = list(dict.fromkeys(self._stanzas()))

    def text(self) -> str:
        """Return the translated song. A line without a translation stays as it was."""
        return "\n".join(line.before + self._body(place) + line.after for place, line in enumerate(self.layout))

    def rhyme_groups(self) -> Iterator[list[SungLine]]:
        """Yield each group of a stanza's lines that rhyme in the source."""
        for stanza in self.stanzas:
            groups = defaultdict(list)
            for letter, line in zip(rhyme_scheme("\n".join(line.source for line in stanza)), stanza, strict=False):
                groups[letter].append(line)
            yield from (group for group in groups.values() if len(group) > 1)

    def _sung_lines(self, directions: list[str], syllables: Sequence[int]) -> dict[int, SungLine]:
        sources = {
            place: line.words
            for place, line in enumerate(self.layout)
            if _SOURCE_WORD[directions[place]].search(line.words)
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
        for place, count in zip(sources, syllables or map(count_syllables, sources.values()), strict=True):
            key = _key(sources[place])
            draft = drafts.get(place) or first_drafts.get(key)  # a draft may give a repeated line two translations
            line = sung[place] = shared.setdefault((key, draft), SungLine(sources[place], directions[place], count))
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
        line, draft = self.layout[place], self.drafted.get(place)
        if draft and draft.marks:
            return draft.body
        words = draft.words if draft else self.sung[place].text if place in self.sung else ""
        if not words:
            return line.body
        return "".join(
            (html.escape(piece, quote=False) if self._is_webvtt else piece) + mark
            for piece, mark in _with_marks(words, line)
        )


def _parsed(text: str) -> list[Line]:
    """Parse a song, and treat parentheses around a whole line as layout."""
    return [
        Line(line.before + vocal[1], vocal[2], vocal[3] + line.after)
        if (vocal := _BACKING_VOCAL.fullmatch(line.body))
        else line
        for line in parse(text)
    ]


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
    units, start = list(UNIT.finditer(translation)), 0
    starts = [*(unit.start() for unit in units), len(translation)]
    sung_after = list(accumulate(count_syllables(unit[0]) for unit in units))
    own, total = max(sung_after, default=0), max(1, count_syllables(source.words))
    for earlier_words, mark in source.marks:
        end = max(start, starts[bisect_right(sung_after, count_syllables(earlier_words) * own / total)])
        yield translation[start:end], mark
        start = end
    yield translation[start:], ""
