"""Metrics for a whole set of translations, by direction."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from statistics import fmean
from typing import Any

from sacrebleu.metrics import BLEU, CHRF, TER

from grpo_rewards.lyrics import classic
from grpo_rewards.lyrics.inputs import Column, each, is_well_formed, references_of
from grpo_rewards.lyrics.languages import is_in_language, script_of, unify_script
from grpo_rewards.lyrics.markup import lines_of
from grpo_rewards.lyrics.singability import rhyme_fit, rhyme_target, syllable_fit, syllable_target
from grpo_rewards.parsing import TextOrMessages, answer_of, is_noted, text_of


def lyric_metrics(
    completions: Sequence[TextOrMessages],
    answer: Sequence[Any],
    references: Column = None,
    syllables: Column = None,
    rhyme_scheme: Column = None,
    **keywords: Any,
) -> dict[str, float | None]:
    """Return sacrebleu's corpus BLEU, chrF and TER, from 0 to 100, and means and shares, from 0 to 1."""
    tokenizer = classic.tokenizer_in(keywords)
    by_direction = defaultdict(list)
    directions = each(keywords.get("type"), completions)
    targets = zip(each(syllables, completions), each(rhyme_scheme, completions), strict=True)
    rows = zip(completions, references_of(answer, references), directions, targets, strict=True)
    for completion, row_references, direction, (counts, scheme) in rows:
        direction = direction or ("en_to_zh" if script_of(row_references[0]) == "zh" else "zh_to_en")
        language = "zh" if direction.endswith("zh") else "en"
        row = _row_statistics(text_of(completion), tuple(row_references), language, str(counts), scheme, tokenizer)
        by_direction[direction, language].append(row)

    metrics: dict[str, float | None] = {}
    for (direction, language), members in sorted(by_direction.items()):
        for name in members[0]:
            values = [member[name] for member in members]
            metric = _sacrebleu_metrics(language).get(name)
            if metric:
                metrics[f"{direction}/{name}"] = metric._aggregate_and_compute(values).score
            else:
                metrics[f"{direction}/{name}"] = _mean(values)
    exact = [row["exact_syllables"] for members in by_direction.values() for row in members]
    return metrics | {"exact_syllables": _mean(exact)}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@cache
def _sacrebleu_metrics(language: str) -> dict[str, Any]:
    is_chinese = language == "zh"
    return {
        "bleu": BLEU(tokenize="zh" if is_chinese else "13a", force=True),
        "chrf": CHRF(),
        "ter": TER(normalized=is_chinese, asian_support=is_chinese),  # TER tokenizes Chinese only with both
    }


@lru_cache(maxsize=2**16)  # a bootstrap asks for the same rows hundreds of times
def _row_statistics(
    completion: str, references: tuple[str, ...], language: str, counts: str, scheme: str | None, tokenizer: Any
) -> dict[str, Any]:
    references = tuple(unify_script("\n".join(lines_of(text))) for text in references)
    reference = references[0]
    text = unify_script("\n".join(lines_of(answer_of(completion))))
    candidate = tokenizer.encode(text, add_special_tokens=False)
    wanted = tokenizer.encode(reference, add_special_tokens=False)
    line = " ".join(text.split())
    reference_lines = [[" ".join(other.split())] for other in references]
    fit = syllable_fit(text, syllable_target(counts, reference))
    return {
        # The sufficient statistics, as sacrebleu's own significance tests take them.
        **{
            name: metric._extract_corpus_statistics([line], reference_lines)[0]
            for name, metric in _sacrebleu_metrics(language).items()
        },
        "length_acc": classic.token_length_accuracy(candidate, wanted) if candidate else 0.0,
        "exact_syllables": None if fit is None else fit == 1,
        "rhyme": rhyme_fit(text, rhyme_target(scheme, reference)),
        "format": is_well_formed(completion) or is_noted(completion),
        "language": is_in_language(text, language, reference=reference),
        "token_bleu": classic.token_bleu(candidate, wanted),
        "token_ter": classic.token_ter(candidate, wanted),
    }
