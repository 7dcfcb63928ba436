"""The counted form, in which the model says after each word how many syllables are left.

    ♪6 The5 moon4 is3 rising1 now0.
    ♪5月亮3升起1了0

A small model cannot keep a count in its head, but it learns to subtract one word's syllables. Numbers are spelt out,
so every number is a count. Chinese is counted by words too: a digit inside a word makes the model misspell it.

Nor can it plan a rhyme, so a line that answers one may first name the word to rhyme with, and its own last word:

    ♪6 {now, bough} And5 shining3 through2 the1 bough0.
"""

import re

import rjieba

from grpo_rewards.lyrics.languages import script_of
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.sounds import HAN_RUN_OR_WORD, UNIT, count_syllables, spell_numbers
from grpo_rewards.parsing import NOTE

_PLAIN = str.maketrans("０１２３４５６７８９", "0123456789", NOTE)


def counted(text: str) -> str:
    return "\n".join(map(counted_line, lines_of(text)))


def counted_line(line: str, rhymes_with: str | None = None) -> str:
    language = script_of(line)
    line = spell_numbers(line.translate(_PLAIN), language).strip()
    total = sum(map(count_syllables, UNIT.findall(line)))
    left = total
    said = [""]

    def with_counts(match: re.Match[str]) -> str:
        nonlocal left
        text = ""
        run = rjieba.cut(match[0], hmm=False) if match[1] else [match[0]]
        for word in run:
            said.append(word)
            left -= count_syllables(word)
            text += f"{word}{left}"
        return text

    words = HAN_RUN_OR_WORD.sub(with_counts, line)
    space = " " if language == "en" else ""
    rhyme = f"{{{rhymes_with},{space}{said[-1]}}}{space}" if rhymes_with else ""
    return f"{NOTE}{total}{space}{rhyme}{words}"
