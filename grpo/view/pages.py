"""What each page shows. A function returns the values for the template of its name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from duckdb import DuckDBPyConnection
from tokenizers import Tokenizer

from grpo.checkpoint.rollout_files import HELD_OUT, TOKENIZER, TRAINING
from grpo.checkpoint.thumbnails import Thumbnails
from grpo.config.checked import Checked
from grpo.data.slices import MAX_SLICES
from grpo.errors import InputError
from grpo.reporting.chart import Chart, Line
from grpo.reporting.curves import SLICE_KEY, overall_sections, slice_sections
from grpo.reporting.rollout_table import data_column
from grpo.reporting.run_logs import RunLogs, weigh_differently
from grpo.rollout.metrics import finite_mean
from grpo.view import groups, search
from grpo.view import suspects as rules
from grpo.view.store import Store
from grpo.view.tokens import turns_of

Values = dict[str, Any]
MAX_LISTED_IMAGES = 256  # on a step's page, which holds them all


class Run:
    def __init__(self, name: str, folder: Path, database: DuckDBPyConnection, scratch: Path) -> None:
        self.name, self.folder, self.thumbnails = name, folder, Thumbnails(folder)
        self._stores = {kind: Store(folder, kind, database, scratch) for kind in (TRAINING, HELD_OUT)}
        self._logs, self._logs_version = RunLogs(name, folder), self._version()

    def store(self, *, held_out: bool) -> Store:
        (store := self._stores[HELD_OUT if held_out else TRAINING]).refresh()
        return store

    @property
    def logs(self) -> RunLogs:
        if (version := self._version()) != self._logs_version:
            self._logs, self._logs_version = RunLogs(self.name, self.folder), version
        return self._logs

    @property
    def slice_column(self) -> str | None:
        """The column that the run's logs are split by."""
        matches = filter(None, map(SLICE_KEY.fullmatch, (self.logs.steps or [{}])[-1]))
        return next((match[1].partition("=")[0] for match in matches), None)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer if (self.folder / TOKENIZER).exists() else None

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.folder / TOKENIZER))

    def _version(self) -> list[tuple[int, int]]:
        paths = [self.folder / name for name in ("metrics.jsonl", "eval.jsonl", "recipe.yaml", "diagnosis.json")]
        return [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, filter(Path.exists, paths))]


class Address(Checked):
    """The part of a page's address that is not the search form's."""

    run: int = 0
    rows: Literal["training", "held-out"] = "training"
    by: str | None = None
    step: search.Count = 2**62  # the latest
    group: search.Count = 0
    plain: bool = False


@dataclass(frozen=True)
class Visit:
    runs: list[Run]
    address: Address
    form: search.Filter

    @property
    def run(self) -> Run:
        return self.runs[self.address.run]

    @cached_property
    def store(self) -> Store:
        return self.run.store(held_out=self.address.rows == "held-out")

    @property
    def slice_column(self) -> str | None:
        column = self.form.column or data_column(self.run.slice_column or "")
        return column if column in self.store.data_columns else None


def curves(visit: Visit) -> Values:
    logs, by = [run.logs for run in visit.runs], visit.address.by
    columns = list(dict.fromkeys(filter(None, [visit.run.slice_column, *visit.store.data_columns])))
    if not by:
        return {"logs": logs, "columns": columns, "sections": overall_sections(logs)}
    steps = [
        run.logs.steps if by == run.slice_column else groups.slice_log(run.store(held_out=False), by)
        for run in visit.runs
    ]
    evaluations = [
        run.logs.evaluations if by == run.slice_column else groups.slice_log(run.store(held_out=True), by)
        for run in visit.runs
    ]
    return {"logs": logs, "columns": columns, "sections": slice_sections(logs, steps, evaluations)}


