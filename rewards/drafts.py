"""Find the line of a song that each line of a draft translates."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from grpo_rewards.languages import script_of
from grpo_rewards.lines import Line
from grpo_rewards.sounds import units_of

_TIME = re.compile(r"(?<![\d:])(?:(\d{1,2}):(?=\d\d:\d\d[.,]))?(\d{1,3}):(\d{1,2})(?:[.,:](\d{1,3}))?")


def paired(song: Sequence[Line], draft: Sequence[Line]) -> dict[int, Line]:
    """Return the draft's lines by their places in the song.

    A line with no letters, such as "?", or with the source's own words, leaves a gap.
    """
    sources, pairs = {tuple(units_of(line.words)) for line in song}, {}
    for number, place in _places(song, draft):
        line = draft[number]
        if place is None:
            raise _out_of_place(number, line)
        if (units := units_of(line.words)) and units != units_of(song[place].words):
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
    song_times, draft_times = _by_time(song), _by_time(draft)
    sung, written = ([place for place, line in enumerate(lines) if line.words] for lines in (song, draft))
    if song_times and draft_times:
        for time, numbers in draft_times.items():
            places = song_times.get(time, [])
            if len(numbers) != len(places):  # a bilingual file has the source's lines too
                sources = {song[place].words for place in places}
                numbers = [number for number in numbers if draft[number].words not in sources]
            yield from zip(numbers, places if len(places) == len(numbers) else [None] * len(numbers), strict=True)
    elif len(sung) == len(written):
        yield from zip(written, sung, strict=True)
    else:
        yield from ((number, number if number < len(song) and song[number].words else None) for number in written)


def _by_time(lines: Sequence[Line]) -> dict[tuple[int, str], list[int]]:
    """Return the places of the sung lines that follow each stamp."""
    places, now = defaultdict(list), None
    for place, line in enumerate(lines):
        if (line.words or line.is_interleaved) and (stamp := _TIME.search(line.before)):
            hours, minutes, seconds, fraction = stamp.groups("0")
            now = 3600 * int(hours) + 60 * int(minutes) + int(seconds), fraction.ljust(2, "0")[:2]
        if line.words and now:
            places[now].append(place)
    return places
