"""Line charts, and the charts of one or more runs, for the report and for `grpo view`."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple

from grpo.reporting.logs import Log, RunLogs, weigh_differently

# The plot lies in a view of 400 by 195. Its left and right edges leave room for the labels.
WIDTH = 400
DIGIT_WIDTH = 8.5
TOP = 10
BOTTOM = 170
MAX_POINTS = 400
MAX_BANDS = 100

TRAINING_TITLES = {
    "reward_std": "Standard deviation of the reward",
    "kl": "KL from the reference",
    "entropy": "Entropy",
    "completion_length": "Completion length, in tokens",
    "truncated": "Share of truncated completions",
    "flat_groups": "Share of flat groups",
    "grad_norm": "Gradient norm",
    "learning_rate": "Learning rate",
    "teacher_kl": "KL from the teacher",
    "update_kl": "KL of one step's update",
    "turns": "Turns in an episode",
    "tool_calls": "Tool calls in an episode",
    "tool_failures": "Failed tool calls in an episode",
    "branches": "Branches in an agent's rollout",
    "lost": "Share of rollouts that the agent lost",
}
HELD_OUT_TOTALS = {"reward": "Held-out reward, sampled", "greedy_reward": "Held-out greedy_reward"}
SLICE_KEY = re.compile(
    r"(?!rewards/)(?P<slice>[^=]+=.*?)/"
    r"(?P<metric>rewards/.+|(?:greedy_)?reward|completion_length|truncated|flat_groups)",
    re.DOTALL,
)

Point = tuple[float, float]
Sections = dict[str, list["Chart"]]


@dataclass
class Line:
    label: str
    colour: int
    points: list[Point]
    marks: list[tuple[Point, str]] = field(default_factory=list)  # each marked point, with its CSS class


class Band(NamedTuple):
    left: float
    width: float
    step: int
    values: list[tuple[str, float]]  # each with its line's label


class Chart:
    """The layout of a line chart, which a template draws as an SVG."""

    def __init__(self, title: str, lines: list[Line], *, has_legend: bool = False) -> None:
        self.title = title
        self.lines = [line for line in lines if line.points]
        self.has_legend = has_legend
        xs = [x for line in self.lines for x, _ in line.points] or [0.0]
        ys = [y for line in self.lines for _, y in line.points] or [0.0]
        first = min(xs)
        last = max(max(xs), first + 1)
        self.x_range = first, last
        self.x_ticks = [x for x in _ticks(first, last) if first <= x <= last and x == int(x)]
        self.y_ticks = _ticks(min(ys), max(ys))
        self.y_labels = {tick: f"{tick:.12g}" for tick in self.y_ticks}
        self.left = 8 + DIGIT_WIDTH * max(4, *map(len, self.y_labels.values()))
        self.right = WIDTH - max(12, DIGIT_WIDTH * len(str(int(last))) / 2)

    def x(self, value: float) -> float:
        first, last = self.x_range
        return round(self.left + (self.right - self.left) * (value - first) / (last - first), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - self.y_ticks[0]) / (self.y_ticks[-1] - self.y_ticks[0]), 1)

    def path(self, line: Line) -> str:
        """Return the line's SVG coordinates, averaged down to at most MAX_POINTS points."""
        width = math.ceil(len(line.points) / MAX_POINTS)
        coordinates = []
        for start in range(0, len(line.points), width):
            xs, ys = zip(*line.points[start : start + width], strict=True)
            coordinates.append(f"{self.x(fmean(xs))},{self.y(fmean(ys))}")
        return " ".join(coordinates)

    def bands(self) -> list[Band]:
        """Divide the plot into upright bands, each of which shows one step's values under the pointer."""
        steps = sorted({x for line in self.lines for x, _ in line.points})
        stride = math.ceil(len(steps) / MAX_BANDS) or 1
        steps = sorted(steps[::-stride])  # counted from the end, so that the latest step has a band
        edges = [self.left - 6, *(self.x((step + later) / 2) for step, later in pairwise(steps)), self.right + 6]
        by_step = [(line.label, dict(line.points)) for line in self.lines]
        bands = []
        for (left, right), step in zip(pairwise(edges), steps, strict=False):
            values = [(label, points[step]) for label, points in by_step if step in points]
            bands.append(Band(left, round(right - left, 1), int(step), values))
        return bands


