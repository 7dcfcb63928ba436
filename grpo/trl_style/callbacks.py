"""The one adapter that calls transformers' `TrainerCallback`s from this trainer's hooks."""

import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState

from grpo.checkpoint.best_step import asked_ranking, best_checkpoint
from grpo.console import Console
from grpo.errors import InputError
from grpo.reporting.callback import Callback, RunInfo
from grpo.trl_style.history import START, Line, mean_line, read_history, with_trl_names
from grpo.trl_style.ranks import Ranks
from grpo.types import StepResult, TrainState

INSIDE_AN_UPDATE = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
OF_PREDICTION = ("on_prediction_step", "on_predict")


def refuse_events_inside_updates(callback: Any) -> None:
    """Raise if a callback of transformers waits for an event in which it could change an update."""
    events = _overridden(callback, INSIDE_AN_UPDATE)
    if events:
        raise InputError(
            f"{type(callback).__name__}.{events[0]} would never be called, since no callback runs inside an update. "
            "Use on_step_end, where `state.log_history` has the step's figures, or remove the method."
        )


def _overridden(callback: Any, events: Iterable[str]) -> list[str]:
    if not isinstance(callback, TrainerCallback):
        return []
    return [event for event in events if getattr(type(callback), event) is not getattr(TrainerCallback, event)]


