"""Tell English from Chinese, and convert between the two Chinese scripts."""

import re
import unicodedata
from collections.abc import Mapping
from functools import cache
from typing import Any

from langid import langid
from opencc import OpenCC

HAN = "\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
MIN_SCRIPT_SHARE = 0.7

_HAN = re.compile(f"[{HAN}]")
_HAN_RUN = re.compile(f"[{HAN}]{{1,256}}")
_PUNCTUATION = str.maketrans("。、“”‘’「」", '.,""\'\'""')
_LATIN_WORD = re.compile("[A-Za-z\u00c0-\u024f]+")
_OTHER_LETTER = re.compile(f"[^\\W\\d_A-Za-z\u00c0-\u024f{HAN}]")


def languages_of(direction: str) -> tuple[str, str]:
    """Return the languages of the source and of the translation, such as "en" and "zh" for "en_to_zh"."""
    source, _, target = direction.partition("_to_")
    return source, target


def script_of(text: str) -> str:
    """Return "en" or "zh" for a text that is known to be English or Chinese, such as a reference."""
    han = len(_HAN.findall(text))
    return "zh" if han and han >= len(_LATIN_WORD.findall(text)) else "en"


def direction_from(source: str) -> str:
    """Return the direction that starts from this text's language."""
    return "zh_to_en" if script_of(source) == "zh" else "en_to_zh"


def unify_script(text: str) -> str:
    """Convert to Simplified for comparison, not for display: a few Simplified words, such as 显著, change too."""
    return _convert(text, "tw2s")


def normalise(text: str) -> str:
    """Convert full-width forms to their plain ones, and Traditional characters to Simplified ones."""
    # Normalising sorts each run of combining marks, in quadratic time, so it is done in chunks.
    pieces = (unicodedata.normalize("NFKC", text[start : start + 256]) for start in range(0, len(text), 256))
    return unify_script("".join(pieces).translate(_PUNCTUATION))


def to_simplified(text: str) -> str:
    return text if _convert(text, "t2s") == text else unify_script(text)


def to_traditional(text: str) -> str:
    return _convert(text, "s2tw")


SCRIPTS = {"simplified": to_simplified, "traditional": to_traditional}


def script_in(row: Mapping[str, Any]) -> str | None:
    """Return the script that the row asks for, or None. Other data may use the column for something else."""
    script = str(row.get("script")).strip().lower()
    return script if script in SCRIPTS else None


def in_script(text: str, script: str | None) -> str:
    return SCRIPTS[script](text) if script else text


def prevailing_script(text: str) -> str:
    """Return the script to which fewer of the text's characters need converting. Simplified wins a tie."""
    return min(SCRIPTS, key=lambda script: sum(map(str.__ne__, text, in_script(text, script))))


def is_in_language(text: str, language: str, *, reference: str = "") -> bool:
    """Return whether the text is in the language, by its script and by langid.

    langid alone takes an English line with three Chinese characters for Chinese. Latin words that a Chinese reference
    keeps, such as names, are not held against the text.
    """
    kept = set(_LATIN_WORD.findall(reference)) if language == "zh" else set()
    han = len(_HAN.findall(text))
    latin = sum(len(word) for word in _LATIN_WORD.findall(text) if word not in kept)
    letters = han if language == "zh" else latin
    if not letters or letters < MIN_SCRIPT_SHARE * (han + latin + len(_OTHER_LETTER.findall(text))):
        return False
    if language == "en":  # langid takes a mark such as … or ♪ for a sign of Chinese
        text = re.sub(r"[^\w\0-\x7f]", " ", text)
    return _identifier(("en", "zh")).classify(text[:2000])[0] == language


def has_a_third_script(text: str) -> bool:
    """Return whether the text has letters that are neither Latin nor Chinese, such as kana."""
    return len(_OTHER_LETTER.findall(text)) > 1  # a single such letter may be a symbol


def is_likeliest_english(text: str) -> bool:
    """Return whether langid ranks English first among all its languages."""
    return _identifier(None).classify(text[:2000])[0] == "en"


def _convert(text: str, conversion: str) -> str:
    return _HAN_RUN.sub(lambda run: _converter(conversion).convert(run[0]), text)


@cache
def _converter(name: str) -> OpenCC:
    return OpenCC(name)


@cache
def _identifier(languages: tuple[str, ...] | None) -> Any:
    """Load langid for these languages, or for all 97, among which it often mistakes a short English text."""
    identifier = langid.LanguageIdentifier.from_modelstring(langid.model)
    identifier.set_languages(languages)
    return identifier
