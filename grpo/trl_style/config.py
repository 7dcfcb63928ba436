"""TRL's config class: a dataclass with TRL's fields and defaults, which also takes this trainer's settings."""

import json
import logging
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any

from grpo.api import Config
from grpo.config.dialects.trl_keys import TRL_KEYS
from grpo.errors import InputError
from grpo.trl_style.fields import MAPPINGS, TrlFields
from grpo.trl_style.ranks import Ranks
from grpo.trl_style.settings import settings_of
from grpo.trl_style.unsupported import CONFIG_NAMES, missing

FIELDS = {field.name for field in fields(TrlFields)}


class GRPOConfig(TrlFields):
    """Settings under TRL's keys or this trainer's. They are checked at once, and again at each `train()`.

    This trainer's own are kept in the field `grpo_settings`, which a parser's flag gives as JSON.
    """

    def __init__(self, output_dir: str | None = None, **settings: Any) -> None:
        own = {key: settings.pop(key) for key in list(settings) if key not in FIELDS}
        self.__dict__.update(settings, **({} if output_dir is None else {"output_dir": output_dir}))
        if own:
            self.grpo_settings = _parsed(settings.get("grpo_settings") or {}) | own
        self.__post_init__()

    def __post_init__(self) -> None:
        self.__dict__.update({key: _parsed(vars(self)[key]) for key in vars(self).keys() & MAPPINGS})
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better: bool | None = not self.metric_for_best_model.endswith(("loss", "teacher_kl"))
        settings = settings_of(self).for_the_run
        rewards = [""] * len(self.reward_weights) if isinstance(self.reward_weights, list | tuple) else [""]
        Config(**{"model": "", "data": "", "rewards": rewards} | settings)

    def __getattr__(self, key: str) -> Any:
        """Return a setting that is no field of TRL's, or its default."""
        own = vars(self).get("grpo_settings") or {}
        if key in own:
            return own[key]
        if key in Config.model_fields and not Config.model_fields[key].is_required():
            return Config.model_fields[key].get_default()
        if key in TRL_KEYS:
            return None
        raise missing("GRPOConfig", key, CONFIG_NAMES)

    def __repr__(self) -> str:
        return f"GRPOConfig({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that were set, without any token."""
        given = {key: value for key, value in vars(self).items() if key not in ("grpo_settings", "hub_token")}
        return settings_of(self).batch_size | (self.grpo_settings or {}) | given

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def get_process_log_level(self) -> int:
        name = self.log_level if self.process_index == 0 else self.log_level_replica
        if name == "passive":
            return logging.getLogger("transformers").getEffectiveLevel()
        return logging.getLevelNamesMapping()[name.upper()]

    @property
    def distributed_state(self) -> Ranks:
        return Ranks()

    @property
    def device(self) -> Any:
        return Ranks().device

    @property
    def n_gpu(self) -> int:
        return int(self.device.type != "cpu")

    @property
    def world_size(self) -> int:
        return Ranks().num_processes

    @property
    def process_index(self) -> int:
        return Ranks().process_index

    @property
    def local_process_index(self) -> int:
        return Ranks().local_process_index

    @property
    def should_save(self) -> bool:
        return Ranks().is_main_process

    should_log = should_save

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    def main_process_first(self, local: bool = True, desc: str = "") -> AbstractContextManager[None]:
        return Ranks().local_main_process_first() if local else Ranks().main_process_first()


def _parsed(value: Any) -> Any:
    if not (isinstance(value, str) and value.lstrip().startswith("{")):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise InputError(f"Cannot read {value} as JSON: {error}") from None
