"""AdamW, and its state as unsharded tensors that do not depend on the rank count, stage or offload."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils
from deepspeed.runtime.utils import all_gather_dp_groups
from torch import Tensor

from grpo.config.sections import OptimizerConfig
from grpo.model.adapters.lora import is_factor, working_copy
from grpo.model.adapters.quantize import dequantized_weights
from grpo.model.language_model import LanguageModel
from grpo.model.rounding import store_rounded
from grpo.runtime.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")


def build_adamw(model: LanguageModel, config: OptimizerConfig) -> torch.optim.AdamW:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in trained if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    betas = (config.adam_beta1, config.adam_beta2)
    return torch.optim.AdamW(groups, betas=betas, eps=config.adam_epsilon, fused=True)


class OptimizerState:
    """The master weights and AdamW's moments. Reads and writes are collective, and hold one tensor at a time."""

    def __init__(self, zero: Any, model: LanguageModel, world: World) -> None:
        self._zero = zero
        self._model = model
        self._weights = dict(model.lm.named_parameters())
        self._world = world
        self.is_stepping = False  # stays True if a step fails halfway, when some weights have moved and others not
        self._sharded = hasattr(zero, "fp32_partitioned_groups_flat")
        partitions = zero.fp32_partitioned_groups_flat if self._sharded else zero.single_partition_of_fp32_groups
        # AdamW would make its state in the first step. Made now, it can be saved and loaded before any, and on
        # stages 1 and 2 it is linked for every parameter group, where DeepSpeed would link only the first.
        self._states = [zero.optimizer.state[partition] for partition in partitions]
        for state, partition in zip(self._states, partitions, strict=True):
            for moment in MOMENTS:
                state[moment] = torch.zeros_like(partition)
            state["step"] = partition.new_zeros(())
        if not self._sharded:
            zero._lazy_init_hp_params_optimizer_state()

    @cached_property
    def trained_names(self) -> Collection[str]:
        return {name for name, weight in self._weights.items() if weight.requires_grad}

    @property
    def updates(self) -> int:
        return int(self._states[0]["step"])

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self._states:
            state["step"].fill_(count)

    def reset(self) -> None:
        for state in self._states:
            for tensor in state.values():
                tensor.zero_()

    def masters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained weights in fp32. A frozen one has no master, so its working copy stands in."""
        for name, weight in self._weights.items():
            if weight.requires_grad:
                yield name, utils.safe_get_full_fp32_param(weight)
            elif name in self._model.frozen:
                yield name, unsharded(weight, self._world.device).float()

    def lazy_masters(self, device: torch.device) -> Mapping[str, Tensor]:
        """Return `masters` by name. Each is all-gathered when it is looked up, so all ranks must do so."""
        return _LazyMasters({name: self._weights[name] for name in {*self.trained_names, *self._model.frozen}}, device)

    def moments(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self._weights.items():
            if weight.requires_grad:
                for moment in MOMENTS:
                    yield f"{name}.{moment}", utils.safe_get_full_optimizer_state(weight, moment)

    def working_weights(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Yield every weight as the forward pass sees it, frozen ones too."""
        for name, weight in self._weights.items():
            yield name, unsharded(weight, device)
        yield from dequantized_weights(self._model, device)

    def round_working_weights(self) -> None:
        """Round the masters stochastically into the working weights, which DeepSpeed's step has rounded to nearest.

        Otherwise the policy that samples and is evaluated would lack most of what small steps have added up to.
        """
        weights = [weight for name, weight in self._weights.items() if weight.requires_grad and not is_factor(name)]
        if not weights or weights[0].dtype == torch.float32:
            return
        if self._sharded:
            self._round_shards(weights)
        else:
            self._round_fragments(weights)

    def _round_shards(self, weights: list[Any]) -> None:
        zero = self._zero
        zero._partition_all_parameters()  # the step has gathered the small weights that stay whole
        for weight in weights:
            offset = self._world.rank * weight.ds_tensor.numel()
            store_rounded(weight.ds_tensor, utils.safe_get_local_fp32_param(weight), offset=offset)
        persistent = zero.persistent_parameters
        if persistent:
            persistent[0].all_gather(persistent)

    def _round_fragments(self, weights: list[Any]) -> None:
        """Round the part of each weight whose master this rank holds, and then all-gather as the step has."""
        zero = self._zero
        for weight in weights:
            fragment = weight._hp_mapping
            if fragment:
                store_rounded(fragment.lp_fragment, fragment.hp_fragment, offset=fragment.lp_fragment_address.start)
        all_gather_dp_groups(
            groups_flat=zero.bit16_groups_flat,
            partitioned_param_groups=zero.parallel_partitioned_bit16_groups,
            dp_process_group=zero.real_dp_process_group,
            start_alignment_factor=zero.nccl_start_alignment_factor,
            allgather_bucket_size=zero.allgather_bucket_size,
        )

    def load_working_weight(self, name: str, value: Tensor) -> None:
        weight = self._weights[name]
        load_unsharded(weight, working_copy(name, value, weight.dtype))

    def load_master(self, name: str, value: Tensor) -> None:
        self.load_working_weight(name, value)  # DeepSpeed does not update the working weight when its master is set
        if self._sharded:
            utils.safe_set_local_fp32_param(self._weights[name], self._local_shard(self._weights[name], value))
        else:
            utils.safe_set_full_fp32_param(self._weights[name], value)

    def load_moment(self, key: str, value: Tensor) -> None:
        name, _, moment = key.rpartition(".")
        weight = self._weights[name]
        if self._sharded:
            utils.safe_set_local_optimizer_state(weight, self._local_shard(weight, value), moment)
        else:
            utils.safe_set_full_optimizer_state(weight, value, moment)

    def _local_shard(self, weight: Any, value: Tensor) -> Tensor:
        """Return this rank's shard. ZeRO-3's `safe_set_full_*` fail on a size that the rank count does not divide."""
        size = weight.ds_tensor.numel()
        part = value.flatten()[self._world.rank * size : (self._world.rank + 1) * size]
        return F.pad(part, (0, size - len(part)))


class _LazyMasters(Mapping[str, Tensor]):
    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self._weights = weights
        self._device = device

    def __getitem__(self, name: str) -> Tensor:
        weight = self._weights[name]
        if weight.requires_grad:
            return utils.safe_get_full_fp32_param(weight).to(self._device)
        return unsharded(weight, self._device).float()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._weights))

    def __len__(self) -> int:
        return len(self._weights)


def load_unsharded(weight: Tensor, value: Tensor) -> None:
    with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
        weight.data.copy_(value)


def unsharded(weight: Tensor, device: torch.device) -> Tensor:
    with deepspeed.zero.GatheredParameters([weight]):
        return weight.detach().to(device, copy=True)
