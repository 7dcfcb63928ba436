"""The default reward of the lyric task."""

from collections.abc import Sequence
from typing import Any

from grpo_rewards.lyrics import singability
from grpo_rewards.lyrics.classic import xmlcount
from grpo_rewards.lyrics.inputs import PLACEHOLDER, each, is_well_formed, references_of
from grpo_rewards.lyrics.languages import is_in_language, script_of
from grpo_rewards.lyrics.markup import has_stray_markup, lines_of
from grpo_rewards.lyrics.meaning import similarity
from grpo_rewards.parsing import TextOrMessages, answer_of

# Small rewards for a reply with the wrong language or format, so that a model which starts there can improve.
TAG_CREDIT = 0.01
LANGUAGE_CREDIT = 0.02
MALFORMED_SHARE = 0.25


def lyric_quality(
    completions: Sequence[TextOrMessages],
    answer: Sequence[Any],
    references: Sequence[Any] | None = None,
    **columns: Any,
) -> list[float]:
    """Score meaning from 0 to 1, scaled by a singability factor of 0.5 to 1, and gated by format and language."""
    fits = zip(
        singability.syllables(completions, answer, **columns),
        singability.rhyme(completions, answer, **columns),
        strict=True,
    )
    sources = each(columns.get("lyric"), completions)
    scores = []
    for completion, source, row_references, fit, tags in zip(
        completions, sources, references_of(answer, references), fits, xmlcount(completions), strict=True
    ):
        score = TAG_CREDIT * tags
        text = answer_of(completion)
        if row_references and PLACEHOLDER not in text.lower() and _is_in_the_language_of(text, row_references[0]):
            known = [value for value in fit if value is not None] or [1.0]
            quality = similarity(text, row_references) * (1 + sum(known) / len(known)) / 2
            gated = LANGUAGE_CREDIT + (1 - TAG_CREDIT - LANGUAGE_CREDIT) * quality
            is_clean = is_well_formed(completion) and not has_stray_markup(text, [*row_references, str(source or "")])
            score += gated if is_clean else MALFORMED_SHARE * gated
        scores.append(min(1.0, score))
    return scores


def _is_in_the_language_of(text: str, reference: str) -> bool:
    text = "\n".join(lines_of(text)) or text
    reference = "\n".join(lines_of(reference)) or reference
    return is_in_language(text, script_of(reference), reference=reference)
