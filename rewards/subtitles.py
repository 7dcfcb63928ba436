"""Find the sung lines of an SRT or WebVTT file."""

import re
from collections.abc import Sequence

from grpo_rewards.lines import TAG, TIME, Line, parse_line

_CUE_TIMES = re.compile(rf"\s*+{TIME}\s*+-->\s*+(?:{TIME})?(?:\s++[A-Za-z]\w*+:\S++)*+")  # with its settings
_NOT_A_CUE = re.compile(r"(?:NOTE|STYLE|REGION)\b")
# Subtitles mark singing with notes, and a second voice with a dash.
_SUNG_IN_A_CUE = re.compile(rf"(?:[\s♪♫-]|{TAG})*+")


def are_subtitles(lines: Sequence[str]) -> bool:
    return any(map(_CUE_TIMES.match, lines))


def parse_subtitles(lines: Sequence[str]) -> list[Line]:
    """Parse each line. A cue is an optional name, its times, and then its text, which may begin with a blank."""
    parsed, is_text = [], False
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
    line = parse_line(text, lead.end() if (lead := _SUNG_IN_A_CUE.match(text)) else 0)
    if notes := re.search("[♪♫]", line.body):
        rest = line.body[notes.start() :]
        if _SUNG_IN_A_CUE.fullmatch(rest):
            body = line.body[: notes.start()].rstrip()
            return Line(line.before, body, line.body[len(body) :] + line.after)
    return line