class TrainerCallbacks(Callback):
    """Keeps a `GRPOTrainer`'s state up to date while it trains, and acts on what its callbacks ask for."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.control = TrainerControl()
        self.console = Console(sys.stdout, silent=not Ranks().is_main_process)
        self.updates_per_step = 1
        self._run = Path()
        self._logging_steps = 1
        self._unlogged: list[Line] = []  # the steps since the last `on_log`
        self._logs_start = False
        self._is_in_epoch = False
        self._has_asked_to_stop = False
        self._lacks_adapter = False

    def follow(self, run_state: TrainState, *, lacks_adapter: bool) -> None:
        """Take the state of the run that is about to train, and whether it has an adapter that the object lacks."""
        self.run_state = run_state
        self._lacks_adapter = lacks_adapter

    @property
    def callbacks(self) -> list[Any]:
        return [callback for callback in self.trainer.callbacks if isinstance(callback, TrainerCallback)]

    @property
    def has_untrained_model(self) -> bool:
        """Whether the run has trained an adapter that the model object lacks, as it does with `lora_rank`."""
        return self._lacks_adapter and self.run_state.step + self.run_state.warm_step > 0

    def emit(self, event: str, **arguments: Any) -> None:
        """Call this event of every callback, on rank 0."""
        trainer = self.trainer
        if not trainer.is_world_process_zero() or not self.callbacks:
            return
        absent = dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"))
        arguments |= absent | {"model": trainer.model, "processing_class": trainer.processing_class}
        with trainer.accelerator.in_callback():
            for callback in self.callbacks:
                result = getattr(callback, event)(trainer.args, trainer.state, self.control, **arguments)
                self.control = result or self.control

    def on_start(self, info: RunInfo) -> None:
        config = info.config
        state = self.trainer.state
        updates = self.updates_per_step
        for callback in self.callbacks:
            refuse_events_inside_updates(callback)
            for event in _overridden(callback, OF_PREDICTION):
                self.console.warn(f"{type(callback).__name__}.{event} is never called. See docs/trl.md.")
        self._run = Path(config.output_dir)
        state.log_history = read_history(self._run, updates, with_start=config.eval_on_start)
        state.global_step = info.step * updates
        state.max_steps = info.total_steps * updates
        state.epoch = state.log_history[-1]["epoch"] if state.log_history else 0.0
        state.num_train_epochs = math.ceil(config.num_train_epochs)
        for key in ("logging_steps", "eval_steps", "save_steps"):
            interval = getattr(config, key) * updates
            setattr(state, key, interval or getattr(TrainerState, key))  # callbacks divide by these
        self._logging_steps = config.logging_steps
        self._logs_start = config.eval_on_start
        self._unlogged = []
        self._is_in_epoch = False
        self.control = TrainerControl()
        self._has_asked_to_stop = False
        self.take_best(self.run_state, self._run)
        for callback in self.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                self._restore_patience(callback, is_new_call=info.step == config.start_step)
        self._emit_and_obey("on_train_begin")

    def on_step_begin(self, step: int) -> None:
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._emit_and_obey("on_epoch_begin")
        self._emit_and_obey("on_step_begin")

    def on_step_end(self, result: StepResult) -> None:
        state = self.trainer.state
        epoch = result.metrics["epoch"]
        has_ended_epoch = int(epoch) > int(state.epoch)
        state.global_step = result.step * self.updates_per_step
        state.epoch = epoch
        line = with_trl_names(result.metrics) | {"step": state.global_step}
        state.log_history.append(line)
        self._unlogged.append(line)
        self.control.should_log |= result.step % self._logging_steps == 0
        self._is_in_epoch = not has_ended_epoch and state.global_step < state.max_steps
        self._emit_and_obey("on_step_end")
        self._log_if_asked()
        if not self._is_in_epoch or self.control.should_training_stop:
            self._is_in_epoch = False
            self._emit_and_obey("on_epoch_end")
            self._log_if_asked()

    def on_evaluate(self, result: StepResult) -> None:
        if self._logs_start and not self.trainer.state.log_history:
            self.trainer.state.log_history.append(dict(START))
        self.report_evaluation(with_trl_names(result.metrics, "eval_"))
        self.take_best(self.run_state, self._run)
        self._obey()

    def on_save(self, checkpoint: Path) -> None:
        self.take_best(self.run_state, self._run)
        self.emit("on_save")
        self.control.should_save = False
        self._obey()

    def report_evaluation(self, metrics: Line) -> None:
        """Log an evaluation, and then keep the best `metric_for_best_model`, which early stopping compares with."""
        args = self.trainer.args
        state = self.trainer.state
        self.trainer.log(dict(metrics))
        self.emit("on_evaluate", metrics=metrics)
        self.control.should_evaluate = False
        value = metrics.get(f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}")
        sign = -1 if args.greater_is_better is False else 1
        if value is not None and (state.best_metric is None or sign * value > sign * state.best_metric):
            state.best_metric = value
            state.best_global_step = state.global_step

    def take_best(self, run_state: TrainState, run: Path) -> None:
        """Name the run's best step in the trainer's state."""
        state = self.trainer.state
        step = run_state.best_step()
        checkpoint = best_checkpoint(run_state, run)
        state.best_metric = None if step is None else run_state.held_out_values[step]
        state.best_global_step = None if step is None else step * self.updates_per_step
        state.best_model_checkpoint = str(checkpoint) if checkpoint else None

    def _restore_patience(self, callback: EarlyStoppingCallback, *, is_new_call: bool) -> None:
        """Show the callback the earlier evaluations, so that it counts on from where an unbroken run would be."""
        args = self.trainer.args
        ranking = self.run_state.ranking
        if not asked_ranking(args.metric_for_best_model, None, [ranking.metric]):
            return
        callback.early_stopping_patience_counter = 0
        earlier = TrainerState()
        better = max if ranking.greater_is_better else min
        for value in self.run_state.held_out_values.values():
            if value is not None:
                callback.check_metric_value(args, earlier, self.control, value)
                earlier.best_metric = value if earlier.best_metric is None else better(earlier.best_metric, value)
        if not is_new_call and callback.early_stopping_patience_counter >= max(1, callback.early_stopping_patience):
            self.control.should_training_stop = True

    def _log_if_asked(self) -> None:
        if self.control.should_log and self._unlogged:
            means = mean_line(self._unlogged)
            self._unlogged = []
            self.trainer.log(means)
            self._obey()
        self.control.should_log = False

    def _emit_and_obey(self, event: str) -> None:
        self.emit(event)
        self._obey()

    def _obey(self) -> None:
        control = self.control
        if control.should_evaluate:
            self.request_evaluation()
        if control.should_save:
            self.request_save()
        if control.should_training_stop and not self._has_asked_to_stop:
            self.request_stop()
        if control.should_epoch_stop and self._is_in_epoch and not control.should_training_stop:
            raise InputError(
                "should_epoch_stop is not taken: no rows of an epoch are skipped. Set should_training_stop, and call "
                "train() again on the rows that you want next."
            )
        control.should_evaluate = control.should_save = control.should_epoch_stop = False
        self._has_asked_to_stop = control.should_training_stop
