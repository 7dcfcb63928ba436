"""The parts of a run that every stage of a step may need."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from grpo.checkpoint.run_folder import RunFolder
from grpo.console import Console
from grpo.distributed.signals import StopSignal
from grpo.distributed.world import World
from grpo.engine.engine import AdapterReference, Engine, FrozenEngine
from grpo.model import lora
from grpo.model.loading import load_weights
from grpo.model.probe import choose_path
from grpo.numerics.guard import ForwardGuard
from grpo.numerics.loss_scale import ScaleRule
from grpo.reporting.trackers import Trackers
from grpo.training.plan import Plan
from grpo.training.progress import Progress


class Run:
    def __init__(self, plan: Plan, progress: Progress, world: World, console: Console) -> None:
        self.plan, self.config, self.world, self.console = plan, plan.config, world, console
        self.folder = RunFolder(Path(self.config.output_dir))
        self.stop = StopSignal(world)
        self.scale_rule = ScaleRule(**plan.settings.ds.loss_scale)
        self.progress = progress
        self.finished = deepcopy(progress)  # as it was after the last whole step; this is what a checkpoint holds
        self.saved_at = time.monotonic()
        self.seconds: dict[str, float] = defaultdict(float)  # of the current step, by phase
        self.trackers = Trackers(console)

        config = self.config
        model = world.together(lambda: load_weights(plan.files.folder))
        longest = config.max_prompt_length + config.max_completion_length
        if reason := choose_path(model, plan.files.tokenizer, longest, world):
            console.say(f"This model takes the plain padded path, which is slower: {reason}.")
        if config.lora_rank:
            has_warm_start = bool(progress.warming or progress.warm_step)
            alpha = config.lora_alpha or config.lora_rank
            lora.add_adapters(model, config.lora_rank, alpha, config.seed, with_reference=has_warm_start)
        if self.config.gradient_checkpointing:
            model.checkpoint_blocks()
        self.engine = Engine(model, plan.layout, self.config, world)
        self.reference: FrozenEngine | None = None
        is_fp16 = self.config.precision == "fp16"
        self.guard = ForwardGuard([], is_fp16, progress.widened, world, console, self.stop.interruptible)
        self.guard.add(model)

    def load_reference(self) -> None:
        """The model that GRPO started from."""
        if not self.config.beta:
            return
        source = self.folder.path / "reference" if self.progress.warm_step else self.plan.files.folder
        if self.config.lora_rank:
            for name, weight in lora.read_adapter(source, lora.REFERENCE) if self.progress.warm_step else ():
                self.engine.state.load_working_weight(name, weight)
            self.reference = AdapterReference(self.engine)
            return
        model = self.world.together(lambda: load_weights(source))
        model.use_packs(self.engine.model.packed)
        self.reference = FrozenEngine(model, self.plan.layout, self.config, self.world)
        self.guard.add(model)

    def commit(self) -> None:
        """Mark a point from which the run could be resumed."""
        self.progress.updates = self.engine.state.updates
        self.finished = deepcopy(self.progress)

    @property
    def can_save(self) -> bool:
        """False between a step's first update and its end, when the weights belong to no whole step."""
        return self.engine.state.updates == self.finished.updates

    def check_stop(self) -> None:
        if self.can_save:
            self.stop.check()

    def log(self, name: str, records: list[dict[str, object]]) -> None:
        if records:
            self.world.on_rank0(lambda: self.folder.append(name, records))

    @contextmanager
    def clock(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            error.add_note(phase)  # so that running out of memory can name the setting to lower
            raise
        self.seconds[phase] += time.perf_counter() - start
