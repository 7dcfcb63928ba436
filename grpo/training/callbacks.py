"""The callbacks that every run has, before the user's own."""

from grpo.checkpoint.run_folder import RunFolder
from grpo.console import Console, number
from grpo.reporting.callback import Callback, RunInfo
from grpo.reporting.health import HealthWarnings
from grpo.reporting.logs import LogWriter
from grpo.reporting.progress import ProgressPrinter
from grpo.reporting.report import ReportWriter
from grpo.reporting.rollouts import RolloutWriter
from grpo.reporting.trackers import Trackers
from grpo.training.plan import Plan
from grpo.training.verdict import VerdictWriter
from grpo.types import StepResult, TrainState


def built_in_callbacks(plan: Plan, state: TrainState, folder: RunFolder, console: Console) -> list[Callback]:
    config = plan.config
    callbacks = [
        LogWriter(folder, config, plan.total_steps),
        VerdictWriter(plan, state, folder, console),  # before the report, which shows the verdict
        ProgressPrinter(console, state, config, plan.total_steps),
        Trackers(console, plan.record.recipe),
        ReportWriter(folder, console),
        HealthWarnings(console, state, config, folder.path),
    ]
    if config.save_rollouts != "none":
        callbacks.append(RolloutWriter(folder, config, plan.files.tokenizer, plan.data.sets))
    if config.early_stopping_patience:
        callbacks.append(EarlyStopping(config.early_stopping_patience, state, console))
    return callbacks


class EarlyStopping(Callback):
    """Stops after `patience` evaluations without a new best step. The count survives a resume."""

    def __init__(self, patience: int, state: TrainState, console: Console) -> None:
        self.patience = patience
        self.state = state
        self.console = console

    def on_start(self, info: RunInfo) -> None:
        self._stop_if_out_of_patience()

    def on_evaluate(self, result: StepResult) -> None:
        self._stop_if_out_of_patience()

    def _stop_if_out_of_patience(self) -> None:
        state = self.state
        best = state.best_step() or 0
        if state.evals_since_best >= self.patience:
            self.console.say(
                f"Stopping early: {state.evals_since_best} evaluation(s) have not beaten the held-out "
                f"{state.ranking.metric} of step {best} ({number(state.held_out_values.get(best))}). To go on, resume "
                "with a higher early_stopping_patience."
            )
            self.request_stop()
