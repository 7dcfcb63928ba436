"""Record which steps a run's logs and stored rollouts hold, so that a resume notices those that have gone."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from grpo.checkpoint.rollout_files import HELD_OUT, TRAINING, RolloutFiles
from grpo.files import is_log_line, read_log

STEP_LOGS = ("metrics.jsonl", "eval.jsonl", "warm_start.jsonl")


def logged_steps(run: Path) -> dict[str, str]:
    """Return the steps that each log and each folder of rollouts holds, as ranges."""
    return {name: as_ranges(_steps_in(run / name)) for name in (*STEP_LOGS, TRAINING, HELD_OUT)}


def missing_steps(run: Path, logged: dict[str, str]) -> dict[str, set[int]]:
    """Return the steps of `logged` that the run folder no longer holds, for each log that lacks any."""
    missing = {name: _parse_ranges(ranges) - _steps_in(run / name) for name, ranges in logged.items()}
    return {name: steps for name, steps in missing.items() if steps}


def as_ranges(steps: Iterable[int]) -> str:
    """Write steps in the form "1-3, 7"."""
    ranges = []
    for _, pairs in groupby(enumerate(sorted(steps)), key=lambda pair: pair[1] - pair[0]):
        consecutive = [step for _, step in pairs]
        ranges.append(f"{consecutive[0]}-{consecutive[-1]}" if len(consecutive) > 1 else str(consecutive[0]))
    return ", ".join(ranges)


def _parse_ranges(text: str) -> set[int]:
    bounds = [part.split("-") for part in text.split(", ") if part]
    return {step for ends in bounds for step in range(int(ends[0]), int(ends[-1]) + 1)}


def _steps_in(path: Path) -> set[int]:
    if path.name in STEP_LOGS:
        return {line["step"] for line in read_log(path) if is_log_line(line)}
    return RolloutFiles(path).steps()
