"""The classic rewards: format, language, and similarity scores that are mapped to points by thresholds."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from nltk.corpus import wordnet
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from nltk.translate.meteor_score import single_meteor_score
from rapidfuzz.distance import Levenshtein

from grpo_rewards.lyrics.inputs import TAGS, is_well_formed
from grpo_rewards.lyrics.languages import is_in_language, script_of, unify_script
from grpo_rewards.parsing import TextOrMessages, answer_of, text_of

# Each table maps thresholds to points. The first threshold that a score meets gives its points.
BLEU_FROM = {0.9: 5.0, 0.8: 4.5, 0.7: 4.0, 0.6: 3.5, 0.5: 2.5, 0.4: 2.0, 0.3: 1.5, 0.2: 1.0, 0.1: 0.5}
TER_UNDER = {0.2: 2.0, 0.4: 1.5, 0.6: 1.0, 0.8: 0.5}
METEOR_FROM = {0.9: 2.0, 0.75: 1.5, 0.5: 1.0, 0.3: 0.5}
LENGTH_ERROR_UP_TO = {0.1: 1.0, 0.2: 0.8, 0.3: 0.6, 0.4: 0.4, 0.5: 0.2}
NO_SYNONYMS = SimpleNamespace(synsets=lambda word: [])  # in place of WordNet, which would need a download

Tokens = Sequence[int]


def xmlcount(completions: Sequence[TextOrMessages], **_: Any) -> list[float]:
    """Score 0.125 for each tag that occurs exactly once, less 0.001 for each character after the last `</answer>`."""
    scores = []
    for text in map(text_of, completions):
        trailing = text.rpartition(TAGS[-1])[2].strip() if TAGS[-1] in text else ""
        single_tags = sum(text.count(tag) == 1 for tag in TAGS)
        scores.append(max(0.0, 0.125 * single_tags - 0.001 * len(trailing)))
    return scores


def soft_format(completions: Sequence[TextOrMessages], **_: Any) -> list[float]:
    """Score 0.5 if all eight tags occur, in any order."""
    return [0.5 * all(tag in text for tag in TAGS) for text in map(text_of, completions)]


def strict_format(completions: Sequence[TextOrMessages], **_: Any) -> list[float]:
    """Score 1 if the four blocks occur in order, none empty, with only white space between them."""
    return [float(is_well_formed(completion)) for completion in completions]


def language(completions: Sequence[TextOrMessages], answer: Sequence[str], **_: Any) -> list[float]:
    """Score 1 if the answer is in the reference's language."""
    pairs = zip(map(answer_of, completions), answer, strict=True)
    return [float(is_in_language(text, script_of(reference), reference=reference)) for text, reference in pairs]


def bleu(completions: Sequence[TextOrMessages], answer: Sequence[str], **keywords: Any) -> list[float]:
    """Score sentence BLEU on the model's tokens, in steps from 0.5 to 5."""

    def score_of(candidate: Tokens, reference: Tokens) -> float:
        return _score_from(BLEU_FROM, token_bleu(candidate, reference))

    return _on_tokens(score_of, completions, answer, keywords)


def ter(completions: Sequence[TextOrMessages], answer: Sequence[str], **keywords: Any) -> list[float]:
    """Score the token edit distance divided by the reference's length, in steps from 2 down to 0.5."""

    def score_of(candidate: Tokens, reference: Tokens) -> float:
        rate = token_ter(candidate, reference)
        return next((points for limit, points in TER_UNDER.items() if rate < limit), 0.0)

    return _on_tokens(score_of, completions, answer, keywords)


def length_acc(completions: Sequence[TextOrMessages], answer: Sequence[str], **keywords: Any) -> list[float]:
    """Score how near the token count is to the reference's, in steps from 1 down to 0.2."""
    return _on_tokens(token_length_accuracy, completions, answer, keywords)


def meteor(completions: Sequence[TextOrMessages], answer: Sequence[str], **_: Any) -> list[float]:
    """Score METEOR on words, or on characters for Chinese, in steps from 0.5 to 2."""
    return _meteor(completions, answer, NO_SYNONYMS)


def meteor_synonyms(completions: Sequence[TextOrMessages], answer: Sequence[str], **_: Any) -> list[float]:
    """Score as `meteor` does, with WordNet's synonyms. Without WordNet every call fails, even the trial call."""
    try:
        wordnet.ensure_loaded()
    except LookupError:
        raise LookupError("WordNet is missing. Run `python -m nltk.downloader wordnet`, or use `meteor`.") from None
    return _meteor(completions, answer, wordnet)


def token_bleu(candidate: Tokens, reference: Tokens) -> float:
    return float(sentence_bleu([reference], candidate, smoothing_function=SmoothingFunction().method1))


def token_ter(candidate: Tokens, reference: Tokens) -> float:
    return Levenshtein.distance(candidate, reference) / max(1, len(reference))


def token_length_accuracy(candidate: Tokens, reference: Tokens) -> float:
    error = abs(len(candidate) - len(reference)) / max(1, len(reference))
    return next((points for limit, points in LENGTH_ERROR_UP_TO.items() if error <= limit), 0.0)


def tokenizer_in(keywords: dict[str, Any]) -> Any:
    """Return the tokenizer from a reward's keywords. TRL passes none, but `log_metric` is bound to its trainer."""
    trainer = getattr(keywords.get("log_metric"), "__self__", None)
    tokenizer = keywords.get("tokenizer", getattr(trainer, "processing_class", None))
    if tokenizer is None:
        raise TypeError("This reward counts the model's tokens. Pass `tokenizer=`, for example with functools.partial.")
    return tokenizer


def _on_tokens(
    score_of: Callable[[Tokens, Tokens], float],
    completions: Sequence[TextOrMessages],
    references: Sequence[str],
    keywords: dict[str, Any],
) -> list[float]:
    tokenizer = tokenizer_in(keywords)
    scores = []
    for text, reference in zip(map(answer_of, completions), references, strict=True):
        candidate = tokenizer.encode(unify_script(text), add_special_tokens=False)
        wanted = tokenizer.encode(unify_script(reference), add_special_tokens=False)
        scores.append(score_of(candidate, wanted) if candidate and wanted else 0.0)
    return scores


def _meteor(completions: Sequence[TextOrMessages], references: Sequence[str], synonyms: Any) -> list[float]:
    pairs = zip(map(answer_of, completions), references, strict=True)
    return [_meteor_points(text, reference, synonyms) for text, reference in pairs]


def _meteor_points(text: str, reference: str, synonyms: Any) -> float:
    split = _characters if script_of(reference) == "zh" else str.split
    wanted = split(reference)
    candidate = split(text)
    # Beyond this length, precision alone keeps the score under the first step, and nltk's alignment is slow.
    if len(candidate) > 25 * len(wanted):
        return 0.0
    candidate = [word[:100] for word in candidate]  # the stemmer takes quadratic time on a long run of y's
    return _score_from(METEOR_FROM, single_meteor_score(wanted, candidate, wordnet=synonyms))


def _characters(text: str) -> list[str]:
    return list("".join(unify_script(text).split()))


def _score_from(steps: dict[float, float], score: float) -> float:
    return next((points for threshold, points in steps.items() if round(score, 12) >= threshold), 0.0)
