"""The charts of one or more runs, for the report and for `grpo view`."""

import math
import re
from collections import defaultdict
from itertools import chain

from grpo.reporting.chart import Chart, Line, Point
from grpo.reporting.run_logs import Log, RunLogs, weigh_differently

HEALTH = {
    "reward_std": "Standard deviation of the reward",
    "kl": "KL from the reference", "entropy": "Entropy", "completion_length": "Completion length, in tokens",
    "truncated": "Share of truncated completions", "flat_groups": "Share of flat groups", "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate", "turns": "Turns in an episode", "tool_calls": "Tool calls in an episode",
    "tool_failures": "Failed tool calls in an episode",
}  # fmt: skip
HELD_OUT_TOTALS = {"reward": "Held-out reward, sampled", "greedy_reward": "Held-out greedy_reward"}
SLICE_KEY = re.compile(
    r"(?!rewards/)([^=]+=.*?)/(rewards/.+|(?:greedy_)?reward|completion_length|truncated|flat_groups)"
)
Sections = dict[str, list[Chart]]


def overall_sections(runs: list[RunLogs]) -> Sections:
    steps, evaluations = [run.steps for run in runs], [run.evaluations for run in runs]
    hides_totals = weigh_differently(runs)

    def charts(logs: list[Log], titles: dict[str, str]) -> list[Chart]:
        made = (
            Chart(title, [Line(runs[index].name, index, _points(log, key)) for index, log in enumerate(logs)])
            for key, title in titles.items()
            if not (hides_totals and _is_total(key))
        )
        return [chart for chart in made if chart.lines]

    def titled(keys: list[str], prefix: str) -> dict[str, str]:
        return {key: key for key in keys if key.startswith(prefix)}

    trained, held_out = ([key for key in _keys(logs) if not SLICE_KEY.fullmatch(key)] for logs in (steps, evaluations))
    scale = Chart("Loss scale, as a power of 2", [_loss_scale(run, index) for index, run in enumerate(runs)])
    unscored = {key: key for key in titled(trained, "unscored/") if any(line.get(key) for line in chain(*steps))}
    return {
        "Reward": charts(steps, {"reward": "reward"} | titled(trained, "rewards/") | unscored)
        + charts(evaluations, HELD_OUT_TOTALS),
        "Training": [*charts(steps, HEALTH), *([scale] if scale.lines else [])],
        "Time by phase": charts(steps, titled(trained, "seconds")),
        "Held-out metrics": charts(
            evaluations, {key: key for key in held_out if key not in (*HELD_OUT_TOTALS, "best_step")}
        ),
    }


def slice_sections(runs: list[RunLogs], steps: list[Log], evaluations: list[Log]) -> Sections:
    """Chart the keys `COLUMN=VALUE/METRIC` of each run's logs, with a line for each value."""
    colours: dict[str, int] = {}
    hides_totals = weigh_differently(runs)

    def charts(logs: list[Log]) -> list[Chart]:
        lines = defaultdict[str, list[Line]](list)
        for run, log in zip(runs, logs, strict=True):
            matches = list(filter(None, map(SLICE_KEY.fullmatch, _keys([log]))))
            for match in sorted(matches, key=lambda match: match[1]):
                label = f"{run.name}: {match[1]}" if runs[1:] else match[1]
                if not (hides_totals and _is_total(match[2])):
                    lines[match[2]].append(Line(label, colours.setdefault(label, len(colours)), _points(log, match[0])))
        made = (Chart(HEALTH.get(key, key), own, has_legend=True) for key, own in lines.items())
        return [chart for chart in made if chart.lines]

    return {"Training, by slice": charts(steps), "Held-out rows, by slice": charts(evaluations)}


def _is_total(key: str) -> bool:
    return "rewards/" not in key and "unscored/" not in key and (key == "reward" or key.endswith("_reward"))


def _keys(logs: list[Log]) -> list[str]:
    shapes = dict.fromkeys(map(tuple, chain(*logs)))  # most lines have the same keys
    return [key for key in dict.fromkeys(chain(*shapes)) if key != "step"]


def _points(log: Log, key: str) -> list[Point]:
    return [(line["step"], value) for line in log if isinstance(value := line.get(key), (int, float))]


def _loss_scale(run: RunLogs, colour: int) -> Line:
    line, upcast_blocks = Line(run.name, colour, []), 0
    for step in run.steps:
        line.points.append(point := (step["step"], math.log2(step["loss_scale"])))
        if step["replays"]:
            line.marks.append((point, "replayed"))
        if step["widened_blocks"] > upcast_blocks:
            line.marks.append((point, "upcast"))
        upcast_blocks = step["widened_blocks"]
    return line
