"""The length of a run and its learning rate, both in steps."""

import math

from grpo.config.recipe import Config


def total_steps(config: Config, rows: int) -> int:
    steps_per_epoch = math.ceil(rows / config.prompts_per_step)
    return config.max_steps or math.ceil(round(config.num_train_epochs * steps_per_epoch, 6))


def learning_rate(config: Config, finished_steps: int, total: int) -> float:
    """The rate of the next step, as transformers' schedulers give it: a warm-up's first step has rate 0."""
    warmup = config.warmup_steps or math.ceil(config.warmup_ratio * total)
    if finished_steps < warmup:
        return config.learning_rate * finished_steps / warmup
    progress = (finished_steps - warmup) / max(1, total - warmup)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.learning_rate * factors.get(config.lr_scheduler_type, 1.0)
