"""Turn the user's DeepSpeed config into the one that the engine is given."""

from dataclasses import dataclass
from typing import Any

from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig
from pydantic import ValidationError

from grpo.config.dialects.ds_config import check_keys
from grpo.config.resolve import Settings
from grpo.errors import InputError

OFFLOADS = {"offload_optimizer": DeepSpeedZeroOffloadOptimizerConfig, "offload_param": DeepSpeedZeroOffloadParamConfig}
UNSUPPORTED = (
    "zenflow", "reflow", "zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients",
)  # fmt: skip


@dataclass(frozen=True)
class Layout:
    """The config that DeepSpeed is given, with notes for the log on where it departs from the user's."""

    ds_config: dict[str, Any]
    notes: list[str]

    @property
    def stage(self) -> int:
        return self.ds_config["zero_optimization"]["stage"]

    @property
    def offloads_optimizer(self) -> bool:
        return self.ds_config["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu"

    @property
    def pins_optimizer(self) -> bool:
        return self.ds_config["zero_optimization"].get("offload_optimizer", {}).get("pin_memory", True)

    @property
    def sub_group_size(self) -> int:
        """The most weights in one of ZeRO-3's flat buffers."""
        return int(self.ds_config["zero_optimization"].get("sub_group_size", 1e9))

    @property
    def live_weights(self) -> int:
        """How many weights ZeRO-3 may keep gathered, besides those of the layer that is running."""
        zero = self.ds_config["zero_optimization"]
        return int(zero.get("stage3_max_live_parameters", zero.get("max_live_parameters", 0)))

    @property
    def offloads_weights(self) -> bool:
        return self.stage == 3 and self.ds_config["zero_optimization"].get("offload_param", {}).get("device") == "cpu"


def plan_layout(settings: Settings, hidden_size: int) -> Layout:
    precision = settings.config.precision
    notes = []
    zero = settings.ds.engine.get("zero_optimization", {})
    stage = _checked_stage(zero)
    if stage == 0:
        stage = 1
        notes.append(
            "ZeRO stage 0 runs as stage 1: DeepSpeed's stage 0 mis-scales fp16 and lets NaN reach the weights."
        )
    accumulates_in_fp32 = settings.ds.engine.get("data_types", {}).get("grad_accum_dtype") == "fp32"
    if stage == 1 and precision == "bf16" and accumulates_in_fp32:
        stage = 2
        notes.append("ZeRO stage 1 with fp32 accumulation runs as stage 2: at stage 1 it does not check the gradient.")

    defaults = _default_sizes(stage, hidden_size)
    sizes = {key: value for key, value in defaults.items() if key.removeprefix("stage3_") not in zero}
    ds_config = settings.ds.engine | {
        "zero_optimization": sizes | zero | {"stage": stage, "compute_grad_norm": True},
        "train_micro_batch_size_per_gpu": 1,  # unused: the trainer marks the gradient accumulation boundary
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.config.max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's optimizers are compiled at run time
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1},  # static, so that DeepSpeed's scaler never raises
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": True},
    }
    return Layout(ds_config, notes)


def _default_sizes(stage: int, hidden_size: int) -> dict[str, Any]:
    """Return the sizes of ZeRO's buffers, which the user's config may override."""
    # What transformers' Trainer puts for "auto". DeepSpeed's own default is a buffer of 5e8 elements.
    sizes = {"reduce_bucket_size": hidden_size**2, "overlap_comm": False}
    if stage == 3:
        sizes |= {
            "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
            "stage3_param_persistence_threshold": 10 * hidden_size,
            # DeepSpeed would keep 1e9 weights gathered, for their next use or as a prefetch. A block has about 12 h^2.
            "stage3_max_reuse_distance": 4 * hidden_size**2,
            "stage3_max_live_parameters": 12 * hidden_size**2,
        }
    return sizes


def _checked_stage(zero: dict[str, Any]) -> int:
    """Return the stage of a `zero_optimization` block. Raise if the block has an unknown or unsupported key."""
    fields = DeepSpeedZeroConfig.model_fields
    check_keys(zero, "zero_optimization.", {*fields, *(field.alias for field in fields.values() if field.alias)})
    for key, offload_class in OFFLOADS.items():
        block = zero.get(key)
        if isinstance(block, dict):
            check_keys(block, f"zero_optimization.{key}.", offload_class.model_fields)
            if block.get("device") == "nvme" or block.get("ratio", 1) != 1 or block.get("super_offload"):
                raise InputError(f'zero_optimization.{key} supports only whole offload, with "device": "cpu".')
    for key, value in zero.items():
        if value and key.startswith("cpu_offload"):  # DeepSpeed has deprecated these, and the plan would miss them
            raise InputError(f'zero_optimization.{key} is deprecated. Set "offload_optimizer" or "offload_param".')
    for key in UNSUPPORTED:
        if zero.get(key):
            raise InputError(f"zero_optimization.{key} is not supported. Remove it.")
    try:
        parsed = DeepSpeedZeroConfig(**zero)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"zero_optimization.{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    if parsed.stage == 3 and parsed.zero_hpz_partition_size > 1:
        raise InputError("zero_optimization.zero_hpz_partition_size above 1 (ZeRO++) is not supported. Remove it.")
    return int(parsed.stage)
