"""Rewards for a translation that can be sung. They need no reference, and use one where a row has it."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from grpo_rewards.embeddings import cosines
from grpo_rewards.lyrics.inputs import Column, each, references_of
from grpo_rewards.lyrics.languages import HAN, is_in_language, script_of, to_simplified
from grpo_rewards.lyrics.markup import has_stray_markup, lines_of
from grpo_rewards.lyrics.meaning import similarity
from grpo_rewards.lyrics.singability import rhyme, syllable_target
from grpo_rewards.lyrics.sounds import count_syllables
from grpo_rewards.lyrics.tricks import is_cut_off, is_padded
from grpo_rewards.parsing import TextOrMessages, answer_of

UNRELATED = 0.4  # the cosine similarity that scores 0. Unrelated lines stay below it
TRICK_SHARE = 0.1  # what a text keeps of its score if it is padded, cut off or has stray markup
MISS_SHARE = 0.4  # what a line keeps if it misses its count by one syllable
RHYME_SHARE = 0.3  # what a text loses if it keeps no rhyme

_UNTRANSLATED = {"zh": re.compile(r"(?<![A-Za-z])[a-z]{2}"), "en": re.compile(f"[{HAN}]")}  # names are capitalised


def lyric_meaning(
    completions: Sequence[TextOrMessages],
    lyric: Sequence[str],
    answer: Column = None,
    references: Column = None,
    **_: Any,
) -> list[float]:
    """Score the answer's embedding similarity to the source from 0 to 1, averaged with chrF on any references."""
    answers = list(map(answer_of, completions))
    texts = list(map(_words, answers))
    sources = list(map(_words, lyric))
    has_markup = [has_stray_markup(text, [original]) for text, original in zip(answers, lyric, strict=True)]
    known = references_of(each(answer, texts), references)
    scores = []
    for text, source, cosine, row_references, is_marked in zip(
        texts, sources, cosines(texts, sources), known, has_markup, strict=True
    ):
        language = "en" if script_of(source) == "zh" else "zh"
        if not is_in_language(text, language) or _UNTRANSLATED[language].search(text):
            scores.append(0.0)
            continue
        score = max(0.0, (cosine - UNRELATED) / (1 - UNRELATED))
        row_references = list(filter(None, row_references))
        if row_references:
            score = (score + similarity(text, row_references)) / 2
        is_trick = is_marked or is_padded(text, source) or is_cut_off(text)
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
    meanings = lyric_meaning(completions, lyric, columns.get("answer"), columns.get("references"))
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


def _words(text: str) -> str:
    return to_simplified("\n".join(lines_of(text)))
