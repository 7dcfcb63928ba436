"""The counted form, in which the model says after each word how many syllables are left.

    ♪6 The5 moon4 is3 rising1 now0.
    ♪5月4亮3升2起1来0

A small model cannot keep a count in its head, but it learns to subtract one word's syllables. Numbers are spelt out,
so every digit is a count.
"""

import re

from grpo_rewards.languages import script_of
from grpo_rewards.markup import lines_of
from grpo_rewards.numerals import spell_numbers
from grpo_rewards.parsing import NOTE
from grpo_rewards.sounds import UNIT, count_syllables

_PLAIN = str.maketrans("０１２３４５６７８９", "0123456789", NOTE)


def counted(text: str) -> str:
    return "\n".join(map(_counted_line, lines_of(text)))


def _counted_line(line: str) -> str:
    language = script_of(line)
    line = spell_numbers(line.translate(_PLAIN), language).strip()
    left = total = sum(map(count_syllables, UNIT.findall(line)))

    def with_count(unit: re.Match[str]) -> str:
        nonlocal left
        left -= count_syllables(unit[0])
        return f"{unit[0]}{left}"

    return f"{NOTE}{total}{' ' if language == 'en' else ''}{UNIT.sub(with_count, line)}"
