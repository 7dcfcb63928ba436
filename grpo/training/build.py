"""Build the parts of a run from its plan, connect them, and run them. No other file knows them all."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from grpo.checkpoint import resume
from grpo.checkpoint.export import ModelWriter, task_record
from grpo.checkpoint.format import Checkpoint
from grpo.checkpoint.held_out_scores import with_metric_functions
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.save import Checkpointer
from grpo.checkpoint.vllm_weights import WeightsFolder
from grpo.console import Console
from grpo.device.phases import phase
from grpo.distributed.signals import StopSignal
from grpo.distributed.world import World
from grpo.engine.engine import AdapterReference, Engine, FrozenEngine
from grpo.engine.launch import with_new_group
from grpo.evaluation.evaluator import Evaluator
from grpo.fast_paths.choose import PathChooser
from grpo.model import lora
from grpo.model.expert_holders import dealing_out_experts
from grpo.model.language_model import LanguageModel
from grpo.model.loading import load_weights
from grpo.model.patches import patch_for_training
from grpo.model.towers import vision_weights
from grpo.numerics.guard import ForwardGuard
from grpo.numerics.loss_scale import LossScaler, ScaleRule
from grpo.reporting.callback import Callback, RunInfo, WeightsMirror
from grpo.reporting.dispatch import Callbacks
from grpo.reporting.health import HealthWarnings
from grpo.reporting.logs import LogWriter
from grpo.reporting.progress import ProgressPrinter
from grpo.reporting.report import ReportWriter
from grpo.reporting.rollouts import RolloutWriter
from grpo.reporting.trackers import Trackers
from grpo.rollout.ahead import AheadCollector
from grpo.rollout.collector import Collector
from grpo.rollout.episodes import EpisodeRunner
from grpo.sampling.protocol import ConcurrentSampler
from grpo.training import loop
from grpo.training.batches import Objective, grpo_objective
from grpo.training.evaluation import Evaluations
from grpo.training.learner import Learner
from grpo.training.overlap import AheadOverlap, Overlap
from grpo.training.passes import LogprobEngine, Passes
from grpo.training.plan import Plan
from grpo.training.recovery import Recovery
from grpo.training.reference import ReferenceSync
from grpo.training.samplers import Samplers, prepare_for_vllm
from grpo.training.stopping import EarlyStopping, saving_on_stop
from grpo.training.warm_start import Demonstrations, warm_start
from grpo.types import Sample, TrainState


def build_and_train(
    plan: Plan,
    state: TrainState,
    resumed: Checkpoint | None,
    folder: RunFolder,
    world: World,
    console: Console,
    engines: ExitStack,
) -> Path:
    """Run the warm start and GRPO, and return the folder of the trained model. `engines` will close the engines."""
    config, is_fp16 = plan.config, plan.config.precision == "fp16"
    state = world.on_rank0(lambda: with_metric_functions(state, config, plan.data.sets, console))
    uses_vllm = prepare_for_vllm(plan, state, world, console)
    with phase("loading the model"):
        engine, paths, deterministic = _load_policy(plan, state, resumed, world, console)
        engines.callback(engine.close)
        samplers = Samplers(plan, engine, paths, console)
        builtin = None if uses_vllm else samplers.builtin()  # on the starting weights, so a resume has the same paths
        if resumed:
            is_lora = config.lora_rank > 0
            resume.restore_tensors(resumed.path, engine.model, engine.optimizer_state, state.updates, is_lora=is_lora)
    world.on_rank0(lambda: resume.prepare_folder(folder, state, resumed, plan.record, plan.settings))

    stop_signal, optimizer_state = StopSignal(world), engine.optimizer_state
    guard = ForwardGuard(engine.model, state.numerics.upcast_blocks, world, console, is_fp16=is_fp16)
    mirrors = [callback for callback in config.callbacks if isinstance(callback, WeightsMirror)]
    for mirror in mirrors:
        mirror.run_state = state
    built_in = _built_in_callbacks(plan, state, folder, console)
    callbacks = Callbacks(built_in, plan.callbacks, stop_signal, console, mirrors, optimizer_state.masters)
    task = task_record(plan.record.recipe, plan.data.example(0), plan.prompts.date)
    writer = ModelWriter(engine.model, optimizer_state, plan.files, plan.prompts.stop_ids, task, config, world)
    on_save = partial(callbacks.call, "on_save")
    sync = ReferenceSync(optimizer_state, config, resumed.path if resumed else None)
    checkpoints = Checkpointer(folder, writer, optimizer_state, plan.record, config, world, on_save, sync.weights)

    weights_folder = WeightsFolder(folder.path, world)
    sampler, interruptible = builtin or samplers.vllm(guard, weights_folder, stop_signal), stop_signal.interruptible
    episodes = EpisodeRunner(sampler, plan.prompts, guard, world, plan.multi_turn, interruptible, samplers.fall_back)
    collector, overlap = _collectors(plan, episodes, console, engines)
    evaluator = Evaluator(plan.data.held_out, collector.collect_held_out, plan.prompts, config, sets=plan.data.sets)
    evaluations = Evaluations(evaluator, plan.metrics, guard, stop_signal, callbacks, checkpoints, plan.total_steps)

    def check_stop() -> None:
        if checkpoints.can_save(state):  # a step that has made its first update is finished first
            stop_signal.check()

    filler = Sample(plan.first_prompt_ids[:1], plan.first_prompt_ids[-1:], (True,))  # the shortest real input
    passes = Passes(engine, world, int(config.micro_batch_tokens), filler, check_stop, deterministic)
    scaler = LossScaler(ScaleRule(**plan.settings.ds.loss_scale), state.numerics.loss_scale, console, is_fp16=is_fp16)
    recovery = Recovery(passes, scaler, guard, plan.prompts.decode, console, state.numerics.failed_steps)

    def has_finished() -> bool:
        return callbacks.stop_requested or (state.step == plan.total_steps and not state.in_warm_start)

    with (
        stop_signal.listening(),
        callbacks.ending_on_error(),
        weights_folder.removed_afterwards(),
        saving_on_stop(state, checkpoints, console, has_finished),
    ):
        callbacks.call("on_start", RunInfo(config, state.step, plan.total_steps))
        guard.check_weights()
        if state.in_warm_start:
            environments = plan.multi_turn.environments if plan.multi_turn else None
            demonstrations = Demonstrations(plan.data, plan.prompts, config, console, environments, world)
            learner = Learner(Objective(), passes, scaler, recovery)
            warm_start(state, config, demonstrations, learner, checkpoints, callbacks, optimizer_state.reset)
        if not callbacks.stop_requested:
            with phase("loading the model"):
                reference = _load_reference(plan, state, folder, engine, guard, world)
            if isinstance(reference, FrozenEngine):
                engines.callback(reference.close)
                sync.attach(reference)
            learner = Learner(grpo_objective(config, plan.term), passes, scaler, recovery, reference)
            loop.train(
                state, config, plan.total_steps, collector, learner, sync, evaluations, checkpoints, callbacks, overlap
            )
        checkpoints.save(state)
        final = checkpoints.save_final(state)
    callbacks.call("on_end", final)
    return final


def _load_policy(
    plan: Plan, state: TrainState, resumed: Checkpoint | None, world: World, console: Console
) -> tuple[Engine, PathChooser, bool]:
    """Load the policy. Return its engine, the chooser of its fast paths, and whether updates are deterministic."""
    config, files = plan.config, plan.files
    model = _load_weights(plan, world, files.weights_folder, files.adapter)
    paths = PathChooser(model, files.tokenizer, world)  # on the starting weights, so a resume chooses the same
    paths.on_host(config.max_length)
    has_warm_start = state.in_warm_start or state.warm_step > 0
    patch_for_training(
        model, files, config, world.device, resumed.path if resumed else None, has_warm_start=has_warm_start
    )
    engine = Engine(model, plan.layout, config, world)
    tower = vision_weights(model.lm).values() if plan.may_show_images else ()
    with engine.gathered([*paths.excerpt.weights, *tower]):
        paths.for_forward_passes(trains=True)
        if plan.may_show_images:
            is_needed = plan.data.has_images or config.train_vision
            paths.for_images(plan.prompts, is_needed=is_needed, trains=config.train_vision)
        deterministic = config.deterministic and paths.can_be_deterministic()
    for line in paths.fallbacks():
        console.say(line)
    return engine, paths, deterministic


def _load_weights(plan: Plan, world: World, folder: Path, adapter: Path | None = None) -> LanguageModel:
    with dealing_out_experts(world) if plan.layout.stage == 3 and world.size > 1 else nullcontext():
        return world.together(lambda: load_weights(folder, adapter, trust_remote_code=plan.config.trust_remote_code))


def _load_reference(
    plan: Plan, state: TrainState, folder: RunFolder, policy: Engine, guard: ForwardGuard, world: World
) -> LogprobEngine | None:
    """Load the model that GRPO started from, or return None if there is no KL term."""
    if not plan.config.beta:
        return None
    source = folder.path / "reference" if state.warm_step else plan.files.folder
    if plan.config.lora_rank:
        if state.warm_step:
            for name, weight in lora.read_adapter(policy.model, source, lora.REFERENCE).items():
                policy.optimizer_state.load_working_weight(name, weight)
        return AdapterReference(policy)
    model = _load_weights(plan, world, source)
    model.take_paths_of(policy.model)
    reference = FrozenEngine(model, plan.layout, plan.config, world)
    guard.add(model)
    return reference


def _collectors(
    plan: Plan, episodes: EpisodeRunner, console: Console, stack: ExitStack
) -> tuple[Collector, Overlap | None]:
    """Return the run's collector, and what samples beside the learner if anything does."""
    config, sampler, world = plan.config, episodes.sampler, episodes.world
    parts = (plan.data, episodes, plan.rewards, config, world, console)
    if not config.steps_ahead or not isinstance(sampler, ConcurrentSampler):
        return Collector(*parts), None
    if config.steps_ahead > 1:
        ahead = AheadCollector(*parts, sampler=sampler, total_steps=plan.total_steps)
        stack.callback(ahead.close)
        return ahead, AheadOverlap(ahead)
    # This one has its own process group, and no fallback, which would use the model.
    beside = replace(episodes, world=with_new_group(world), fallback=None)
    return Collector(*parts), Overlap(Collector(plan.data, beside, plan.rewards, config, beside.world, console))


def _built_in_callbacks(plan: Plan, state: TrainState, folder: RunFolder, console: Console) -> list[Callback]:
    config = plan.config
    callbacks = [
        LogWriter(folder, config, plan.total_steps),
        ProgressPrinter(console, state, config, plan.total_steps),
        Trackers(console),
        ReportWriter(folder, console),
        HealthWarnings(console, state, config),
    ]
    if config.save_rollouts != "none":
        callbacks.append(RolloutWriter(folder, config, plan.files.tokenizer, plan.data.sets))
    if config.early_stopping_patience:
        callbacks.append(EarlyStopping(config.early_stopping_patience, state, console))
    return callbacks
