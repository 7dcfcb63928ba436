"""Copy a run's weights from its engine into the script's own model object, which is never wrapped or sharded."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.checkpoint.format import checkpoint_name
from grpo.model.adapters import lora
from grpo.model.adapters.layers import keep_small_changes
from grpo.model.adapters.saved_weights import ROWS
from grpo.model.rounding import round_stochastically
from grpo.model.vision.towers import renamer
from grpo.reporting.dispatch import Hook
from grpo.trainer import Trainer
from grpo.trl_style import model_object
from grpo.types import TrainState

AFTER_A_CHANGE = ("on_start", "on_warm_step_end", "on_step_end")


@dataclass(frozen=True)
class SavedStep:
    """A step of which the run has a checkpoint, and the model object has the weights."""

    checkpoint: Path
    state: TrainState
    starting_model: str
    is_best_step: bool = False  # the object has the best step's weights instead, from which the run would not go on


class Mirror:
    """Updates the object whenever the run saves, so however the run ends, the object has its last saved step.

    With `follows_steps`, it also does so after each step, for callbacks that use the model.
    """

    def __init__(self, model: Any, trainer: Trainer, *, follows_steps: bool) -> None:
        self.model = model
        self.trainer = trainer
        self.follows_steps = follows_steps
        self.merges_adapter = trainer.config.lora_rank > 0 and not model_object.is_peft(model)
        self.saved: SavedStep | None = None
        self._copied_at: str | None = None  # the step whose weights the object has, by its checkpoint's name

    def before_hook(self, hook: Hook) -> None:
        """All ranks call this, since the engine's weights may be sharded."""
        trainer = self.trainer
        checkpoint = trainer.checkpoints.folder.path / checkpoint_name(trainer.state)
        is_saved = hook in ("on_save", "on_end") or (hook == "on_start" and trainer.is_resumed)
        is_best_step = hook == "on_end" and trainer.checkpoints.has_loaded_best
        is_followed = self.follows_steps and hook in AFTER_A_CHANGE and not self.merges_adapter
        if is_best_step or (hook == "on_end" and self.follows_steps):  # a callback may have edited the object
            self._copied_at = None
        if (is_saved or is_followed) and self._copied_at != checkpoint.name:
            self._copy_weights()
            self._copied_at = checkpoint.name
        if is_saved:
            self.saved = SavedStep(checkpoint, copy.deepcopy(trainer.state), trainer.config.model, is_best_step)

    @torch.no_grad()
    def _copy_weights(self) -> None:
        self._widen_if_it_overflows()
        if model_object.is_peft(self.model):
            self._copy_adapter()
            return
        tensors = self.model.state_dict()
        rename = renamer(self.model)
        weights = self._merged_weights() if self.merges_adapter else self._trained_weights()
        for name, value in weights:
            tensor = tensors[rename(name)]
            tensor.copy_(round_stochastically(value, tensor.dtype))

    def _copy_adapter(self) -> None:
        keep_small_changes(self.model)
        weights = model_object.trained_weights(self.model)
        rename = renamer(self.model.get_base_model())
        embedding_dtype = self.model.get_input_embeddings().weight.dtype
        for name, value in self._trained_weights():
            weight = weights[rename(name)]
            dtype = embedding_dtype if name.endswith(ROWS) else weight.dtype  # peft casts those rows as it uses them
            weight.copy_(round_stochastically(value, dtype))

    def _trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the fp32 masters. A frozen weight is left out, since the run has rounded it to its own precision."""
        optimizer_state = self.trainer.models.engine.optimizer_state
        trained = optimizer_state.trained_names
        return ((name, value) for name, value in optimizer_state.masters() if name in trained)

    def _merged_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights that the run's adapter has changed, and under QLoRA those that it has quantized."""
        engine = self.trainer.models.engine
        host = torch.device("cpu")
        weights = engine.optimizer_state.working_weights(host)
        trained = {lora.stock_name(name).partition(".lora_")[0] for name in engine.optimizer_state.trained_names}
        for name, value in lora.merged(engine.model, weights, engine.optimizer_state.lazy_masters(host)):
            is_trained = name in trained or name.rpartition(".")[0] in trained
            if is_trained or (self.trainer.config.load_in_4bit and name not in engine.model.frozen):
                yield name, value

    def _widen_if_it_overflows(self) -> None:
        upcast_blocks = self.trainer.state.numerics.upcast_blocks
        if upcast_blocks and self.model.dtype == torch.float16 and not model_object.quantization_of(self.model):
            self.trainer.console.warn(
                f"{upcast_blocks[0]} overflows fp16, so your model object is now in fp32, in which it works."
            )
            self.model.float()
