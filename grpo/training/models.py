"""Load the models of a run onto their devices: the policy with its sampler, the reference and the teacher."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path

from grpo.checkpoint import resume
from grpo.checkpoint.format import Checkpoint
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.sampler_weights import WeightsFolder, sampler_weights
from grpo.console import Console
from grpo.data.chat import PromptBuilder
from grpo.engine.engine import AdapterReference, Engine, FrozenEngine
from grpo.errors import InputError, SamplerError
from grpo.fast_paths.choose import PathChooser
from grpo.model.adapters import lora
from grpo.model.experts import dealing_out_experts
from grpo.model.language_model import LanguageModel
from grpo.model.loading import ModelFiles, load_weights
from grpo.model.patches import patch_for_training
from grpo.model.vision.towers import vision_weights
from grpo.numerics.guard import ForwardGuard
from grpo.runtime.hardware import DTYPES
from grpo.runtime.phases import phase
from grpo.runtime.signals import StopSignal
from grpo.sampling.backend import Backend, Policy
from grpo.sampling.builtin.backend import BuiltinBackend
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.sampling.protocol import Sampler, SamplerOverflow
from grpo.training.passes import LogprobEngine
from grpo.training.plan import Plan
from grpo.training.reference import ReferenceSync
from grpo.training.teacher import Teacher
from grpo.types import TrainState


class Models:
    """The policy's engine, its sampler and its guard against overflow, as the resumed checkpoint left them.

    Fast paths are checked on the starting weights, before the checkpoint is restored, so a resume chooses the same.
    """

    def __init__(
        self,
        plan: Plan,
        state: TrainState,
        resumed: Checkpoint | None,
        folder: RunFolder,
        stop_signal: StopSignal,
        console: Console,
        stack: ExitStack,
    ) -> None:
        self.plan = plan
        self.config = config = plan.config
        self.folder = folder
        self.world = stop_signal.world
        self.console = console
        self._stack = stack
        checkpoint = resumed.path if resumed else None

        backend = self._ready_backend(state)
        with phase("loading the model"):
            self.engine, self._paths = self._load_policy(state, checkpoint)
            self.is_deterministic = self._check_passes()
            self.guard = ForwardGuard(self.engine.model, (), self.world, console, is_fp16=config.precision == "fp16")
            self._policy = self._as_policy(stop_signal)
            self.sampler = backend.build(self._policy)
            if checkpoint:
                is_lora = config.lora_rank > 0
                resume.restore_tensors(
                    checkpoint, self.engine.model, self.engine.optimizer_state, state.updates, is_lora=is_lora
                )
        self.guard.restore(state.numerics.upcast_blocks)
        self.reference_sync = ReferenceSync(self.engine.optimizer_state, config, checkpoint)

    def load_reference(self, state: TrainState) -> LogprobEngine | None:
        """Load the model that GRPO started from, or return None if neither the KL term nor the teacher needs it."""
        if not self.config.needs_reference:
            return None
        source = self.folder.path / "reference" if state.warm_step else self.plan.files.folder
        with phase("loading the model"):
            if self.config.lora_rank:
                if state.warm_step:
                    for name, weight in lora.read_adapter(self.engine.model, source, lora.REFERENCE).items():
                        self.engine.optimizer_state.load_working_weight(name, weight)
                return AdapterReference(self.engine)
            model = self._load_weights(source)
            model.take_paths_of(self.engine.model)
            reference = FrozenEngine(model, self.plan.layout, self.config, self.world)
            self._stack.callback(reference.close)
            self.guard.add(model)
        self.reference_sync.attach(reference)
        return reference

    def load_teacher(self, state: TrainState, reference: LogprobEngine | None) -> Teacher | None:
        plan = self.plan
        if plan.teacher is None:
            return None
        if plan.teacher.files:
            with phase("loading the model"):
                engine = self._load_frozen(plan.teacher.files)
            blocks = state.numerics.teacher_blocks
            guard = ForwardGuard(engine.model, blocks, self.world, self.console, is_fp16=self.guard.is_fp16)
            guard.check_weights()
            teacher = Teacher(engine, guard, plan.prompts)
        else:
            assert reference
            teacher = Teacher(reference, self.guard, plan.prompts, is_starting_model=True)
        for model in (self.engine.model, teacher.engine.model):
            if not model.chunks_head:
                name = type(model.lm).__name__
                raise InputError(f"{name} changes its logits in an unknown way, so it cannot teach or be taught.")
        return teacher

    def _load_frozen(self, files: ModelFiles) -> FrozenEngine:
        """Load another model than the policy, which takes the fast paths that pass its own checks."""
        plan = self.plan
        with self._dealing_out_experts() if not files.adapter else nullcontext():
            model = self.world.together(partial(files.load, DTYPES[self.config.precision]))
        paths = PathChooser(model, files.tokenizer, self.world)
        paths.on_host(self.config.max_length + (plan.teacher.longest_prompt if plan.teacher else 0))
        engine = FrozenEngine(model, plan.layout, self.config, self.world)
        self._stack.callback(engine.close)
        sees_images = self.engine.model.vision is not None
        tower = vision_weights(model.lm).values() if sees_images else ()
        with engine.gathered([*paths.excerpt.weights, *tower]):
            paths.for_forward_passes(trains=True)
            if sees_images:
                paths.for_images(PromptBuilder(files, plan.prompts.date, self.config), is_needed=plan.data.has_images)
        if sees_images and model.vision is None:
            plan.prompts.image_refusal = f"The teacher {files.name} cannot be shown images. Take one that can."
        for line in paths.fallbacks():
            self.console.say(f"The teacher: {line}")
        return engine

    def fall_back(self, overflow: SamplerOverflow) -> Sampler:
        """Return the built-in sampler, which can compute a block in fp32, in place of one that has overflowed."""
        return self._builtin_instead(str(overflow)).build(self._policy)

    def _ready_backend(self, state: TrainState) -> Backend:
        """Return the backend that will sample. Wait for it before the model loads, so that a mistake shows at once."""
        backend = self.plan.backend
        upcast_blocks = state.numerics.upcast_blocks
        if upcast_blocks and self.config.precision == "fp16" and not backend.runs_the_policy:
            return self._builtin_instead(f"{upcast_blocks[0]} overflows fp16")
        self.world.together(lambda: backend.wait_until_ready(self.plan.files, self.console))
        return backend

    def _builtin_instead(self, cause: str) -> Backend:
        problem = f"{cause}, and {self.plan.backend.name} cannot compute a block in fp32."
        memory = self.plan.memory
        if not memory.has_room_to_fall_back:
            advice = "Resume with --precision bf16, on the server too." if self.config.precision == "fp16" else ""
            raise SamplerError(
                f"{problem} The built-in sampler can, but it would need {memory.peak_after_falling_back / 1e9:.1f} GB "
                f"on each rank, and {memory.target.free_bytes / 1e9:.1f} GB is free. {advice or 'Check the model.'}"
            )
        self.console.warn(f"{problem} The run goes on with the built-in sampler.")
        return BuiltinBackend(self.config)

    def _load_policy(self, state: TrainState, checkpoint: Path | None) -> tuple[Engine, PathChooser]:
        config = self.config
        files = self.plan.files
        model = self._load_weights(files.weights_folder, files.adapter)
        paths = PathChooser(model, files.tokenizer, self.world)
        paths.on_host(config.max_length)
        has_warm_start = state.in_warm_start or state.warm_step > 0
        patch_for_training(model, files, config, self.world.device, checkpoint, has_warm_start=has_warm_start)
        engine = Engine(model, self.plan.layout, config, self.world)
        self._stack.callback(engine.close)
        return engine, paths

    def _load_weights(self, folder: Path, adapter: Path | None = None) -> LanguageModel:
        load = partial(load_weights, folder, adapter, trust_remote_code=self.config.trust_remote_code)
        with self._dealing_out_experts():
            return self.world.together(load)

    def _dealing_out_experts(self) -> AbstractContextManager[None]:
        is_sharded = self.plan.layout.stage == 3 and self.world.size > 1
        return dealing_out_experts(self.world) if is_sharded else nullcontext()

    def _check_passes(self) -> bool:
        """Check the fast paths of the forward and backward passes. Return whether the updates are deterministic."""
        plan = self.plan
        config = self.config
        paths = self._paths
        tower = vision_weights(self.engine.model.lm).values() if plan.may_show_images else ()
        with self.engine.gathered([*paths.excerpt.weights, *tower]):
            paths.for_forward_passes(trains=True)
            if plan.may_show_images:
                is_needed = plan.data.has_images or config.train_vision
                paths.for_images(plan.prompts, is_needed=is_needed, trains=config.train_vision)
            # torch's switch is process-wide, so it would also reach the rewards that run beside the update.
            scores_beside_update = config.steps_ahead and plan.backend.is_concurrent
            is_deterministic = config.deterministic and not scores_beside_update and paths.can_be_deterministic()
        for line in paths.fallbacks():
            self.console.say(line)
        return is_deterministic

    def _check_sampling(self, budgets: SamplerSettings) -> SamplerSettings:
        """Check the built-in sampler's fast paths, with the whole model on each rank, as sampling will have it."""
        config = self.config
        paths = self._paths
        already_said = paths.fallbacks()
        with self.engine.gathered():
            settings = paths.for_sampling(budgets, compiled=config.torch_compile, cuda_graphs=config.cuda_graphs)
            paths.check_sampled_images(settings)
        for line in paths.fallbacks():
            if line not in already_said:
                self.console.say(line)
        return settings

    def _as_policy(self, stop_signal: StopSignal) -> Policy:
        engine = self.engine
        files = self.plan.files
        memory = self.plan.memory
        weights_folder = WeightsFolder(self.folder.path, self.world)
        self._stack.callback(weights_folder.remove)
        return Policy(
            config=self.config,
            model=engine.model,
            files=files,
            world=self.world,
            console=self.console,
            guard=self.guard,
            gathered=engine.gathered,
            logprobs=engine,
            weights=partial(sampler_weights, engine.model, engine.optimizer_state, files, self.world),
            publish=weights_folder.publish,
            check_fast_paths=self._check_sampling,
            interruptible=stop_signal.interruptible,
            probe_ids=self._paths.ids,
            block_bytes=memory.size.largest_block * memory.itemsize,
            has_room_for_gathered=memory.keeps_gathered,
        )