def _ticks(low: float, high: float) -> list[float]:
    """Return round tick values that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        if not high:
            return _ticks(0, 1)
        low -= abs(low) / 2
        high += abs(high) / 2
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    round_steps = [power * factor for factor in (1, 2, 5, 10, 20)]
    step = min(step for step in round_steps if (high - low) / step <= 5)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def overall_sections(runs: list[RunLogs]) -> Sections:
    """Chart the metrics that are not split by slice, with a line for each run."""
    steps = [run.steps for run in runs]
    evaluations = [run.evaluations for run in runs]
    hides_totals = weigh_differently(runs)

    def charts(logs: list[Log], titles: dict[str, str]) -> list[Chart]:
        made = []
        for key, title in titles.items():
            if hides_totals and _is_total(key):
                continue
            lines = [Line(runs[index].name, index, _points(log, key)) for index, log in enumerate(logs)]
            made.append(Chart(title, lines))
        return without_empty(made)

    step_keys = [key for key in _keys(steps) if not SLICE_KEY.fullmatch(key)]
    eval_keys = [key for key in _keys(evaluations) if not SLICE_KEY.fullmatch(key)]

    def starting_with(prefix: str) -> dict[str, str]:
        return {key: key for key in step_keys if key.startswith(prefix)}

    unscored = {key: key for key in starting_with("unscored/") if any(line.get(key) for line in chain(*steps))}
    rewards = {"reward": "reward"} | starting_with("rewards/") | unscored
    held_out_metrics = {key: key for key in eval_keys if key not in (*HELD_OUT_TOTALS, "best_step")}
    loss_scale = Chart("Loss scale, as a power of 2", [_loss_scale(run, index) for index, run in enumerate(runs)])
    return {
        "Reward": charts(steps, rewards) + charts(evaluations, HELD_OUT_TOTALS),
        "Training": charts(steps, TRAINING_TITLES) + without_empty([loss_scale]),
        "Time by phase": charts(steps, starting_with("seconds")),
        "Held-out metrics": charts(evaluations, held_out_metrics),
    }


def slice_sections(runs: list[RunLogs], steps: list[Log], evaluations: list[Log]) -> Sections:
    """Chart the keys `COLUMN=VALUE/METRIC` of each run's logs, with a line for each value."""
    colours: dict[str, int] = {}
    hides_totals = weigh_differently(runs)

    def charts(logs: list[Log]) -> list[Chart]:
        lines = defaultdict[str, list[Line]](list)
        for run, log in zip(runs, logs, strict=True):
            matches = [match for key in _keys([log]) if (match := SLICE_KEY.fullmatch(key))]
            for match in sorted(matches, key=lambda match: match["slice"]):
                if hides_totals and _is_total(match["metric"]):
                    continue
                label = f"{run.name}: {match['slice']}" if len(runs) > 1 else match["slice"]
                colour = colours.setdefault(label, len(colours))
                lines[match["metric"]].append(Line(label, colour, _points(log, match.string)))
        made = [Chart(TRAINING_TITLES.get(key, key), own, has_legend=True) for key, own in lines.items()]
        return without_empty(made)

    return {"Training, by slice": charts(steps), "Held-out rows, by slice": charts(evaluations)}


def without_empty(charts: list[Chart]) -> list[Chart]:
    return [chart for chart in charts if chart.lines]


def _is_total(key: str) -> bool:
    return "rewards/" not in key and "unscored/" not in key and (key == "reward" or key.endswith("_reward"))


def _keys(logs: list[Log]) -> list[str]:
    key_sets = dict.fromkeys(tuple(line) for line in chain(*logs))  # most lines have the same keys
    return [key for key in dict.fromkeys(chain(*key_sets)) if key != "step"]


def _points(log: Log, key: str) -> list[Point]:
    if key == "kl" and not any(line.get(key) for line in log):  # a run that does not measure it logs 0
        return []
    return [(line["step"], value) for line in log if isinstance(value := line.get(key), (int, float))]


def _loss_scale(run: RunLogs, colour: int) -> Line:
    line = Line(run.name, colour, [])
    upcast_blocks = 0
    for step in run.steps:
        point = step["step"], math.log2(step["loss_scale"])
        line.points.append(point)
        if step["replays"]:
            line.marks.append((point, "replayed"))
        if step["widened_blocks"] > upcast_blocks:
            line.marks.append((point, "upcast"))
        upcast_blocks = step["widened_blocks"]
    return line
