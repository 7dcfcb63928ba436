"""Find syllables that only fill a line: interjections and repeats that the source does not have."""

import re
from collections.abc import Sequence
from itertools import groupby

from grpo_rewards.sounds import units_of

_INTERJECTION = re.compile(
    "[啊呀哦噢喔嗯啦哈呐哟嘿哇咧嘞呵唉哎耶咯喽哼呦噜嘻咦呜嗨]|o+h*|a+h+|u+[hm]+|h?mm+|hm|(la|na|da|ba|ha)\\1*|hey|yeah?|yo|whoa|woah|woo|eh"
)
# Chinese words that are one character twice.
DOUBLED = set(
    "妈爸哥姐弟妹爷奶叔姑舅伯婶公婆太宝娃星猩谢慢渐常刚仅往偏悄轻静默深好天人年夜处时看想试听说走等谈聊帮问见尝洗"
    "坐找歇散猜查数笑明白纷统通匆早远高紧久淡蓝青点滴闪茫悠绵缓微小大多少一个家事种层步样满圆细长暖冷甜苦狠牢稳区恰"
    "万千生世日朝暮代声句字双隐孤单寂真清楚干净漂亮开心安快乐平"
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
    count = 0
    for unit, run in groupby(units):
        length = len(list(run))
        count += 0 if length == 2 and unit in DOUBLED else length - 1
    for size in range(2, LONGEST_PHRASE + 1):
        starts = range(len(units) - 2 * size + 1)
        count += sum(units[start : start + size] == units[start + size : start + 2 * size] for start in starts)
    return count + max(0, len(units) // 2 - len(set(units)))
