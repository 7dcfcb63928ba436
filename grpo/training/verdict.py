"""The verdict with which a run ends: what it gained, or the likely cause why not, and what its reward pays for."""

from pathlib import Path

from grpo.checkpoint.run_folder import RunFolder
from grpo.console import Console, number
from grpo.errors import first_line
from grpo.files import read_log
from grpo.reporting.callback import Callback
from grpo.reporting.causes import find_causes
from grpo.reporting.change import Change, change_of_rows
from grpo.reporting.history import History
from grpo.training.plan import Plan
from grpo.types import TrainState

UNEXPLAINED = "No cause stands out. Raise max_steps, or measure more finely with more held-out rows."
NO_CLOSER = "If teacher_kl is near 0, the model already answers as its teacher does. Otherwise raise max_steps."


class VerdictWriter(Callback):
    """Prints the verdict, and logs it for the report. A failure only warns, since the model is already saved."""

    def __init__(self, plan: Plan, state: TrainState, folder: RunFolder, console: Console) -> None:
        self.plan = plan
        self.config = plan.config
        self.state = state
        self.folder = folder
        self.console = console

    def on_end(self, final: Path | None) -> None:
        if not final or self.state.step <= self.config.start_step:
            return
        try:
            self._give_verdict()
        except Exception as error:
            self.console.warn(f"The run has no verdict: {first_line(error)}")

    def _give_verdict(self) -> None:
        history = History.read(self.folder.path, self.config, self.state, len(self.plan.data.held_out))
        if self.plan.rewards.weights:
            outcome, causes, suspects = self._judge_rewards(history)
        else:
            outcome, causes = self._judge_distillation(history)
            suspects = []
        verdict = {"step": self.state.step, "outcome": outcome, "causes": causes, "suspects": suspects}
        self.folder.append("verdict.jsonl", [verdict])
        self.console.say("\n  ".join([f"Verdict: {outcome}", *causes]))
        if suspects:
            self.console.say(f"  Check that you meant these: {'; '.join(suspects)}. `grpo view` shows more.")

    def _judge_distillation(self, history: History) -> tuple[str, list[str]]:
        held_out = [number(value, ".3g") for value in history.values("teacher_kl", history.evaluations)]
        on_held_out = f" On held-out rows it went from {held_out[0]} to {held_out[-1]}." if len(held_out) > 1 else ""
        change = history.change("teacher_kl")
        if change is None:
            return f"The run is too short to tell whether the KL from the teacher has fallen.{on_held_out}", []
        judgement = "The model moved towards its teacher." if change.is_fall else "The run shows no clear gain."
        return f"{judgement} In training, teacher_kl went {change}.{on_held_out}", [] if change.is_fall else [NO_CLOSER]

    def _judge_rewards(self, history: History) -> tuple[str, list[str], list[str]]:
        """Return the outcome, the likely causes of a poor one, and the suspects."""
        change, outcome = self._held_out_outcome(history) or self._training_outcome(history)
        lacks_gain = not change.is_rise if change else _has_no_reward(history)
        causes = find_causes(history, self.plan.rates.controller, lacks_gain=lacks_gain)
        if lacks_gain and not causes:
            causes = [UNEXPLAINED]
        return outcome, causes, self._suspects() if change else []

    def _held_out_outcome(self, history: History) -> tuple[Change, str] | None:
        """Compare the first evaluation with the exported step's, or else the last. Both need their rows' rewards."""
        lines = {line["step"]: line for line in history.evaluations}
        first = min(lines, default=None)
        best = self.state.best_step()
        exports_best = self.config.load_best_model_at_end
        is_picked = exports_best and best != first
        last = best if is_picked else self.state.step
        logged = read_log(self.folder.path / "eval_rewards.jsonl")
        rewards = {line["step"]: line["rewards"] for line in logged if line["step"] in (first, last)}
        if first not in rewards or last not in rewards or last not in lines or first == last:
            return None
        change = change_of_rows(rewards[first], rewards[last], candidates=len(lines) - 1 if is_picked else 1)
        if change is None:
            return None
        greedy = f"{number(lines[first]['greedy_reward'], '.3g')} to {number(lines[last]['greedy_reward'], '.3g')}"
        exported = f" The best step is {first}, so final/ holds that one." if exports_best and not is_picked else ""
        return change, (
            f"{_judgement(change)} Between steps {first} and {last}, the held-out reward went {change}, and with "
            f"greedy decoding from {greedy}.{exported}"
        )

    def _training_outcome(self, history: History) -> tuple[Change | None, str]:
        change = history.change("reward")
        if _has_no_reward(history):
            return None, "No completion was scored."
        if change is None:
            return None, "The run is too short to tell whether the model has learned."
        advice = "" if history.evaluations else " Set eval_fraction to measure it on held-out rows."
        return change, f"{_judgement(change)} The training reward went {change}.{advice}"

    def _suspects(self) -> list[str]:
        from grpo.view.summary import suspects_of  # only rank 0 needs DuckDB, and only now

        return suspects_of(self.folder.path, self.plan.rewards.weights, self.config.slice_column)


def _has_no_reward(history: History) -> bool:
    return bool(history.steps) and not history.values("reward")


def _judgement(change: Change) -> str:
    if change.is_rise:
        return "The reward rose."
    return "The model got worse." if change.is_fall else "The run shows no clear gain."
