"""Rewards for a translation that can be sung. They need no reference, and use one where a row has it."""

import re
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

import grpo
from grpo.data.task import TextModel
from grpo_rewards.lyrics.back_translation import posteriors
from grpo_rewards.lyrics.inputs import Column, each, references_of
from grpo_rewards.lyrics.languages import HAN, is_in_language, script_of, to_simplified
from grpo_rewards.lyrics.markup import has_stray_markup, lines_of
from grpo_rewards.lyrics.meaning import similarity
from grpo_rewards.lyrics.singability import rhyme, syllable_target
from grpo_rewards.lyrics.sounds import count_syllables
from grpo_rewards.lyrics.tricks import is_cut_off, is_padded
from grpo_rewards.parsing import TextOrMessages, answer_of

MEANING_MODEL = "HuggingFaceTB/SmolLM3-3B"
TRICK_SHARE = 0.1  # what a text keeps of its score if it is padded, cut off or has stray markup
MISS_SHARE = 0.4  # what a line keeps if it misses its count by one syllable
RHYME_SHARE = 0.3  # what a text loses if it keeps no rhyme

_UNTRANSLATED = {"zh": re.compile(r"(?<![A-Za-z])[a-z]{2}"), "en": re.compile(f"[{HAN}]")}  # names are capitalised


def lyric_meaning(
    completions: Sequence[TextOrMessages],
    lyric: Sequence[str],
    answer: Column = None,
    references: Column = None,
    meaning_model: str = MEANING_MODEL,
    meaning_device: str = "cpu",
    **_: Any,
) -> list[float]:
    """Score from 0 to 1 how likely a model finds the answer as a translation, averaged with chrF on any references."""
    answers = list(map(answer_of, completions))
    rows = zip(map(_words, lyric), map(_words, answers), strict=True)
    translations = [(source, text, "zh_to_en" if script_of(source) == "zh" else "en_to_zh") for source, text in rows]
    judged = list(filter(_is_translated, translations))
    likelihoods = dict(zip(judged, posteriors(_model(meaning_model, meaning_device), judged), strict=True))
    known = references_of(each(answer, answers), references)
    scores = []
    for translation, written, original, row_references in zip(translations, answers, lyric, known, strict=True):
        if translation not in likelihoods:
            scores.append(0.0)
            continue
        source, text, _direction = translation
        score = min(1.0, likelihoods[translation])
        row_references = list(filter(None, row_references))
        if row_references:
            score = (score + similarity(text, row_references)) / 2
        is_trick = has_stray_markup(written, [original]) or is_padded(text, source) or is_cut_off(text)
        scores.append(score * TRICK_SHARE if is_trick else score)
    return scores


def singable_lyric(
    completions: Sequence[TextOrMessages],
    lyric: Sequence[str],
    syllables: Column = None,
    rhyme_scheme: Column = None,
    **columns: Any,
) -> list[float]:
    """Score `lyric_meaning` from 0 to 1, scaled down by each line that misses its count and by missing rhymes."""
    meanings = lyric_meaning(completions, lyric, **columns)
    kept = rhyme(completions, lyric, rhyme_scheme, rhymes_with=columns.get("rhymes_with"))
    rows = zip(completions, lyric, meanings, each(syllables, lyric), kept, strict=True)
    scores = []
    for completion, source, meaning, counts, rhymes in rows:
        rhyming = 1.0 if rhymes is None else 1 - RHYME_SHARE * (1 - rhymes)
        scores.append(meaning * exactness(answer_of(completion), syllable_target(counts, source)) * rhyming)
    return scores


def exactness(text: str, target: Sequence[int]) -> float:
    """Return the mean line score: 1 for the right count, else MISS_SHARE / the error, and 0 if missing or extra."""
    lines = lines_of(text)
    misses = [abs(count_syllables(line) - wanted) for line, wanted in zip(lines, target, strict=False)]
    if not misses:
        return 0.0
    unpaired = [0.0] * abs(len(lines) - len(target))
    return fmean([MISS_SHARE / miss if miss else 1.0 for miss in misses] + unpaired)


@cache
def _model(name: str, device: str) -> TextModel:
    return grpo.text_model(name, device)


def _is_translated(translation: tuple[str, str, str]) -> bool:
    _, text, direction = translation
    language = direction[-2:]
    return is_in_language(text, language) and not _UNTRANSLATED[language].search(text)


def _words(text: str) -> str:
    return to_simplified("\n".join(lines_of(text)))
