"""A reward for semantic similarity, measured by a sentence encoder."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from grpo_rewards.parsing import TextOrMessages, answer_of, text_of

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class EmbeddingSimilarity:
    """Scores the cosine similarity of the answer, or else the whole text, to `column`, from 0 to 1."""

    def __init__(self, column: str = "answer", model: str = MULTILINGUAL_ENCODER) -> None:
        self.__name__ = "embedding_similarity"
        self.column = column
        self.model = model
        _encoder(model)  # load the encoder now, so that a wrong name fails before training

    def __call__(self, /, completions: Sequence[TextOrMessages], **columns: Any) -> list[float | None]:
        if self.column not in columns:
            raise ValueError(f"The data has no column '{self.column}' to compare with. Name one as `column` in `args`.")
        answers = [answer_of(completion) or text_of(completion).strip() for completion in completions]
        others = ["" if other is None else str(other).strip() for other in columns[self.column]]
        scores = cosines(answers, others, self.model)
        return [score if other else None for score, other in zip(scores, others, strict=True)]


embedding_similarity = EmbeddingSimilarity


def cosines(texts: Sequence[str], others: Sequence[str], model: str = MULTILINGUAL_ENCODER) -> list[float]:
    """Return the cosine similarity of each pair, or 0 where it is negative or a text is empty."""
    distinct = list(dict.fromkeys(filter(None, [*texts, *others])))
    encoded = _encoder(model).encode(distinct, normalize_embeddings=True, show_progress_bar=False)
    vectors = dict(zip(distinct, encoded, strict=True))
    return [
        min(1.0, max(0.0, float(vectors[text] @ vectors[other]))) if text and other else 0.0
        for text, other in zip(texts, others, strict=True)
    ]


@cache
def _encoder(model: str) -> Any:
    """Load the encoder on the CPU, which leaves the device's memory to the policy."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise ImportError('This reward needs its encoder: pip install "sentence-transformers>=6,<7"') from None
    return SentenceTransformer(model, device="cpu")
