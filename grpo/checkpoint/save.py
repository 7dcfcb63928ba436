"""Save a run's checkpoints, its reference and its final model."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from grpo.checkpoint.best_step import best_checkpoint, verify_best
from grpo.checkpoint.export import ModelWriter
from grpo.checkpoint.format import (
    Origin,
    RunRecord,
    checkpoint_name,
    read_checkpoint,
    rewrite_state,
    seal,
    write_origin,
    write_state,
)
from grpo.checkpoint.original_layout import Tensors
from grpo.checkpoint.resume import restore_weights
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.shards import new_folder, shared_checksums, write_shards
from grpo.files import to_json, writing
from grpo.runtime.hardware import DTYPES
from grpo.types import TrainState

# `save_minutes: auto` waits this long, and also this many times as long as the last save took.
ROLLING_SECONDS = 300
ROLLING_SAVE_TIMES = 50


@dataclass
class Checkpointer:
    """Decides when to save, and saves. All ranks call each method together."""

    folder: RunFolder
    writer: ModelWriter
    record: RunRecord
    on_save: Callable[[Path], None]
    moved_reference: Callable[[], Tensors | None]
    saved_at: float = field(default_factory=time.monotonic)
    save_seconds: float = 0.0  # how long the last save took
    has_loaded_best: bool = False  # the engine has an earlier step's weights, so nothing more can be saved

    def __post_init__(self) -> None:
        self.optimizer_state = self.writer.optimizer_state
        self.config = self.writer.config
        self.world = self.writer.world

    def can_save(self, state: TrainState) -> bool:
        """Return whether the weights are a finished step's. They are not from a step's first update until its end."""
        return self.optimizer_state.updates == state.updates and not self.optimizer_state.is_stepping

    def save_if_due(self, state: TrainState, *, requested: bool) -> None:
        step = state.warm_step if state.in_warm_start else state.step
        is_due = {
            "steps": self.config.save_steps > 0 and step % self.config.save_steps == 0,
            "epoch": not state.in_warm_start and state.cursor.is_between_epochs,
            "no": False,
        }
        if requested or is_due[self.config.save_strategy]:
            self.save(state)
        elif self._is_overdue():
            self.save(state, is_rolling=self.config.keeps_rolling_checkpoint)

    def save(self, state: TrainState, *, is_rolling: bool = False) -> Path:
        """Save the last finished step. If it is saved already, only bring its state up to date."""
        began = time.monotonic()
        path = self.folder.path / checkpoint_name(state)
        world = self.world
        if world.on_rank0(path.exists):
            world.on_rank0(writing(path)(lambda: self._update(path, state, is_rolling=is_rolling)))
            return path

        @writing(path)
        def finish() -> None:
            write_state(draft, state, self.record, is_rolling=is_rolling)
            self.folder.sync_logs()

        with new_folder(path, world) as draft:
            self.writer.write_trained(draft, torch.float32, state.numerics.upcast_blocks)
            write_shards(draft, "optimizer", self.optimizer_state.moments(), world)
            reference = self.moved_reference()
            if reference:
                write_shards(draft, "reference", reference, world)
            world.on_rank0(finish)
            self._seal(draft)
        world.on_rank0(writing(path)(lambda: self.folder.prune(self.config.save_total_limit, state)))
        self.on_save(path)
        self.saved_at = time.monotonic()
        self.save_seconds = self.saved_at - began
        return path

    def save_reference(self, state: TrainState) -> None:
        """Save the reference, once for the run. Do so even with beta 0, since a resumed run may raise beta."""
        with self._output("reference") as draft:
            self.writer.write_trained(draft, DTYPES[self.config.precision], state.numerics.upcast_blocks)

    def save_final(self, state: TrainState) -> Path:
        """Save the final model in the run's precision, or in fp32 if it overflows fp16, so that it works anywhere."""
        last = checkpoint_name(state)
        weights_of = self._load_best(state) if self.config.load_best_model_at_end else last
        origin = Origin(weights_of, written_after=last)
        upcast_blocks = state.numerics.upcast_blocks
        overflows = self.config.precision == "fp16" and upcast_blocks
        if self.config.lora_rank:
            with self._output("adapter", origin) as draft:
                self.writer.write_trained(draft, torch.float32, upcast_blocks)
        with self._output("final", origin) as draft:
            self.writer.write_final(draft, torch.float32 if overflows else DTYPES[self.config.precision], upcast_blocks)
        return self.folder.path / "final"

    def _update(self, path: Path, state: TrainState, *, is_rolling: bool) -> None:
        """Record what happened since this step was saved: an evaluation, a new ranking, or a reason to keep it."""
        saved = read_checkpoint(path)
        stays_rolling = saved.is_rolling and is_rolling
        has_same_scores = _scores(saved.state) == _scores(state)
        if path.is_symlink() or (has_same_scores and stays_rolling == saved.is_rolling):  # a link is another run's
            return
        self.folder.sync_logs()
        rewrite_state(path, state, self.record, is_rolling=stays_rolling)
        self.folder.prune(self.config.save_total_limit, state)

    def _load_best(self, state: TrainState) -> str:
        """Load the best checkpoint's weights, and return its name. Nothing can be saved afterwards."""
        say = self.folder.console.say
        best = self.world.on_rank0(lambda: best_checkpoint(state, self.folder.path))
        if best is None:
            say(f"No checkpoint has a held-out {state.ranking.metric}, so final/ holds the last step.")
            return checkpoint_name(state)
        if best.name != checkpoint_name(state):
            self.world.on_rank0(lambda: verify_best(best))
            restore_weights(best, self.writer.model, self.optimizer_state, is_lora=self.config.lora_rank > 0)
            self.has_loaded_best = True
        say(f"final/ gets the weights of {best.name}, the best checkpoint.")
        return best.name

    @contextmanager
    def _output(self, name: str, origin: Origin | None = None) -> Iterator[Path]:
        """Yield a draft that then replaces the folder `name`. Its checksums let a later run replace it in turn."""
        with new_folder(self.folder.path / name, self.world) as draft:
            yield draft
            if origin:
                self.world.on_rank0(writing(draft)(lambda: write_origin(draft, origin)))
            self._seal(draft)
            self.world.on_rank0(lambda: self.folder.make_room_for_model(name))

    def _seal(self, draft: Path) -> None:
        checksums = shared_checksums(draft, self.world)
        self.world.on_rank0(writing(draft)(lambda: seal(draft, checksums)))

    def _is_overdue(self) -> bool:
        """Return whether `save_minutes` have passed since the last save, by rank 0's clock."""
        if self.config.keeps_rolling_checkpoint:
            seconds = max(ROLLING_SECONDS, ROLLING_SAVE_TIMES * self.save_seconds)
        else:
            seconds = 60 * self.config.save_minutes
        return seconds > 0 and self.world.gather(time.monotonic() - self.saved_at >= seconds)[0]


def _scores(state: TrainState) -> str:
    """Return what decides the best step, as JSON, in which a NaN equals the null that it was stored as."""
    return to_json([state.evaluated_step, state.ranking, state.held_out_values])
