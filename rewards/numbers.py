"""A verifier for tasks whose answer is one number, such as GSM8K."""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

NUMBER = re.compile(
    r"(?<![\d.])(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30}|(?=\.\d))(?:\.\d{1,30})?"
    r"(?:[eE][-+]?\d{1,2}(?!\w))?(?:/[1-9]\d{0,9})?"
)
BOX = "\\boxed{"
MARKS = ("####", BOX, "<answer>")
# LaTeX's and Unicode's ways to write a plain number, with what replaces each, in this order.
SPELLINGS = {
    r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3}(?!\d))": ",",
    r"\\([$%])": r"\1",
    r"\\[,;! ]|~": " ",
    r"\u2212": "-",
    r"\u2044|(?<=\d) / (?=\d)": "/",
    r" ?\^ ?\{?(?:\\circ|o\b)\}?": "°",
    r"(?<=[{$=])\s*- +": "-",
}
_ARGUMENT = r"\s?(\{\s?-?\d[\d,]{0,30}(?:\.\d{1,30})?\s?\}|\d)"
FRACTION = re.compile(rf"(?:(?<![\w)])-)?(?:(?<![\d.])(\d{{1,30}}) ?)?\\[dtc]?frac{_ARGUMENT}{_ARGUMENT}")
MIXED_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?<![\d.,])(\d{1,30}) (\d)/(\d{1,2})(?![\d/])")
# Outside a box, a number beside these is only a part of an expression, such as 2\pi or \sqrt{2}.
BEFORE_A_PART = re.compile(r"(?:\^[{(]?|\\(?:sqrt|log|ln|[dtc]?frac)[{ ]?|\}\{|√|/)\Z")
AFTER_A_PART = re.compile(r" ?(?:\^|(?:[-+] ?)?\\(?:pi|sqrt|times|cdot|[dtc]?frac)|[π√²³¼½¾])")
# Inside a box, only words may stand before the number, and only a unit or words after it.
STYLE = re.compile(r"\\(?:text\w*|math(?:rm|bf|it)|mbox|displaystyle)\b|[{}]")
WORDS = re.compile(r"[A-Za-z\s:$€£¥]*")
UNIT = re.compile(r"(?:\^(?:st|nd|rd|th))?[\s.%°$]*(?:(?![xyzni]\b|or\b|and\b)[A-Za-z\u4e00-\u9fff][^\\=]*)?")


def final_number(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """Score 1 if the completion's final number is the answer's, else 0, or None if the answer has no number."""
    scores: list[float | None] = []
    for completion, reference in zip(completions, answer, strict=True):
        expected = _final_number(str(reference))
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        scores.append(None if expected is None else float(_final_number(text) == expected))
    return scores


def _final_number(text: str) -> Fraction | None:
    """Return the first number after the last answer mark, or else the last number. Listing guesses gains nothing."""
    for spelling, plain in SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    text = FRACTION.sub(_plain_fraction, text)
    text = MIXED_NUMBER.sub(_plain_fraction, text)
    start = max(map(text.rfind, MARKS))
    if start >= 0 and text.startswith(BOX, start):
        return _boxed_number(text[start + len(BOX) :])
    text = re.sub(r"(?<=[a-z}])\^\{?[23]\}?", "", text)  # as in cm^2
    numbers = list(NUMBER.finditer(text, max(start, 0)))
    if not numbers:
        return None
    number = numbers[0 if start >= 0 else -1]
    if BEFORE_A_PART.search(text[: number.start()][-8:]) or AFTER_A_PART.match(text, number.end()):
        return None
    return _value(number[0])


def _boxed_number(text: str) -> Fraction | None:
    """Return the number in a box that begins with this text. It may be one side of an equation, such as `x = 5`."""
    depths = accumulate((character == "{") - (character == "}") for character in text)
    end = next((index for index, depth in enumerate(depths) if depth < 0), len(text))
    sides = STYLE.sub("", text[:end]).split("=")
    if len(sides) > 2:
        return None
    for side in reversed(sides):
        number = NUMBER.search(side)
        if number and WORDS.fullmatch(side, 0, number.start()) and UNIT.fullmatch(side, number.end()):
            return _value(number[0])
    return None


def _value(number: str) -> Fraction:
    numerator, _, denominator = re.sub("[,$]", "", number).partition("/")
    return Fraction(numerator) / int(denominator or 1)


def _plain_fraction(match: re.Match[str]) -> str:
    r"""Write `\frac{1}{2}` as 1/2, and the mixed number `2\frac{1}{2}` as 5/2."""
    whole, numerator, denominator = (_value((part or "0").strip("{}").strip()) for part in match.groups())
    if not denominator:
        return match[0]
    value = whole + numerator / denominator
    return str(-value if match[0].startswith("-") else value)
