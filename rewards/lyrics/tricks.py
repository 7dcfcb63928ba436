"""Find two tricks by which a line meets its syllable count.

A padded line has interjections, repeats or stray letters that the source does not have. An English line that is cut
off stops in mid-sentence, such as "The baby started to".
"""

import re
from collections.abc import Sequence
from itertools import chain, groupby, pairwise

import rjieba

from grpo_rewards.lyrics.languages import HAN, normalise, script_of
from grpo_rewards.lyrics.sounds import HAN_RUN_OR_WORD, UNIT, spell_numbers, units_of

LONGEST_PHRASE = 4  # in words
VARIED_FROM = 5  # the words or characters from which a line needs variety
VARIETY = 0.6  # more than this share of them must be distinct

_INTERJECTION = re.compile(
    "[啊呀哦噢喔嗯啦哈呐哟嘿哇咧嘞呵唉哎耶咯喽哼呦噜嘻咦呜嗨]+"
    r"|o+h*|a+h+|u+[hm]+|h?mm+|hm|(la|na|da|ba|ha)\1*|hey|yeah?|yo|whoa|woah|woo|eh|doo+|dum|dee|di"
)
_PARTICLES = re.compile("[吧呢嘛呗吗]{2}")  # one particle ends a sentence, and a second is padding
_STATEMENT = re.compile(r"[^?]*\.\s*")  # 吗 would turn a statement into a question
_FUNCTION_WORDS = "在的会要有是对为来去到得能把给和"  # they may follow a word that ends in them, as in 现在在

_NEVER_LAST = re.compile(r"a|an|the|my|your|our|their|its|and|or|but|than|if|because|very|as|[b-hj-z]")
_PREPOSITION = re.compile(r"to|with|of|for|at|from|into")
# After one of these a preposition may well come last, as in "Where are you from?" or "a pen to write with".
_STRANDS = re.compile(r"(?:what|who|whom|whose|where|which|that|to)(?:'s)?")
# GRPO finds "by" as a last syllable that costs no meaning. It belongs there only after a verb that takes it.
_TAKES_BY = (
    r"(?:go|pass|stand|sit|stop|drop|come|get|run|walk|roll|drift|float|flow|fly|slip|rush|hurry|sail|ride|march|creep"
    r"|tick|race|speed|blow|sweep|drive|spin|swing|live|know|swear)(?:e?s)?|\w{2,}(?:ing|ed)|read"
    r"|went|gone|stood|sat|came|got|ran|flies|flew|flown|rode|crept|blew|swept|drove|spun|swung|known"
)
_ENDS_WELL_ON_BY = re.compile(
    rf"\b(?:(?:{_TAKES_BY})(?: (?:me|you|us|him|her|it|them|on|right|\w+ly))?|close|near|and) by\Z"
)
_WORD = re.compile(r"[^\W_]+(?:['.-][^\W_]+)*")


def is_padded(line: str, source: str) -> bool:
    """Return whether a line has filler. A source with interjections or repeats allows the same in its translation."""
    lines = [_words(text) for text in _without_numbers(line, source).splitlines()]
    source_lines = [_words(text) for text in _without_numbers(source, source).splitlines()]
    words = list(chain(*lines))
    source_words = list(chain(*source_lines))
    names = {re.split("['’]", word)[0] for word in source_words}.union(source_words)
    return (
        _interjections(words) > _interjections(source_words)
        or _repeats(words) + _monotony(lines) > 2 * (_repeats(source_words) + _monotony(source_lines))
        or _PARTICLES.search(normalise(line)) is not None
        or (words[-1:] == ["吗"] and _STATEMENT.fullmatch(source) is not None)
        or (script_of(line) == "zh" and any(word.isascii() and word not in names for word in words))
    )


def is_cut_off(text: str) -> bool:
    """Return whether the text ends in mid-sentence. Only its end counts, as a sentence may span several lines."""
    *earlier, last = _WORD.findall(text.replace("’", "'")) or [""]
    if re.search(r",\s*[.!?]\s*\Z", text) or _NEVER_LAST.fullmatch(last):
        return True
    if last == "by":
        return not _ENDS_WELL_ON_BY.search(" ".join([*earlier[-3:], last]).lower())
    return bool(_PREPOSITION.fullmatch(last)) and not any(_STRANDS.fullmatch(word.lower()) for word in earlier)


def _without_numbers(text: str, source: str) -> str:
    """Remove the source's numbers from the text, in digits or spelt out, since a year like 1999 repeats a digit."""
    for number in sorted(set(re.findall("[0-9]{2,12}", source)), key=len, reverse=True)[:8]:
        for spelling in (number, spell_numbers(number, "en"), spell_numbers(f"{number}年", "zh")[:-1]):
            text = re.sub(re.escape(spelling), " ", text, flags=re.IGNORECASE)
    return text


def _words(text: str) -> list[str]:
    text = re.sub(r"(一.)\1", r"\1", normalise(text))  # 一步一步 is an idiom, not a repeat
    runs = HAN_RUN_OR_WORD.finditer(spell_numbers(text, script_of(text)).lower())
    return [word for run in runs for word in (rjieba.cut(run[0], hmm=False) if run[1] else [run[0]])]


def _interjections(words: Sequence[str]) -> int:
    return sum(len(units_of(word)) for word in words if _INTERJECTION.fullmatch(word))


def _repeats(words: Sequence[str]) -> int:
    """Count how often a character, a word or a short phrase follows itself."""
    count = sum(len(list(run)) - 1 for _, run in groupby(words))
    count += sum(
        first != second and first[-1] == second and not second.isascii() and second not in _FUNCTION_WORDS
        for first, second in pairwise(words)
    )
    count += len(re.findall(rf"([{HAN}])\1\1", "".join(words)))
    for size in range(2, LONGEST_PHRASE + 1):
        starts = range(len(words) - 2 * size + 1)
        count += sum(words[start : start + size] == words[start + size : start + 2 * size] for start in starts)
    return count


def _monotony(lines: Sequence[Sequence[str]]) -> int:
    """Count the distinct words or characters that the lines lack to reach VARIETY. A word like 妈妈 counts once."""
    count = 0
    for words in lines:
        units = [unit for word in words for unit in dict.fromkeys(UNIT.findall(word))]
        if len(units) >= VARIED_FROM:
            count += max(0, int(VARIETY * len(units)) + 1 - len(set(units)))
    return count
