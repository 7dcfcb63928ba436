"""The length of a run and its learning rate, both in steps."""

import math

from grpo.config.recipe import Config
from grpo.config.sections import ScheduleConfig
from grpo.config.tags import Tag


def total_steps(config: Config, rows: int) -> int:
    if config.max_steps is not None:
        return config.start_step + config.max_steps
    steps_per_epoch = math.ceil(rows / config.prompts_per_step)
    return config.start_step + math.ceil(round(config.num_train_epochs * steps_per_epoch, 6))


def intervals_in_steps(config: Config, total: int) -> dict[str, int]:
    """Convert to steps the intervals that were given as a fraction of the run, or of a warm start that is all of it."""
    intervals = {key: getattr(config, key) for key in Config.keys_with(Tag.INTERVAL)}
    steps = total - config.start_step or config.warm_start_steps
    return {key: math.ceil(share * steps) for key, share in intervals.items() if 0 < share < 1}


def learning_rate(peak: float, config: ScheduleConfig, finished_steps: int, total: int) -> float:
    """Return the next step's learning rate. As in transformers' schedulers, a warm-up's first step has rate 0."""
    finished_steps -= config.start_step
    total -= config.start_step
    warmup = config.warmup_steps or math.ceil(config.warmup_ratio * total)
    if finished_steps < warmup:
        return peak * finished_steps / warmup
    progress = (finished_steps - warmup) / max(1, total - warmup)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    factors = {
        "linear": 1 - progress,
        "cosine": cosine,
        "cosine_with_min_lr": config.min_lr_rate + (1 - config.min_lr_rate) * cosine,
    }
    return peak * factors.get(config.lr_scheduler_type, 1.0)
