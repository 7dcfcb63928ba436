"""A DeepSpeed engine behind the few calls that the trainer needs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero import parameter_offload, unwrap_model_for_generation
from torch import Tensor

from grpo.config.recipe import RunConfig
from grpo.engine.layout import Layout
from grpo.engine.optimizer import OptimizerState, build_adamw, load_unsharded, unsharded
from grpo.model.adapters.lora import as_reference, has_adapted_experts
from grpo.model.architecture import short_rope_length
from grpo.model.experts import receive_from_holder
from grpo.model.language_model import LanguageModel, ReadLogits
from grpo.model.loading import cast_weight, cast_weights
from grpo.model.vision.towers import vision_weights
from grpo.runtime.hardware import DTYPES
from grpo.runtime.phases import phase
from grpo.runtime.world import World
from grpo.types import PlacedImage, Sample


class _Running:
    """A model on its device, which DeepSpeed may have sharded. On ZeRO-3, all ranks must make the same calls."""

    model: LanguageModel
    sharded: bool
    world: World
    _engine: Any

    def __call__(self, samples: Sequence[Sample], temperature: float, read: ReadLogits | None = None) -> Any:
        return _forward(self._engine, samples, temperature, read, is_sharded=self.sharded)

    @contextmanager
    def gathered(self, weights: Sequence[Tensor] | None = None) -> Iterator[LanguageModel]:
        """All-gather these weights, or the whole model. No collective runs inside, so ranks can finish independently.

        An exception must be raised on all ranks or on none, since leaving is collective.
        """
        stack = ExitStack()
        if self.sharded:
            # DeepSpeed reads only these two attributes of the engine, so a stand-in can list fewer weights.
            part = SimpleNamespace(
                parameters=lambda: weights or self.model.parameters(), optimizer=self._engine.optimizer
            )
            stack.enter_context(unwrap_model_for_generation(part))
        try:
            yield self.model
        finally:
            stack.close()  # DeepSpeed is not told of an exception, since it would then leave its hooks off

    def encode_images(self, images: Sequence[PlacedImage]) -> None:
        """Have a frozen tower's results ready for the next passes. All ranks call this, each with its own images."""
        vision = self.model.vision
        if not vision or vision.trains:
            return
        has_new_image = any(image.digest not in vision.cache for image in images)
        if any(self.world.gather(has_new_image)):
            with self.gathered(list(vision_weights(self.model.lm).values())):
                self.world.together(lambda: vision.encode(images))


class FrozenEngine(_Running):
    """A model that does not train: the reference, or a teacher."""

    def __init__(self, model: LanguageModel, layout: Layout, config: RunConfig, world: World) -> None:
        self.model = model.requires_grad_(False)
        self.sharded = layout.stage == 3
        self.world = world
        _move_to_device(model, layout, config, world)
        self._engine = deepspeed.initialize(model=model, config=layout.ds_config)[0] if self.sharded else model

    def weight(self, name: str) -> Tensor:
        return unsharded(self.model.lm.get_parameter(name), torch.device("cpu"))

    def load_weight(self, name: str, value: Tensor) -> None:
        load_unsharded(self.model.lm.get_parameter(name), value)

    def close(self) -> None:
        if self.sharded:
            self._engine.destroy()


class AdapterReference:
    """The reference under LoRA: the policy's frozen weights, with the warm start's adapter or with none."""

    def __init__(self, policy: "Engine") -> None:
        self.model = policy.model
        self._policy = policy

    def __call__(self, samples: Sequence[Sample], temperature: float, read: ReadLogits | None = None) -> Any:
        with as_reference(self.model):
            return self._policy(samples, temperature, read)

    def encode_images(self, images: Sequence[PlacedImage]) -> None:
        self._policy.encode_images(images)


class Engine(_Running):
    """The policy, with fp32 master weights and AdamW."""

    def __init__(self, model: LanguageModel, layout: Layout, config: RunConfig, world: World) -> None:
        self.model = model
        self.sharded = layout.stage == 3
        self.world = world
        self.is_accumulating = False  # stays True if an update breaks off, which DeepSpeed cannot take back
        self._adamw = build_adamw(model, config)
        _move_to_device(model, layout, config, world)
        self._engine = deepspeed.initialize(model=model, optimizer=self._adamw, config=layout.ds_config)[0]
        self.optimizer_state = OptimizerState(self._engine.optimizer, model, world)

    def close(self) -> None:
        """Destroy the engine. DeepSpeed's hooks on the weights would keep its memory until the process ends."""
        self._engine.destroy()
        # ZeRO-3 lists the modules that are running, and a checkpointed block that stops its recomputation stays listed.
        policy_modules = set(self.model.modules())
        running = parameter_offload.FWD_MODULE_STACK
        running[:] = [module for module in running if module not in policy_modules]

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate

    def begin_update(self, loss_scale: float) -> None:
        self.is_accumulating = True
        self._engine.optimizer.override_loss_scale(loss_scale)

    def begin_micro_batch(self, *, is_last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: Tensor) -> None:
        """Accumulate this loss's gradient into the update's sum over micro-batches and ranks."""
        self._engine.backward(loss * self.world.size, scale_wrt_gas=False)  # DeepSpeed averages over ranks

    def step(self, *, dry: bool = False) -> float | None:
        """Step the optimizer, or change nothing if `dry`. Return the gradient norm, or None if it is not finite."""
        # DeepSpeed skips a step whose gradient is not finite, so nothing changes then either.
        if dry:  # `zero_grad` would not do: the gradient would leak into the next update
            self._adamw.step = lambda: None  # type: ignore[method-assign, assignment, misc]
        try:
            self.optimizer_state.is_stepping = True
            with phase("the optimizer's step"):
                self._engine.step()
                if self._engine.was_step_applied():  # a dry step, too, has copied the masters
                    self.optimizer_state.round_working_weights()
            self.optimizer_state.is_stepping = False
            self.is_accumulating = False
        finally:
            vars(self._adamw).pop("step", None)
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None


def _forward(engine: Any, *arguments: Any, is_sharded: bool) -> Any:
    """Run a forward pass through the engine. Calling its `module` would skip DeepSpeed's handling of the gradient."""
    if not is_sharded:
        return engine(*arguments)
    coordinator = getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()
    # peft moves the experts to another module while they run, which breaks the trace that DeepSpeed prefetches by.
    if has_adapted_experts(engine.module) and not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    result = engine(*arguments)
    # DeepSpeed has prefetched weights for a backward pass, and a weight in flight cannot be gathered.
    if not torch.is_grad_enabled():
        coordinator._clean_inflight_param_registry()
    return result


def _move_to_device(model: LanguageModel, layout: Layout, config: RunConfig, world: World) -> None:
    """Move a model from the host to the device. On ZeRO-3, only one weight at a time is ever unsharded there."""
    dtype = DTYPES[config.precision]
    if layout.stage < 3:
        cast_weights(model, dtype, world.device)
        return
    model.runs_both_ropes = (short_rope_length(model.config) or math.inf) < config.max_length
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(world.device))
    partitioner = deepspeed.zero.Init(module=torch.nn.Module(), config_dict_or_path=layout.ds_config, dtype=dtype)
    for name, weight in model.named_parameters():
        cast_weight(weight, dtype, world.device, is_trained=model.is_trained)
        receive_from_holder(model.get_submodule(name.rpartition(".")[0]), weight)
        partitioner._convert_to_zero_parameters([weight])
