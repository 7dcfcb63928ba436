"""Read a run folder's logs and settings, of any release, while the run may still be writing them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from grpo.checkpoint.best_step import asked_ranking
from grpo.config.checked import typed
from grpo.config.files import read_settings
from grpo.config.public import public_settings
from grpo.config.recipe import Config
from grpo.errors import InputError
from grpo.files import read_log
from grpo.types import Ranking

Log = list[dict[str, Any]]


@dataclass
class RunLogs:
    name: str
    folder: Path

    def __post_init__(self) -> None:
        if not (self.folder / "recipe.yaml").is_file():
            raise InputError(f"{self.folder} is not a run folder: it has no recipe.yaml. Give a run's output_dir.")
        self.steps, self.evaluations = self.read("metrics"), self.read("eval")
        stored: dict[str, Any] = {}
        with suppress(InputError, OSError):  # a user may have edited the file, and only its owner can read it
            stored = {key: _typed(value) for key, value in read_settings(self.folder / "recipe.yaml").items()}
        self.settings = public_settings(stored)
        self.model = self.settings.get("model", "a model")
        self.diagnosis = _shareable_diagnosis(self.folder / "diagnosis.json")

    def read(self, log: str) -> Log:
        return list(read_log(self.folder / f"{log}.jsonl"))

    @property
    def changed_settings(self) -> str:
        defaults = public_settings({key: field.default for key, field in Config.model_fields.items()})
        changed = [key for key, value in self.settings.items() if str(value).lower() != str(defaults[key]).lower()]
        return ", ".join(f"{key} {self.settings[key]!s:.120}" for key in changed if key != "model")

    @property
    def recipe(self) -> str:
        return yaml.safe_dump(self.settings, allow_unicode=True, sort_keys=False)

    @property
    def weights(self) -> dict[str, Any]:
        """Each reward function's weight in the total, as the run has it now."""
        latest = (self.steps or self.evaluations or [{}])[-1]
        names = [key.removeprefix("rewards/") for key in latest if key.startswith("rewards/")]
        weights = self.settings.get("reward_weights")
        return dict.fromkeys(names, 1.0) | dict(zip(names, weights if isinstance(weights, list) else [], strict=False))

    @property
    def best(self) -> tuple[int, str, float | None] | None:
        """The best step, the held-out metric that decided it, and its value. Earlier releases did not log the step."""
        lines = {line["step"]: line for line in self.evaluations}
        last, asked = (self.evaluations or [{}])[-1], self.settings.get("metric_for_best_model")
        ranking = asked_ranking(asked and str(asked), self.settings.get("greater_is_better"), last) or Ranking()
        step: Any = last.get("best_step", ranking.best({step: lines[step].get(ranking.metric) for step in lines}))
        return (step, ranking.metric, lines[step].get(ranking.metric)) if step in lines else None

    def first_and_last_step(self, log: str) -> tuple[Log, Log]:
        """Return the log's lines of its first and last steps. It is streamed, since it may be too large for memory."""
        first: Log = []
        last = first
        for _, lines in groupby(read_log(self.folder / f"{log}.jsonl"), key=lambda line: line["step"]):
            last = list(lines)
            first = first or last
        return first, last

    def before_and_after(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Pair each held-out row's sample from the first evaluation with that from the last."""
        first, last = self.first_and_last_step("eval_samples")
        before = {line["row"]: line for line in first}
        return [(before[line["row"]], line) for line in last if line["row"] in before]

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
    weights = [own for run in runs if (own := run.weights)]
    return any(own != weights[0] for own in weights)


def _shareable_diagnosis(path: Path) -> str | None:
    if not path.exists():
        return None
    return re.sub(r'(?<="row": ")[^"]*', lambda row: without_folder(row[0]), path.read_text(encoding="utf-8"))


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_typed, value))
    return typed(value) if isinstance(value, str) else value
