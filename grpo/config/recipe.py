"""The two forms of a run's settings: `Config` is what was asked for, and `RunConfig` is what the run does."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from grpo.config.parts import is_mixture, map_sources
from grpo.config.sections import (
    AdapterConfig,
    CheckpointConfig,
    DataConfig,
    EvaluationConfig,
    LossConfig,
    MemoryConfig,
    ModelConfig,
    OptimizerConfig,
    ReportingConfig,
    RewardConfig,
    RolloutConfig,
    ScheduleConfig,
    VllmConfig,
)
from grpo.config.shared import SharedSettings
from grpo.config.tags import Tag
from grpo.errors import InputError

PERMISSIONS = ("trust_remote_code", "trust_run")  # only the user may give these, and never a stored run


class Config(
    ModelConfig,
    AdapterConfig,
    DataConfig,
    RewardConfig,
    RolloutConfig,
    SharedSettings,
    LossConfig,
    ScheduleConfig,
    OptimizerConfig,
    EvaluationConfig,
    CheckpointConfig,
    ReportingConfig,
    MemoryConfig,
    VllmConfig,
):
    """All settings of a run, under this trainer's own keys. Some may be `auto`, or a share of the run."""

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise InputError(
                f"reward_weights has {len(self.reward_weights)} entries and rewards has {len(self.rewards)}. "
                "Give one weight for each reward, or none."
            )
        if self.sampler is not None and self.use_vllm:
            raise InputError("sampler and use_vllm both choose what samples. Keep one.")
        return self

    @property
    def max_length(self) -> int:
        """The most tokens of a prompt and its completion. It is known once the plan has set `max_prompt_length`."""
        return int(self.max_prompt_length) + self.max_completion_length

    @property
    def slice_column(self) -> str | None:
        if self.group_metrics_by is None and is_mixture(self.data):
            return "data_source"
        return self.group_metrics_by or None

    def stored(self) -> dict[str, Any]:
        """Return all settings as plain values. Functions and rows passed from Python are replaced by a label."""
        stored = {key: plain_value(key, getattr(self, key)) for key in Config.keys_in_order()}
        return stored | dict.fromkeys(PERMISSIONS, False)


class RunConfig(Config):
    """The settings that a planned run trains with. No `auto` is left, and every interval is a number of steps."""

    precision: Literal["fp32", "bf16", "fp16"]
    max_prompt_length: int
    router_aux_loss_coef: float
    gradient_checkpointing: bool | float
    micro_batch_tokens: int
    sampler_cache_tokens: int
    sampler_merges_adapter: bool
    logging_steps: int
    eval_steps: int
    save_steps: int
    save_minutes: float
    vllm_weight_transfer: Literal["stream", "folder"]
    learning_rate: float  # under `auto`, the usual rate for a model of this size
    warm_start_learning_rate: float
    # For these three settings, `auto` is a way to act during the run.
    adapts_learning_rate: bool  # from `learning_rate`
    keeps_rolling_checkpoint: bool  # from `save_minutes`
    falls_back_to_folder: bool  # from `vllm_weight_transfer`

    @classmethod
    def of(cls, config: Config, usual_learning_rate: float) -> Self:
        """Return the settings once the plan has made its choices. Raise if it has left one open."""
        settings: dict[str, Any] = dict(config) | {"keeps_rolling_checkpoint": False, "falls_back_to_folder": False}
        settings["adapts_learning_rate"] = config.learning_rate == "auto"
        if config.learning_rate == "auto":
            settings["learning_rate"] = usual_learning_rate
        if config.save_minutes == "auto":
            saves_in_between = config.save_strategy != "no" and config.save_steps > 0
            settings |= {"save_minutes": 0, "keeps_rolling_checkpoint": saves_in_between}
        if config.vllm_weight_transfer == "auto":
            settings |= {"vllm_weight_transfer": "stream", "falls_back_to_folder": True}
        return cls(**settings)


def plain_value(key: str, value: Any) -> Any:
    """Return a setting's value as a run stores it."""
    return map_values(_plain, value, key)


def map_values(change: Callable[[Any, str], Any], value: Any, key: str) -> Any:
    """Return `change(value, key)`. For a setting of data, apply it to each source."""
    if Config.has_tag(key, Tag.ROWS):
        return map_sources(lambda source: change(source, key), value)
    return change(value, key)


def is_list_of_settings(value: Any, key: str) -> bool:
    """Return whether the value is a list of names, numbers or the like, and not a list of rows, which may be long."""
    if not isinstance(value, list | tuple):
        return False
    return not Config.has_tag(key, Tag.ROWS) or not any(isinstance(item, Mapping) for item in value[:1])


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if is_list_of_settings(value, key):
        return [_plain(item, key) for item in value]
    if isinstance(value, Mapping) and not Config.has_tag(key, Tag.ROWS):
        return {name: _plain(item, key) for name, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    kind = "rows" if isinstance(value, Iterable) or callable(value) else type(value).__name__
    kind = getattr(value, "name_or_path", kind)  # a reward model has this attribute
    return f"<from Python: {getattr(value, '__name__', kind)}>"
