"""The JSON Lines logs in the run folder."""

from typing import Any

from grpo.checkpoint.run_folder import RunFolder
from grpo.config.recipe import RunConfig
from grpo.data.messages import last_text
from grpo.reporting.callback import Callback
from grpo.types import Group, Rollout, StepResult

STORED_GROUPS, STORED_EVAL_GROUPS = 2, 8
REFERENCE_COLUMNS = ("answer", "solution", "ground_truth", "reference", "demonstration")  # the first that a row has


def is_logged_step(step: int, total_steps: int, config: RunConfig) -> bool:
    """Return whether a step is printed and its samples are stored. Its metrics are always stored."""
    return step % config.logging_steps == 0 or step in (1, total_steps)


class LogWriter(Callback):
    def __init__(self, folder: RunFolder, config: RunConfig, total_steps: int) -> None:
        self.folder, self.config, self.total_steps = folder, config, total_steps

    def on_warm_step_end(self, result: StepResult) -> None:
        self.folder.append("warm_start.jsonl", [{"step": result.step, **result.metrics}])
        set_aside = [{"step": 0, "warm_step": result.step, **group} for group in result.set_aside]
        self.folder.append("set_aside.jsonl", set_aside)

    def on_step_end(self, result: StepResult) -> None:
        self.folder.append("metrics.jsonl", [{"step": result.step, **result.metrics}])
        self.folder.append("set_aside.jsonl", [{"step": result.step, **group} for group in result.set_aside])
        if is_logged_step(result.step, self.total_steps, self.config):
            lines = [
                _describe(result.step, group, rollout) | {"group": index, "advantage": rollout.advantage}
                for index, group in enumerate(result.groups[:STORED_GROUPS])
                for rollout in group.rollouts
            ]
            self.folder.append("samples.jsonl", lines)

    def on_evaluate(self, result: StepResult) -> None:
        self.folder.append("eval.jsonl", [{"step": result.step, **result.metrics}])
        lines = [_describe(result.step, group, group.rollouts[0]) for group in result.groups[:STORED_EVAL_GROUPS]]
        self.folder.append("eval_samples.jsonl", lines)


def _describe(step: int, group: Group, rollout: Rollout) -> dict[str, Any]:
    reference = next((group.example.row[key] for key in REFERENCE_COLUMNS if group.example.row.get(key)), None)
    line = {
        "step": step,
        "row": group.example.location,
        "prompt": last_text(rollout.prompt or group.example.row["prompt"]),
        "completion": rollout.text,
        "finish_reason": rollout.finish_reason,
        "reward": rollout.reward,
        "rewards": rollout.rewards,
        "reference": reference if isinstance(reference, str | int | float) else None,
    }
    optional = {
        "reasoning_content": None if rollout.counts else rollout.reasoning,
        "extras": rollout.extras,
        "failures": rollout.failures,
        "messages": rollout.messages if rollout.counts else None,
    }
    return line | {key: value for key, value in optional.items() if value}
