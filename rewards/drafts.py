"""Find the line of a song that each line of a draft translates."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence

from grpo_rewards.markup import Line
from grpo_rewards.sounds import units_of

_TIME = re.compile(r"(?<![\d:])(?:(\d{1,2}):(?=\d\d:\d\d[.,]))?(\d{1,3}):(\d{1,2})(?:[.,:](\d{1,3}))?")


def paired(song: Sequence[Line], draft: Sequence[Line]) -> dict[int, Line]:
    """Return the draft's lines by their places in the song.

    They are paired by time if both have stamps, else in order if both have as many, and else by line number. A line
    with no letters, such as "?", or with the source's own words, leaves a gap.
    """
    song_keys, draft_keys = _times(song), _times(draft)
    if not (song_keys and draft_keys):
        song_keys, draft_keys = _places(song), _places(draft)
        if len(song_keys) == len(draft_keys):
            song_keys, draft_keys = ({place: n for n, place in enumerate(keys)} for keys in (song_keys, draft_keys))
    places = {key: place for place, key in song_keys.items()}
    sources = {tuple(units_of(line.words)) for line in song}
    pairs = {}
    for number, line in enumerate(draft):
        if not (units := units_of(line.words)):
            continue
        place = places.get(draft_keys.get(number))
        if place is not None and units == units_of(song[place].words):
            continue
        if place is None or tuple(units) in sources:
            raise ValueError(
                f"Line {number + 1} of the draft, {line.words!r:.60}, does not stand where the song has such a line. "
                "Copy the song and write over its lines, or give one line for each sung line, with ? for a gap."
            )
        pairs[place] = line
    return pairs


def _places(lines: Sequence[Line]) -> dict[int, Hashable]:
    return {place: place for place, line in enumerate(lines) if line.words}


def _times(lines: Sequence[Line]) -> dict[int, Hashable]:
    """Return each sung line's time, and its number among the lines of that time, if a stamp comes before it."""
    times: dict[int, Hashable] = {}
    counts, now = Counter[tuple[int, str]](), None
    for place, line in enumerate(lines):
        if (line.words or line.is_interleaved) and (stamp := _TIME.search(line.before)):
            hours, minutes, seconds, fraction = stamp.groups("0")
            now = 3600 * int(hours) + 60 * int(minutes) + int(seconds), fraction.ljust(2, "0")[:2]
        if line.words and now:
            counts[now] += 1
            times[place] = now, counts[now]
    return times
