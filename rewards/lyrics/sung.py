"""Rewards for a translation that can be sung. They need no reference, and use one where a row has it."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

import grpo
from grpo.data.task import TextModel
from grpo_rewards.embeddings import cosines
from grpo_rewards.lyrics.back_translation import Translated, posteriors
from grpo_rewards.lyrics.inputs import Column, each, references_of
from grpo_rewards.lyrics.languages import HAN, direction_from, is_in_language, languages_of, to_simplified
from grpo_rewards.lyrics.markup import has_stray_markup, lines_of
from grpo_rewards.lyrics.meaning import similarity
from grpo_rewards.lyrics.singability import rhyme, syllable_target
from grpo_rewards.lyrics.sounds import count_syllables
from grpo_rewards.lyrics.tricks import is_cut_off, is_padded
from grpo_rewards.parsing import TextOrMessages, answer_of

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM3-3B"
UNRELATED = 0.4  # the cosine similarity that scores 0. Unrelated lines stay below it
TRICK_SHARE = 0.1  # what a text keeps of its score if it is padded, cut off or has stray markup
MISS_SHARE = 0.4  # what a line keeps if it misses its count by one syllable
RHYME_SHARE = 0.3  # what a text loses if it keeps no rhyme

_UNTRANSLATED = {"zh": re.compile(r"(?<![A-Za-z])[a-z]{2}"), "en": re.compile(f"[{HAN}]")}  # names are capitalised


def natural_lyric(
    completions: Sequence[TextOrMessages],
    lyric: Sequence[str],
    language_model: str = LANGUAGE_MODEL,
    language_model_device: str = "cpu",
    **columns: Any,
) -> list[float]:
    """Score from 0 to 1 how likely a language model finds the translation, scaled down by misses of count and rhyme."""
    judge = partial(posteriors, _text_model(language_model, language_model_device))
    return _fitted(_meanings(judge, completions, lyric, columns), completions, lyric, columns)


def lyric_meaning(
    completions: Sequence[TextOrMessages],
    lyric: Sequence[str],
    answer: Column = None,
    references: Column = None,
    **_: Any,
) -> list[float]:
    """Score the answer's embedding similarity to the source from 0 to 1, averaged with chrF on any references."""
    return _meanings(_similarities, completions, lyric, {"answer": answer, "references": references})


def singable_lyric(
    completions: Sequence[TextOrMessages],
    lyric: Sequence[str],
    syllables: Column = None,
    rhyme_scheme: Column = None,
    **columns: Any,
) -> list[float]:
    """Score `lyric_meaning` from 0 to 1, scaled down by each line that misses its count and by missing rhymes."""
    columns |= {"syllables": syllables, "rhyme_scheme": rhyme_scheme}
    return _fitted(lyric_meaning(completions, lyric, **columns), completions, lyric, columns)


def _meanings(
    judge: Callable[[list[Translated]], list[float]],
    completions: Sequence[TextOrMessages],
    lyric: Sequence[str],
    columns: dict[str, Any],
) -> list[float]:
    """Have the answers that are in the right language judged. Add any references' verdict, and punish tricks."""
    answers = list(map(answer_of, completions))
    rows = zip(map(_words, lyric), map(_words, answers), strict=True)
    pairs = [Translated(source, text, direction_from(source)) for source, text in rows]
    translated = list(filter(_is_translated, pairs))
    verdicts = dict(zip(translated, judge(translated), strict=True))
    known = references_of(each(columns.get("answer"), answers), columns.get("references"))
    scores = []
    for pair, answer, original, row_references in zip(pairs, answers, lyric, known, strict=True):
        if pair not in verdicts:
            scores.append(0.0)
            continue
        score = min(1.0, verdicts[pair])
        row_references = list(filter(None, row_references))
        if row_references:
            score = (score + similarity(pair.text, row_references)) / 2
        is_trick = has_stray_markup(answer, [original]) or is_padded(pair.text, pair.source) or is_cut_off(pair.text)
        scores.append(score * TRICK_SHARE if is_trick else score)
    return scores


def _fitted(
    meanings: list[float], completions: Sequence[TextOrMessages], lyric: Sequence[str], columns: dict[str, Any]
) -> list[float]:
    """Scale each score by how well its answer fits the tune."""
    kept = rhyme(completions, lyric, columns.get("rhyme_scheme"), rhymes_with=columns.get("rhymes_with"))
    rows = zip(completions, lyric, meanings, each(columns.get("syllables"), lyric), kept, strict=True)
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


def _similarities(pairs: list[Translated]) -> list[float]:
    found = cosines([pair.text for pair in pairs], [pair.source for pair in pairs])
    return [max(0.0, (cosine - UNRELATED) / (1 - UNRELATED)) for cosine in found]


@cache
def _text_model(name: str, device: str) -> TextModel:
    return grpo.text_model(name, device)


def _is_translated(pair: Translated) -> bool:
    _, language = languages_of(pair.direction)
    return is_in_language(pair.text, language) and not _UNTRANSLATED[language].search(pair.text)


def _words(text: str) -> str:
    return to_simplified("\n".join(lines_of(text)))
