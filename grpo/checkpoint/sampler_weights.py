"""The policy's current weights, for a sampler that has its own copy, and the folder through which they can reach it."""

import shutil
import uuid
from pathlib import Path

from grpo.checkpoint.export import with_buffers
from grpo.checkpoint.original_layout import Tensors, in_original_layout, with_all_tied_names, with_new_embeddings
from grpo.checkpoint.shards import new_folder, write_shards
from grpo.engine.optimizer import OptimizerState
from grpo.files import writing
from grpo.model.adapters import lora
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles
from grpo.model.rounding import round_stochastically
from grpo.runtime.world import World


def sampler_weights(model: LanguageModel, optimizer_state: OptimizerState, files: ModelFiles, world: World) -> Tensors:
    """Yield the weights one block at a time: untied, with any adapter merged, and named as in the starting model."""
    weights: Tensors = optimizer_state.working_weights(world.device)
    dtype = model.head.weight.dtype
    if hasattr(model.lm, "peft_config"):
        merged = lora.merged(model, weights, optimizer_state.lazy_masters(world.device))
        weights = ((name, round_stochastically(weight, dtype)) for name, weight in merged)
    shapes = with_all_tied_names(model, with_new_embeddings(model, files.shapes))
    return in_original_layout(model, with_buffers(model, weights), shapes, files)


class WeightsFolder:
    """Holds one copy of the weights at a time. Each has a new name, so a network file system serves no stale one."""

    def __init__(self, run_folder: Path, world: World) -> None:
        self.path = run_folder / ".vllm-weights"
        self.world = world

    def publish(self, weights: Tensors) -> Path:
        @writing(self.path)
        def make_room() -> Path:
            self.path.mkdir(exist_ok=True)
            for older in self.path.iterdir():
                shutil.rmtree(older, ignore_errors=True)
            return self.path / uuid.uuid4().hex

        folder = self.world.on_rank0(make_room)
        with new_folder(folder, self.world) as draft:
            write_shards(draft, "model", weights, self.world)
        return folder

    def remove(self) -> None:
        if self.world.rank == 0:
            shutil.rmtree(self.path, ignore_errors=True)
