"""Reward functions, metrics and the lyric tasks. They are plain Python, and TRL can call them as they are.

Each name is imported when it is first used, so that a reward such as `final_number` loads no lyric library.
"""

from importlib import import_module
from typing import Any

_NAMES_BY_MODULE = {
    "numbers": "final_number",
    "judges": "judge",
    "embeddings": "embedding_similarity",
    # The rest are for lyrics.
    "task": "lyrics lyrics_counted lyrics_singable",
    "few_shot": "lyrics_few_shot",
    "stanzas": "lyrics_stanzas",
    "quality": "lyric_quality",
    "meaning": "bleu_smooth chrf",
    "singability": "rhyme syllables",
    "sung": "lyric_meaning singable_lyric",
    "classic": "bleu language length_acc meteor meteor_synonyms soft_format strict_format ter xmlcount",
    "corpus": "lyric_metrics",
    "coach": "lyric_coach",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
