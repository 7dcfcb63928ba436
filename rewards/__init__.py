"""Reward functions, metrics and the lyric task. Plain Python, callable from TRL as they are."""

from grpo_rewards.classic import language, soft_format, strict_format, xmlcount
from grpo_rewards.meaning import chrf
from grpo_rewards.task import lyrics

__all__ = ["chrf", "language", "lyrics", "soft_format", "strict_format", "xmlcount"]
