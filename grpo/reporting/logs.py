"""The JSON Lines logs in the run folder: `LogWriter` writes them, and `RunLogs` reads them for the HTML pages."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from grpo.checkpoint.best_step import asked_ranking
from grpo.checkpoint.run_folder import RunFolder
from grpo.config.checked import typed
from grpo.config.files import read_settings
from grpo.config.public import public_settings
from grpo.config.recipe import Config, RunConfig
from grpo.data.messages import last_text
from grpo.errors import InputError
from grpo.files import read_log
from grpo.reporting.callback import Callback
from grpo.reporting.rollouts import image_names
from grpo.rollout.metrics import finite_mean
from grpo.types import Group, Ranking, Rollout, StepResult

STORED_GROUPS = 2
STORED_EVAL_GROUPS = 8
REFERENCE_COLUMNS = ("answer", "solution", "ground_truth", "reference", "demonstration")  # in order of preference

Log = list[dict[str, Any]]


def is_logged_step(step: int, total_steps: int, config: RunConfig) -> bool:
    """Return whether a step is printed and its samples are stored. Its metrics are always stored."""
    return step % config.logging_steps == 0 or step in (1, total_steps)


class LogWriter(Callback):
    def __init__(self, folder: RunFolder, config: RunConfig, total_steps: int) -> None:
        self.folder = folder
        self.config = config
        self.total_steps = total_steps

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
        rewards = [finite_mean(group.rewards) for group in result.sampled]
        self.folder.append("eval_rewards.jsonl", [{"step": result.step, "rewards": rewards}])


def _describe(step: int, group: Group, rollout: Rollout) -> dict[str, Any]:
    row = group.example.row
    reference = next((row[key] for key in REFERENCE_COLUMNS if row.get(key)), None)
    line = {
        "step": step,
        "row": group.example.location,
        "prompt": last_text(rollout.prompt or row["prompt"]),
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
        **image_names(rollout, row),
    }
    return line | {key: value for key, value in optional.items() if value}


@dataclass
class RunLogs:
    """A run folder's logs and settings, of any release. The run may still be writing them."""

    name: str
    folder: Path

    def __post_init__(self) -> None:
        if not (self.folder / "recipe.yaml").is_file():
            raise InputError(f"{self.folder} is not a run folder: it has no recipe.yaml. Give a run's output_dir.")
        self.steps = list(read_log(self.folder / "metrics.jsonl"))
        self.evaluations = list(read_log(self.folder / "eval.jsonl"))
        stored: dict[str, Any] = {}
        with suppress(InputError, OSError):  # a user may have edited the file, and only its owner can read it
            stored = {key: _typed(value) for key, value in read_settings(self.folder / "recipe.yaml").items()}
        self.settings = public_settings(stored)
        self.model = self.settings.get("model", "a model")
        self.diagnosis = _shareable_diagnosis(self.folder / "diagnosis.json")

    @property
    def verdict(self) -> dict[str, Any] | None:
        """The verdict on the run's last step. A run that has gone on since its last verdict has none."""
        verdicts = {line["step"]: line for line in read_log(self.folder / "verdict.jsonl")}
        return verdicts.get(self.steps[-1]["step"]) if self.steps else None

    @property
    def changed_settings(self) -> str:
        defaults = public_settings({key: field.default for key, field in Config.model_fields.items()})
        changed = [key for key, value in self.settings.items() if str(value).lower() != str(defaults[key]).lower()]
        return ", ".join(f"{key} {self.settings[key]!s:.120}" for key in changed if key != "model")

    @property
    def recipe(self) -> str:
        return yaml.safe_dump(self.settings, allow_unicode=True, sort_keys=False)

    @property
    def weights(self) -> dict[str, float]:
        """Each reward function's weight in the total, as the run has it now."""
        latest = (self.steps or self.evaluations or [{}])[-1]
        names = [key.removeprefix("rewards/") for key in latest if key.startswith("rewards/")]
        weights = self.settings.get("reward_weights")
        pairs = zip(names, weights if isinstance(weights, list) else [], strict=False)
        given = {name: weight for name, weight in pairs if isinstance(weight, int | float)}
        return dict.fromkeys(names, 1.0) | given

    @property
    def best(self) -> tuple[int, str, float | None] | None:
        """The best step, the held-out metric that decides it, and its value. A log may lack `best_step`."""
        lines = {line["step"]: line for line in self.evaluations}
        last = self.evaluations[-1] if self.evaluations else {}
        metric = self.settings.get("metric_for_best_model")
        ranking = asked_ranking(metric and str(metric), self.settings.get("greater_is_better"), last) or Ranking()
        values = {step: line.get(ranking.metric) for step, line in lines.items()}
        step: Any = last.get("best_step", ranking.best(values))
        return (step, ranking.metric, values[step]) if step in values else None

    def first_and_last_step(self, log: str) -> tuple[Log, Log]:
        """Return the lines of a log's first and last steps. The log is streamed, as it may not fit in memory."""
        first: Log = []
        last = first
        for _, lines in groupby(read_log(self.folder / f"{log}.jsonl"), key=lambda line: line["step"]):
            last = list(lines)
            first = first or last
        return first, last

    def before_and_after(self) -> list[Log]:
        """Return each held-out row's sample from the first evaluation and from the last, if that is another one."""
        first, last = self.first_and_last_step("eval_samples")
        if first is last:
            return [[line] for line in last]
        before = {line["row"]: line for line in first}
        return [[before[line["row"]], line] for line in last if line["row"] in before]

    def groups(self) -> list[Log]:
        """Return the stored groups of the last and the first logged step, each with its best completion first."""
        first, last = self.first_and_last_step("samples")
        lines = last if last is first else first + last
        lines.sort(key=lambda line: (-line["step"], line["group"], -line["advantage"]))
        return [list(group) for _, group in groupby(lines, key=lambda line: (line["step"], line["group"]))]


def run_names(folders: list[Path]) -> list[str]:
    """Name each run by its folder. Two folders of one name get the part of their paths in which they differ."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    names = []
    for path in paths:
        namesakes = [other.parent for other in paths if other.name == path.name]
        names.append(str(path.relative_to(os.path.commonpath(namesakes))) if path.name else "run")
    return names


def without_folder(location: str) -> str:
    """Drop an absolute folder from a row's location, such as `test: /data/sums row 3`."""
    return re.sub(r"(^|: )/.*/", r"\1", location)


def weigh_differently(runs: list[RunLogs]) -> bool:
    """Return whether the runs' total rewards are different sums, which cannot be compared."""
    weights = [run.weights for run in runs if run.weights]
    return any(own != weights[0] for own in weights)


def _shareable_diagnosis(path: Path) -> str | None:
    if not path.exists():
        return None
    return re.sub(r'(?<="row": ")[^"]*', lambda row: without_folder(row[0]), path.read_text(encoding="utf-8"))


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return typed(value) if isinstance(value, str) else value
