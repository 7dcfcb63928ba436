"""Separate the sung words of a whole lyric from its markup. lines.py knows the markup that one line shows alone."""

import re
from collections.abc import Iterable
from itertools import pairwise

from grpo_rewards.credits import CREDIT
from grpo_rewards.lines import TIME, Line, parse_line
from grpo_rewards.subtitles import are_subtitles, parse_subtitles

SONG_SUFFIXES = (".lrc", ".srt", ".vtt")

_BARE_STAMP = re.compile(rf"\s*+\(?({TIME})(?: ?[-–] ?{TIME})?\)?(?:\s*+[-–—](?=\s))?(?![\d:a-z])")


def parse(text: str) -> list[Line]:
    """Parse each line of a lyric. Whether a number is sung depends on the other lines."""
    lines = text.split("\n")
    if are_subtitles(lines):
        return parse_subtitles(lines)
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
    """Return whether more lines have markup than in any original. No reward reads it, so it can hide anything."""
    marked, *allowed = (
        sum(line.has_markup for line in parse("\n".join(own.splitlines()))) for own in (text, *originals)
    )
    return marked > max(allowed, default=0)


def _with_more_credits(lines: list[Line]) -> list[Line]:
    """Mark what only its place shows to be a credit: "Title - Singer" before credits, or "Role: Name" among them."""
    credits = [
        place for place, line in enumerate(lines) if not line.body and re.search(CREDIT, line.before[:200], re.I)
    ]
    more = [credits[0] - 1] if credits and credits[0] and " - " in lines[credits[0] - 1].body else []
    for first, second in pairwise(credits):
        if all(re.search("[:：]", line.body) for line in lines[first + 1 : second]):
            more += range(first + 1, second)
    for place in more:
        lines[place] = Line("".join(lines[place][:3]))
    return lines
