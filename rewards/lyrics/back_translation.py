"""Judge a translation by a language model's log-probs, with Bayes' rule.

    P(translation | source) = P(translation) * P(source | translation) / P(source)

The second factor, the back-translation, asks whether the sense is kept. Alone, it favours word-for-word lines, and
overlooks fillers. The first factor asks whether the line is language, and whether it can end where it does.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from grpo.data.task import TextModel
from grpo_rewards.lyrics.languages import languages_of, to_simplified
from grpo_rewards.lyrics.line_prompts import LANGUAGE_NAMES, shipped_pairs
from grpo_rewards.lyrics.sounds import count_syllables

HEADING = "Song lyrics and their translations."
EXAMPLES = 3
END_WEIGHT = 3  # a line that is cut off saves the cost of its last words, so its unlikely end must outweigh that

_WORDS = re.compile(r".*\w", re.DOTALL)  # all but the closing punctuation


class Translated(NamedTuple):
    source: str
    text: str
    direction: str


def posteriors(model: TextModel, translations: Sequence[Translated]) -> list[float]:
    """Return the probability of each translation, as a geometric mean over its source's syllables.

    The three factors are only estimates, so a score above 1 is possible.
    """
    distinct = list(dict.fromkeys(translations))
    sources = list(dict.fromkeys((each.source, each.direction) for each in distinct))
    of_sources = model.logprobs([_alone(*source) for source in sources])
    source_logprobs = dict(zip(sources, map(sum, of_sources), strict=True))
    scores = {}
    for each, pieces in zip(distinct, model.logprobs([_translated_back(*each) for each in distinct]), strict=True):
        words, end, _label, back_translation = pieces
        logprob = words + END_WEIGHT * end + back_translation - source_logprobs[each.source, each.direction]
        scores[each] = math.exp(logprob / max(1, count_syllables(each.source)))
    return [scores[each] for each in translations]


def question_mark(source: str, language: str) -> str:
    """Return the mark that ends a translation into this language, if the source is a question."""
    if not source.endswith(("?", "？")):
        return ""
    return "？" if language == "zh" else "?"


def _translated_back(source: str, translation: str, direction: str) -> list[str]:
    """Return the pieces of a text in which the translation comes first, and the source follows as its translation."""
    source_language, language = languages_of(direction)
    label = f"{LANGUAGE_NAMES[source_language]}:"
    back = "".join(_line(source, source, source_language)) + "\n"
    return [_opening(f"{language}_to_{source_language}"), *_line(translation, source, language), label, back]


def _alone(source: str, direction: str) -> list[str]:
    language, _ = languages_of(direction)
    return [_opening(direction), *_line(source, source, language)]


def _line(text: str, source: str, language: str) -> tuple[str, str]:
    """Return a line's words, and its end. Closing punctuation is dropped, as it would make any end certain."""
    words = _WORDS.match(to_simplified(text).replace("\n", " / "))
    return f" {words[0] if words else text}", f"{question_mark(source, language)}\n"


@cache
def _opening(direction: str) -> str:
    """Return a heading, some pairs of lines, and the label of one more pair's first line."""
    first, second = (LANGUAGE_NAMES[language] for language in languages_of(direction))
    pairs = [f"{first}: {line}\n{second}: {other}" for line, other in shipped_pairs(direction)[:EXAMPLES]]
    return "\n\n".join([HEADING, *pairs, f"{first}:"])
