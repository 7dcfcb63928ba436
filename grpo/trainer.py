"""The trainer: GRPO's loop, and the parts that it is made of.

    Collector    rows -> (Sampler) -> rollouts -> (rewards) -> groups with advantages     rollout/collector.py
    Learner      groups -> loss -> backward -> the optimizer's step                       learner.py
    Callbacks    the logs, the screen, the trackers, the report and the user's own        reporting/

`grpo train` and `GRPOTrainer` both get their `Trainer` from `with_trainer`, in run.py.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from grpo.checkpoint import resume
from grpo.checkpoint.best_step import with_metric_functions
from grpo.checkpoint.export import ModelWriter, task_record
from grpo.checkpoint.resume import Start
from grpo.checkpoint.run_folder import RunFolder
from grpo.checkpoint.save import Checkpointer
from grpo.console import Console
from grpo.evaluation.evaluator import Evaluator
from grpo.learner import Learner
from grpo.numerics.loss_scale import LossScaler, ScaleRule
from grpo.reporting.callback import RunInfo
from grpo.reporting.dispatch import Callbacks
from grpo.rollout.collector import Collector
from grpo.rollout.episodes import EpisodeRunner
from grpo.runtime.phases import phase
from grpo.runtime.signals import StopSignal
from grpo.runtime.world import World
from grpo.training import evaluation
from grpo.training.batches import Batch, Objective, grpo_objective, to_samples
from grpo.training.budgets import Budgets
from grpo.training.callbacks import built_in_callbacks
from grpo.training.metrics import step_result, warm_step_result
from grpo.training.models import Models
from grpo.training.passes import ForwardPasses
from grpo.training.plan import Plan
from grpo.training.stopping import saving_on_stop
from grpo.training.teacher import Teacher
from grpo.training.warm_start import Demonstrations
from grpo.types import Group, Sample, Score, StepResult


class Trainer:
    """One run of GRPO. Every rank has a trainer, and all call its methods together.

    `state` changes only when a step has finished, so it can be saved whenever the run stops. `stack` closes the
    engines and the sampler.
    """

    def __init__(
        self, plan: Plan, start: Start, folder: RunFolder, world: World, console: Console, stack: ExitStack
    ) -> None:
        self.plan = plan
        self.config = plan.config
        self.world = world
        self.console = console
        self.is_resumed = start.checkpoint is not None
        self.state = world.on_rank0(lambda: with_metric_functions(start.state, plan.config, plan.data.sets, console))
        self.objective = grpo_objective(
            plan.config, plan.term, corrects_sampler=plan.corrects_sampler, has_rewards=bool(plan.rewards.weights)
        )
        self.stop_signal = StopSignal(world)
        self.models = Models(plan, self.state, start.checkpoint, folder, self.stop_signal, console, stack)
        world.on_rank0(lambda: resume.prepare_folder(folder, self.state, start.checkpoint, plan.record, plan.settings))

        built_in = built_in_callbacks(plan, self.state, folder, console)
        self.callbacks = Callbacks(built_in, plan.callbacks, self.stop_signal, console)
        self.checkpoints = self._make_checkpointer(folder)
        self.collector = self._make_collector(start)
        stack.callback(self.collector.close)
        self.learner = self._make_learner()
        episodes = self.collector.episodes
        self.budgets = Budgets(plan.memory, self.learner.passes, episodes, self.checkpoints, self.state, console)
        self.evaluator = Evaluator(
            plan.data.held_out, self.collector.collect_held_out, plan.prompts, plan.config, sets=plan.data.sets
        )

    def train(self) -> Path:
        """Run the warm start and GRPO, and return the folder of the trained model."""
        with self._stopping_safely():
            self.callbacks.call("on_start", RunInfo(self.config, self.state.step, self.plan.total_steps))
            self.models.guard.check_weights()
            if self.state.in_warm_start:
                self._warm_start()
            if not self.callbacks.stop_requested:
                self.load_frozen_models()
                self._evaluate_if_due()
            while not self._has_finished():
                self.train_step()
                self._evaluate_if_due()
                self._save_if_due()
            self.save()
            final = self.checkpoints.save_final(self.state)
        self.callbacks.call("on_end", final)
        return final

    def train_step(self) -> StepResult:
        """Sample and score a batch of groups, and update the policy on it."""
        began = time.perf_counter()
        step = self.state.step + 1
        self.callbacks.call("on_step_begin", step)

        batch = self.budgets.within_memory(partial(self.collector.next_batch, self.state))
        samples = self.samples_of(batch.groups)
        rates = self.plan.rates
        rate = rates.next_rate(self.state)
        learn = partial(self.learner.step, samples, self.objective, rate, rates.measures_next_step(self.state))
        stats = self.collector.sample_ahead_during(partial(self.budgets.within_memory, learn), step)
        self.models.reference_sync.move_if_due(step)

        self.state.finish_step(batch, stats, rates.after_next_step(self.state, samples, stats.update_kl))
        result = step_result(step, batch, stats, self.config, seconds=time.perf_counter() - began)
        self.callbacks.call("on_step_end", result)
        return result

    def evaluate(self) -> StepResult:
        """Score the policy on the held-out rows, and rank this step among those that were evaluated."""
        state = self.state
        result = self.budgets.within_memory(partial(self.evaluator.evaluate, state.step, self._measure))
        numerics = state.numerics
        teacher = self.learner.teacher
        if teacher:
            teacher_kl = self.budgets.within_memory(partial(self._teacher_kl, teacher, result.sampled))
            result = replace(result, metrics=result.metrics | {"teacher_kl": teacher_kl})
            numerics = replace(numerics, teacher_blocks=teacher.guard.upcast_blocks)
        numerics = replace(numerics, upcast_blocks=self.models.guard.upcast_blocks)
        ranking = evaluation.ranking_for(self.config, state, result.metrics, self.console)
        state.finish_evaluation(ranking, result.metrics, numerics)
        result = replace(result, metrics=result.metrics | {"best_step": state.best_step()})
        self.callbacks.call("on_evaluate", result)
        return result

    def save(self) -> Path:
        """Save a checkpoint of the last finished step, and return its folder."""
        return self.checkpoints.save(self.state)

    def load_frozen_models(self) -> None:
        """Load the reference and the teacher, which a warm start does not need."""
        reference = self.models.load_reference(self.state)
        self.learner.reference = reference if self.config.beta else None
        self.learner.teacher = self.models.load_teacher(self.state, reference)

    def samples_of(self, groups: list[Group]) -> list[Sample]:
        samples = to_samples(groups, self.config)
        teacher = self.learner.teacher
        return teacher.with_own_prompts(samples, groups) if teacher else samples

    def _teacher_kl(self, teacher: Teacher, groups: list[Group]) -> Score:
        """Return the mean KL of the groups' tokens. It takes a step's worth at a time, which the memory plan holds."""
        size = max(1, self.config.prompts_per_step * self.config.num_generations // self.config.num_generations_eval)
        parts = [self.samples_of(groups[start : start + size]) for start in range(0, len(groups), size)]
        with phase("teacher"):
            return teacher.mean_kl([Batch(samples, self.objective) for samples in parts], self.learner.passes)

    def _warm_start(self) -> None:
        """Take supervised steps on the rows' demonstrations. The model after them is GRPO's reference."""
        state = self.state
        config = self.config
        demonstrations = self._make_demonstrations()
        while state.warm_step < config.warm_start_steps and not self.callbacks.stop_requested:
            samples, cursor = demonstrations.next_batch(state)
            learn = partial(self.learner.step, samples, Objective(), config.warm_start_learning_rate)
            stats = self.budgets.within_memory(learn)
            state.finish_warm_step(cursor, stats)
            self.callbacks.call("on_warm_step_end", warm_step_result(state.warm_step, stats))
            self._save_if_due()
        if not self.callbacks.stop_requested:
            self.checkpoints.save_reference(state)
            # AdamW's moments from the supervised loss would steer GRPO's first steps.
            self.models.engine.optimizer_state.reset()
            state.finish_warm_start()

    def _evaluate_if_due(self) -> None:
        is_requested = self.callbacks.take_request("evaluation")
        if not self.evaluator.examples:
            if is_requested:
                self.console.warn("A callback asks for an evaluation, and no rows are held out.", once="no rows")
            return
        if evaluation.is_due(self.config, self.state, self.plan.total_steps, is_requested=is_requested):
            self.evaluate()
            if evaluation.needs_checkpoint(self.config, self.state):
                self.save()

    def _measure(self, groups: list[Group], step: int) -> dict[str, Score]:
        def measure() -> dict[str, Score]:
            with self.stop_signal.interruptible():
                return self.plan.metrics.measure(groups, step)

        return self.world.on_rank0(measure)

    def _save_if_due(self) -> None:
        self.checkpoints.save_if_due(self.state, requested=self.callbacks.take_request("save"))

    def _has_finished(self) -> bool:
        is_at_end = self.state.step == self.plan.total_steps and not self.state.in_warm_start
        return is_at_end or self.callbacks.stop_requested

    @contextmanager
    def _stopping_safely(self) -> Iterator[None]:
        """Turn a signal into an error on all ranks. On an error, save the last finished step and tell the callbacks."""
        with (
            self.stop_signal.listening(),
            self.callbacks.ending_on_error(),
            saving_on_stop(self.state, self.checkpoints, self.console, self._has_finished),
        ):
            yield

    def _check_stop(self) -> None:
        if self.checkpoints.can_save(self.state):  # a step that has made its first update is finished first
            self.stop_signal.check()

    def _make_checkpointer(self, folder: RunFolder) -> Checkpointer:
        plan = self.plan
        engine = self.models.engine
        task = task_record(plan.record.recipe, plan.data.example(0), plan.prompts.date)
        writer = ModelWriter(
            engine.model, engine.optimizer_state, plan.files, plan.prompts.stop_ids, task, self.config, self.world
        )
        on_save = partial(self.callbacks.call, "on_save")
        return Checkpointer(folder, writer, plan.record, on_save, self.models.reference_sync.weights)

    def _make_collector(self, start: Start) -> Collector:
        plan = self.plan
        models = self.models
        episodes = EpisodeRunner(
            models.sampler,
            plan.prompts,
            models.guard,
            self.world,
            plan.multi_turn,
            interruptible=self.stop_signal.interruptible,
            fallback=models.fall_back,
        )
        return Collector(plan.data, episodes, plan.rewards, self.config, self.console, plan.total_steps, start.batch)

    def _make_demonstrations(self) -> Demonstrations:
        plan = self.plan
        environments = plan.multi_turn.environments if plan.multi_turn else None
        return Demonstrations(plan.data, plan.prompts, self.config, self.console, environments, self.world)

    def _make_learner(self) -> Learner:
        plan = self.plan
        models = self.models
        numerics = self.state.numerics
        filler = Sample(plan.first_prompt_ids[:1], plan.first_prompt_ids[-1:], (True,))  # the shortest real input
        passes = ForwardPasses(models.engine, self.world, self.config.micro_batch_tokens, filler, self._check_stop)
        rule = ScaleRule(**plan.settings.ds.loss_scale)
        scaler = LossScaler(rule, numerics.loss_scale, self.console, is_fp16=self.config.precision == "fp16")
        return Learner(
            passes,
            scaler,
            models.guard,
            plan.prompts.decode,
            failed_steps=numerics.failed_steps,
            deterministic=models.is_deterministic,
        )
