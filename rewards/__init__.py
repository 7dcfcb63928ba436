"""Reward functions, metrics and the lyric tasks. They are plain Python, and TRL can call them as they are.

Each name is imported when it is first used, so that a reward such as `final_number` loads no lyric library.
"""

from importlib import import_module
from typing import Any

from grpo_rewards.lyrics import SONG_SUFFIXES, UNTRAINED_SETTINGS

# `lyrics` names both the subpackage and a task. Python binds a subpackage to its name only on the first import, which
# is the one above. With that binding removed, `__getattr__` gives the task, whatever is imported later.
del globals()["lyrics"]

# What `grpo.data.task.whole_text_defaults` reads.
WHOLE_TEXT_SUFFIXES = SONG_SUFFIXES
WHOLE_TEXT_SETTINGS = UNTRAINED_SETTINGS

# What `grpo.specs.successor` reads: each task that is gone, and the one by which its stored models are now prompted.
SUCCESSORS = dict.fromkeys(["lyrics_counted", "lyrics_stanzas", "lyrics_few_shot"], "lyrics_by_example")

_NAMES_BY_MODULE = {
    "numbers": "final_number",
    "words": "word_f1",
    "judges": "judge",
    "embeddings": "embedding_similarity",
    "lyrics.tasks": "lyrics lyrics_by_example lyrics_lines lyrics_singable",
    "lyrics.quality": "lyric_quality",
    "lyrics.meaning": "bleu_smooth chrf",
    "lyrics.singability": "rhyme syllables",
    "lyrics.sung": "lyric_meaning natural_lyric singable_lyric",
    "lyrics.classic": "bleu language length_acc meteor meteor_synonyms soft_format strict_format ter xmlcount",
    "lyrics.corpus": "lyric_metrics",
    "lyrics.coach": "lyric_coach",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

# What `grpo.data.task.built_in_task` reads.
TASK_RECIPE = "lyrics.yaml"
TASK_FUNCTIONS = [name for name, module in _MODULES.items() if module.startswith("lyrics.")]

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
