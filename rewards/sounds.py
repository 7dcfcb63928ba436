"""Count syllables and find rhymes, in English and Chinese."""

import re
import sqlite3
from contextlib import closing
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from pypinyin import Style, lazy_pinyin

from grpo_rewards.languages import HAN, script_of
from grpo_rewards.markup import lines_of
from grpo_rewards.meaning import normalise
from grpo_rewards.numerals import spell_numbers

# The 14 rhyme classes of modern Chinese, by pinyin final. "v" is ü; "-i" is the i of zhi, chi, shi, ri, zi, ci, si.
RHYME_CLASSES = (
    "a ia ua", "o e uo io", "ie ve ê", "ai uai", "ei uei", "ao iao", "ou iou", "an ian uan van", "en in uen vn",
    "ang iang uang", "eng ing ong iong ueng", "i er v", "-i", "u",
)  # fmt: skip

_CLASS_OF_FINAL = {final: finals for finals in RHYME_CLASSES for final in finals.split()}
UNIT = re.compile(rf"[{HAN}]|\d|[a-z\u00df-\u024f]+(?:['’][a-z]+)?", re.IGNORECASE)  # a character or a word
HAN_RUN_OR_WORD = re.compile(f"([{HAN}]+)|{UNIT.pattern}", UNIT.flags)  # a run of Chinese words, or one other word
_HAN = re.compile(f"[{HAN}]")
_VOWEL = re.compile("[aeiouæɑɔəɚɛɪʊʌ]")


class Ending(NamedTuple):
    word: str
    sound: str


def count_syllables(line: str) -> int:
    return sum(map(_syllables_of, units_of(line)))


def ending_of(line: str) -> Ending | None:
    """Return the line's last word and the sound that it rhymes on."""
    if not (units := units_of(line)[-8:]):
        return None
    word = units[-1]
    if _HAN.match(word):
        phrase = "".join(units)  # the characters before the last decide how it is read
        final, syllable = lazy_pinyin(phrase, style=Style.FINALS)[-1], lazy_pinyin(phrase)[-1]
        final = "-i" if syllable in ("zhi", "chi", "shi", "ri", "zi", "ci", "si") else final
        return Ending(word, _CLASS_OF_FINAL.get(final, word))
    if not (phonemes := _dictionary().get(word, "").split()):
        return Ending(word, "spelt " + word[-3:])
    stressed = [index for index, phoneme in enumerate(phonemes) if phoneme[0] in "ˈˌ"]
    vowels = [index for index, phoneme in enumerate(phonemes) if _VOWEL.search(phoneme)]
    return Ending(word, "".join(phoneme.lstrip("ˈˌ") for phoneme in phonemes[(stressed or vowels or [0])[-1] :]))


def rhyme_scheme(text: str) -> str:
    """Return a letter for each line, such as ABCB. A line that repeats an ending word rhymes with nothing."""
    letters: dict[object, str] = {}
    words, scheme = set(), []
    for index, ending in enumerate(map(ending_of, lines_of(text))):
        key = index if ending is None or ending.word in words else ending.sound
        words.add(ending and ending.word)
        scheme.append(letters.setdefault(key, _letter(len(letters))))
    return "".join(scheme)


def english_share(text: str) -> float:
    """Return the share of the text's distinct words that the English lexicon has."""
    words = {unit for unit in units_of(text) if not _HAN.match(unit)}
    return sum(word in _dictionary() for word in words) / len(words) if words else 1.0


def guess_syllables(word: str) -> int:
    """Estimate the syllables of a word that the dictionary lacks: its groups of vowels, less a silent e."""
    silent = re.search(r"(?:[^aeiouyl]e|[aeiouy]le|[^aeiouytd]ed|[^aeiouyscxzgh]es)$", word[-3:])
    return max(1, len(re.findall("[aeiouy\u00e0-\u00fc]+", word)) - bool(silent))


def _letter(index: int) -> str:
    """Return a rhyme scheme's letter: A to Z, and then Chinese characters for a long song."""
    return chr(ord("A") + index) if index < 26 else chr(0x4E00 + index % 20_000)


def units_of(line: str) -> list[str]:
    """Split a line into its words and Chinese characters."""
    return UNIT.findall(spell_numbers(normalise(line), script_of(line)).lower())


def _syllables_of(unit: str) -> int:
    if len(unit) == 1 and unit != "w":
        return 1
    if phonemes := _dictionary().get(unit):
        return sum(bool(_VOWEL.search(phoneme)) for phoneme in phonemes.split())
    return guess_syllables(unit)


@cache
def _dictionary() -> dict[str, str]:
    """Load each word's first pronunciation from gruut's lexicon (MIT), which derives from the CMU dictionary."""
    path = Path(str(resources.files("gruut_lang_en"))) / "lexicon.db"
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as lexicon:
        return dict(lexicon.execute("SELECT word, phonemes FROM word_phonemes ORDER BY pron_order DESC"))