def step(visit: Visit) -> Values:
    before, nearest, after = groups.nearby_steps(visit.store, visit.address.step)
    found = [] if nearest is None else groups.groups_of_step(visit.store, nearest, visit.slice_column)
    for own in found[:MAX_LISTED_IMAGES]:
        own["images"] = visit.run.thumbnails.as_urls((own["prompt_images"] or [])[:1])
    return {"before": before, "step": nearest, "after": after, "groups": found}


def group(visit: Visit) -> Values:
    return {"rollouts": [_shown(rollout, visit.run, visit) for rollout in _group_rollouts(visit)]}


def rollouts(visit: Visit) -> Values:
    store, found = visit.store, search.search(visit.store, visit.form)
    chart = Chart("Share of each step's rollouts that match", [Line(visit.run.name, 0, found.shares)])
    return _slice_choices(visit) | {
        "found": found,
        "excerpts": [search.excerpt(rollout, visit.form.text) for rollout in found.rollouts],
        "chart": chart if 0 < found.count < found.total or (visit.form.text and found.total) else None,
        "has_more": visit.form.page * search.PAGE_SIZE < min(found.count, search.MAX_PAGE * search.PAGE_SIZE),
        "figures": search.figures(store),
        "problems": search.problems(store),
    }


def prompt(visit: Visit) -> Values:
    if not visit.store.is_held_out:
        raise InputError("Only a held-out prompt can be followed through the evaluations.")
    rollout = _shown(_group_rollouts(visit)[0], visit.run, visit)
    histories = [groups.follow(run.store(held_out=True), rollout) for run in visit.runs]
    scores = visit.store.functions if weigh_differently([run.logs for run in visit.runs]) else ["reward"]

    def line(index: int, score: str) -> Line:
        means = {step: finite_mean(own.get(score) for own in found) for step, found in histories[index].items()}
        return Line(visit.runs[index].name, index, [(step, mean) for step, mean in means.items() if mean is not None])

    charts = [
        Chart(score, [line(index, score) for index in range(len(histories))], has_legend=True) for score in scores
    ]
    table = {
        step: [
            _shown(own[step][0], run, visit) if step in own else None
            for run, own in zip(visit.runs, histories, strict=True)
        ]
        for step in sorted(set().union(*histories))
    }
    return {"rollout": rollout, "charts": [chart for chart in charts if chart.lines], "table": table}


def suspects(visit: Visit) -> Values:
    store = visit.run.store(held_out=False)
    scope = search.slice_condition(store, visit.form.column, visit.form.value)
    sample = rules.take_sample(store, visit.run.logs.weights, visit.slice_column, scope)
    values = _slice_choices(visit) | {"size": len(sample.rollouts), "rules": rules}
    if not sample.rollouts:
        return values
    phrases = rules.rising_phrases(sample, store.functions)
    return values | {
        "phrases": [
            (own, Chart("Share of the rollouts that hold it", [Line(own.text, 1, own.shares)])) for own in phrases
        ],
        "lengths": rules.length_effects(sample, store.functions),
        "disagreements": rules.disagreements(sample, store.functions),
    }


def _shown(rollout: Values, run: Run, visit: Visit) -> Values:
    """Add a rollout's turns, and the images of its prompt and of each turn."""
    turns = turns_of(rollout, None if visit.address.plain else run.tokenizer)
    for turn, names in zip(turns, rollout.get("message_images") or (), strict=False):
        turn["images"] = run.thumbnails.as_urls(names)
    return rollout | {"turns": turns, "images": run.thumbnails.as_urls(rollout.get("prompt_images"))}


def _group_rollouts(visit: Visit) -> list[Values]:
    if not (found := groups.group_rollouts(visit.store, visit.address.step, visit.address.group)):
        raise InputError("The run has no such group. If it was resumed from an earlier step, the group is gone.")
    return found


def _slice_choices(visit: Visit) -> Values:
    values = groups.slice_values(visit.store, visit.slice_column) if visit.slice_column else []
    return {"values": values if len(values) <= MAX_SLICES else []}


PAGES: dict[str, Callable[[Visit], Values]] = {
    page.__name__: page for page in (curves, step, group, rollouts, prompt, suspects)
}
