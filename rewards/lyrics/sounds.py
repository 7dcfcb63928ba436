"""Count syllables and find rhymes, in English and Chinese. Numbers are spelt out as they are sung."""

import re
import sqlite3
from contextlib import closing
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import cn2an
from num2words import num2words
from pypinyin import Style, lazy_pinyin

from grpo_rewards.lyrics.languages import HAN, normalise, script_of
from grpo_rewards.lyrics.markup import lines_of

_NUMBER = re.compile(
    r"([0-9]{1,3}(?:,[0-9]{3}){1,3}(?![0-9])|[0-9]{1,12})(\.[0-9]{1,6})?((?:st|nd|rd|th|'?s)\b|[%％]|年)?"
)
_FULL_HOUR = re.compile(r"(?<=[0-9]):00(?![0-9])")
_YEARS = range(1100, 2100)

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

    def rhymes_with(self, other: "Ending | None") -> bool:
        """Return whether both end on the same sound. Repeating a word does not count as a rhyme."""
        return other is not None and self.sound == other.sound and self.word != other.word


def count_syllables(line: str) -> int:
    return sum(map(_syllables_of, units_of(line)))


def ending_of(line: str) -> Ending | None:
    """Return the line's last word and the sound that it rhymes on."""
    units = units_of(line)[-8:]
    if not units:
        return None
    word = units[-1]
    if _HAN.match(word):
        phrase = "".join(units)  # the characters before the last decide how it is read
        final = lazy_pinyin(phrase, style=Style.FINALS)[-1]
        if lazy_pinyin(phrase)[-1] in ("zhi", "chi", "shi", "ri", "zi", "ci", "si"):
            final = "-i"
        return Ending(word, _CLASS_OF_FINAL.get(final, word))
    phonemes = _dictionary().get(word, "").split()
    if not phonemes:
        return Ending(word, "spelt " + word[-3:])
    stressed = [index for index, phoneme in enumerate(phonemes) if phoneme[0] in "ˈˌ"]
    vowels = [index for index, phoneme in enumerate(phonemes) if _VOWEL.search(phoneme)]
    rhyme_start = (stressed or vowels or [0])[-1]
    return Ending(word, "".join(phoneme.lstrip("ˈˌ") for phoneme in phonemes[rhyme_start:]))


def rhyme_scheme(text: str) -> str:
    """Return a letter for each line, such as ABCB. A line that repeats an ending word rhymes with nothing."""
    letters: dict[object, str] = {}
    words = set()
    scheme = []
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
    phonemes = _dictionary().get(unit)
    if phonemes:
        return sum(bool(_VOWEL.search(phoneme)) for phoneme in phonemes.split())
    return guess_syllables(unit)


@cache
def _dictionary() -> dict[str, str]:
    """Load each word's first pronunciation from gruut's lexicon (MIT), which derives from the CMU dictionary."""
    path = Path(str(resources.files("gruut_lang_en"))) / "lexicon.db"
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as lexicon:
        return dict(lexicon.execute("SELECT word, phonemes FROM word_phonemes ORDER BY pron_order DESC"))


def spell_numbers(line: str, language: str) -> str:
    line = _FULL_HOUR.sub("点" if language == "zh" else " o'clock", line)
    return _NUMBER.sub(_in_chinese if language == "zh" else _in_english, line)


def _in_english(match: re.Match[str]) -> str:
    whole, fraction, suffix = match.groups("")
    number = int(whole.replace(",", ""))
    if suffix in ("st", "nd", "rd", "th"):
        words = num2words(number, to="ordinal")
    elif whole.isdecimal() and number in _YEARS and not fraction:
        words = num2words(number, to="year")
    elif str(number) == whole or "," in whole:
        words = num2words(number).replace(",", "")
    else:
        words = _digits(whole)
    if fraction:
        words += f" point {_digits(fraction[1:])}"
    if suffix.endswith("s"):
        words = re.sub("y$", "ie", words) + "s"
    if suffix in ("%", "％"):
        words += " percent"
    before = match.string[match.start() - 1 : match.start()]
    after = match.string[match.end() : match.end() + 1]
    return " " * before.isalnum() + words + " " * after.isalnum()


def _digits(digits: str) -> str:
    return " ".join("oh" if digit == "0" else num2words(int(digit)) for digit in digits)


def _in_chinese(match: re.Match[str]) -> str:
    whole, fraction, suffix = match.groups("")
    is_year = suffix == "年" and len(whole) == 4 and int(whole) in _YEARS
    by_digit = is_year or (whole[0] == "0" and not fraction)
    words = cn2an.an2cn(whole.replace(",", ""), "direct" if by_digit else "low")
    if fraction:
        words += "点" + cn2an.an2cn(fraction[1:], "direct")
    return f"百分之{words}" if suffix in ("%", "％") else words + suffix
