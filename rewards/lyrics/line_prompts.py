"""The plain-text prompts for single lines, which any causal model can continue.

    Song lyrics, faithfully translated to be sung to the same tune.

    English: And sorrow far away
    Chinese (6 characters): ♪ 忧愁远在他方

    English: The moon is rising now
    Chinese (6 characters):

The examples are shipped lines whose translations have the count that is asked for, so they show its length by ear.
"""

import json
from collections.abc import Sequence
from functools import cache
from importlib import resources

from grpo_rewards.lyrics.languages import languages_of
from grpo_rewards.lyrics.sounds import count_syllables
from grpo_rewards.parsing import NOTE

HEADING = "Song lyrics, faithfully translated to be sung to the same tune."
EXAMPLES = 6
LANGUAGE_NAMES = {"en": "English", "zh": "Chinese"}
UNITS = {"en": "syllables", "zh": "characters"}

Pair = tuple[str, str]  # a line and its translation


def line_prompt(
    lines: Sequence[str],
    direction: str,
    syllables: Sequence[int],
    *,
    examples: int = EXAMPLES,
    heading: str = HEADING,
    rhyme: str = "",
) -> str:
    """Return the prompt for some lines' translation. `rhyme` is a phrase such as "rhyming AABB"."""
    nearest = _nearest_pairs(direction, max(syllables, default=0)) if examples else []
    pairs = [pair for pair in nearest[: examples + len(lines)] if pair[0] not in lines][:examples]
    shown = [_question([line], direction, [count_syllables(sung)]) + noted([sung]) for line, sung in pairs]
    return "\n".join([heading + "\n", *shown, _question(lines, direction, syllables, rhyme)])


def noted(lines: Sequence[str]) -> str:
    """Write a translation as it continues a prompt: a note before each line, and a line break after the last."""
    return "".join(f" {NOTE} {line}" for line in lines) + "\n"


@cache
def shipped_pairs(direction: str) -> list[Pair]:
    text = (resources.files("grpo_data") / "lines.jsonl").read_text(encoding="utf-8")
    rows = map(json.loads, text.splitlines())
    return [(row["lyric"], row["target_lyric"]) for row in rows if row["type"] == direction]


@cache
def _nearest_pairs(direction: str, syllables: int) -> list[Pair]:
    def distance(pair: Pair) -> list[int]:
        return [abs(count_syllables(text) - syllables) for text in reversed(pair)]

    return sorted(shipped_pairs(direction), key=distance)


def _question(lines: Sequence[str], direction: str, syllables: Sequence[int], rhyme: str = "") -> str:
    source, target = languages_of(direction)
    counts = " + ".join(map(str, syllables))
    wishes = ", ".join(filter(None, [f"{counts} {UNITS[target]}", rhyme]))
    return f"{LANGUAGE_NAMES[source]}: {' / '.join(lines)}\n{LANGUAGE_NAMES[target]} ({wishes}):"
