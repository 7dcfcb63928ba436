"""Find syllables that only fill a line: interjections and repeats that the source does not have."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise

import rjieba

from grpo_rewards.sounds import units_of

_INTERJECTION = re.compile(
    "[啊呀哦噢喔嗯啦哈呐哟嘿哇咧嘞呵唉哎耶咯喽哼呦噜嘻咦呜嗨]|o+h*|a+h+|u+[hm]+|h?mm+|hm|(la|na|da|ba|ha)\\1*|hey|yeah?|yo|whoa|woah|woo|eh"
)
LONGEST_PHRASE = 4  # in words or characters


def is_padded(line: str, source: str) -> bool:
    """A source that has interjections, or repeats itself, allows the same in its translation."""
    units, source_units = (units_of(re.sub(r"\d+", " ", text)) for text in (line, source))  # a year may repeat a digit
    return _interjections(units) > _interjections(source_units) or _repeats(units) > 2 * _repeats(source_units)


def _interjections(units: Sequence[str]) -> int:
    return sum(bool(_INTERJECTION.fullmatch(unit)) for unit in units)


def _repeats(units: Sequence[str]) -> int:
    """How often a word or a short phrase follows itself, and how far the line falls short of a varied one."""
    count, words = 0, rjieba.cut("".join(unit if len(unit) == 1 else " " for unit in units), hmm=False)
    doubled = {first for word in words for first, second in pairwise(word) if first == second}  # as in 妈妈
    for unit, run in groupby(units):
        length = len(list(run))
        count += 0 if length == 2 and unit in doubled and not unit.isascii() else length - 1
    for size in range(2, LONGEST_PHRASE + 1):
        starts = range(len(units) - 2 * size + 1)
        count += sum(units[start : start + size] == units[start + size : start + 2 * size] for start in starts)
    return count + max(0, len(units) // 2 - len(set(units)))
