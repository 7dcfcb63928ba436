"""Ask a model's beam search for translations of a line that have its count, and are nothing but words."""

import re
from functools import partial

from grpo.data.task import FoundLine, LineRequest
from grpo_rewards.lyrics.back_translation import question_mark
from grpo_rewards.lyrics.languages import HAN, to_simplified
from grpo_rewards.lyrics.line_prompts import line_prompt
from grpo_rewards.lyrics.song import SungLine
from grpo_rewards.lyrics.sounds import Ending, count_syllables, ending_of, units_of
from grpo_rewards.parsing import NOTE

LONGEST_LINE = 40  # syllables. A longer line is prose, and its search would take minutes
TOKENS_PER_SYLLABLE = 3  # a tokenizer with little Chinese spells a character as three bytes

_ENGLISH_WORD = "[A-Za-z]+(?:['’][A-Za-z]*)?"
# How a line may begin: with words of its own language, and commas between them.
_BEGINNING = {
    "zh": re.compile(f" ?(?:[{HAN}]+，)*[{HAN}]*"),
    "en": re.compile(f" ?(?:{_ENGLISH_WORD}(?:,? |-))*(?:{_ENGLISH_WORD},?)?"),
}
_LETTER_OR_MARK = {
    "zh": re.compile(f"[{HAN}0-9 ,.!?;:()，。！？；：、…“”‘’「」《》（）·—～]"),
    "en": re.compile("[A-Za-zé0-9 ,.!?;:()'‘’\"“”…–—-]"),
}


def can_be_searched(line: SungLine) -> bool:
    return 0 < line.syllables <= LONGEST_LINE


def request_for(line: SungLine, rhyme: Ending | None = None) -> LineRequest:
    """Return the request for a line's translations, or for those that rhyme with an ending."""
    prompt = f"{line_prompt([line.source], line.direction, [line.syllables])} {NOTE}"
    max_tokens = TOKENS_PER_SYLLABLE * (line.syllables + 1)
    return LineRequest(prompt, line.syllables, partial(_syllables_so_far, line, rhyme), max_tokens)


def texts_of(line: SungLine, found: list[FoundLine]) -> list[str]:
    """Return the found lines' texts in their order, without those that only punctuate an earlier one otherwise."""
    by_words: dict[tuple[str, ...], str] = {}
    for each in found:
        text = each.text.rstrip(",，-") + question_mark(line.source, line.language)
        by_words.setdefault(tuple(units_of(text)), text)
    return list(by_words.values())


def has_a_stray_symbol(text: str, line: SungLine) -> bool:
    """Return whether a translation has a letter of another script, or a rare symbol that its source lacks."""
    others = _LETTER_OR_MARK[line.language].sub("", text)
    return any(character.isalpha() or character not in line.source for character in others)


def _syllables_so_far(line: SungLine, rhyme: Ending | None, text: str) -> int | None:
    if not _BEGINNING[line.language].fullmatch(text) or to_simplified(text) != text:
        return None
    count = count_syllables(text)
    if rhyme and count == line.syllables and not rhyme.rhymes_with(ending_of(text)):
        return None
    return count
