"""Reward functions, metrics and the lyric task. Plain Python, callable from TRL as they are."""

from grpo_rewards.classic import (
    bleu,
    language,
    length_acc,
    meteor,
    meteor_synonyms,
    soft_format,
    strict_format,
    ter,
    xmlcount,
)
from grpo_rewards.coach import lyric_coach
from grpo_rewards.corpus import lyric_metrics
from grpo_rewards.embeddings import embedding_similarity
from grpo_rewards.judges import judge
from grpo_rewards.meaning import bleu_smooth, chrf
from grpo_rewards.numbers import final_number
from grpo_rewards.quality import lyric_quality
from grpo_rewards.singability import rhyme, syllables
from grpo_rewards.sung import lyric_meaning, singable_lyric
from grpo_rewards.task import lyrics, lyrics_counted, lyrics_singable

__all__ = [
    "bleu",
    "bleu_smooth",
    "chrf",
    "embedding_similarity",
    "final_number",
    "judge",
    "language",
    "length_acc",
    "lyric_coach",
    "lyric_meaning",
    "lyric_metrics",
    "lyric_quality",
    "lyrics",
    "lyrics_counted",
    "lyrics_singable",
    "meteor",
    "meteor_synonyms",
    "rhyme",
    "singable_lyric",
    "soft_format",
    "strict_format",
    "syllables",
    "ter",
    "xmlcount",
]
