"""What each page shows. Each function in `PAGES` returns the values for the template of the same name."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

from duckdb import DuckDBPyConnection
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from grpo.checkpoint.rollout_files import HELD_OUT, TOKENIZER, TRAINING
from grpo.checkpoint.thumbnails import Thumbnails
from grpo.config.checked import Checked
from grpo.data.slices import MAX_SLICES
from grpo.errors import InputError
from grpo.reporting.charts import SLICE_KEY, Chart, Line, overall_sections, slice_sections, without_empty
from grpo.reporting.logs import RunLogs, weigh_differently
from grpo.reporting.rollouts import Record, data_column
from grpo.rollout.metrics import finite_mean
from grpo.view import queries
from grpo.view import suspects as rules
from grpo.view.store import Store

Values = dict[str, Any]
MAX_LISTED_IMAGES = 256  # a step's page embeds every image that it lists
SHADE_BOUNDS = (-0.1, -0.7, -2.3, -4.6)  # the log-probs of about 90%, 50%, 10% and 1%


class Run:
    """A run folder, whose logs and rollouts are read again when the run has written more."""

    def __init__(self, name: str, folder: Path, database: DuckDBPyConnection, scratch: Path) -> None:
        self.name = name
        self.folder = folder
        self.thumbnails = Thumbnails(folder)
        self._stores = {kind: Store(folder, kind, database, scratch) for kind in (TRAINING, HELD_OUT)}
        self._logs = RunLogs(name, folder)
        self._logs_version = self._version()

    def store(self, *, held_out: bool) -> Store:
        store = self._stores[HELD_OUT if held_out else TRAINING]
        store.refresh()
        return store

    @property
    def logs(self) -> RunLogs:
        version = self._version()
        if version != self._logs_version:
            self._logs = RunLogs(self.name, self.folder)
            self._logs_version = version
        return self._logs

    @property
    def slice_column(self) -> str | None:
        """The column that the run's logs are split by."""
        steps = self.logs.steps
        latest = steps[-1] if steps else {}
        for key in latest:
            match = SLICE_KEY.fullmatch(key)
            if match:
                return match["slice"].partition("=")[0]
        return None

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer if (self.folder / TOKENIZER).exists() else None

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.folder / TOKENIZER))

    def _version(self) -> list[tuple[int, int]]:
        paths = [self.folder / name for name in ("metrics.jsonl", "eval.jsonl", "recipe.yaml", "diagnosis.json")]
        statuses = [path.stat() for path in paths if path.exists()]
        return [(status.st_mtime_ns, status.st_size) for status in statuses]


class Address(Checked):
    """The part of a page's address that is not the search form's."""

    run: int = 0
    rows: Literal["training", "held-out"] = "training"
    by: str | None = None
    step: queries.Count = 2**62  # the latest
    group: queries.Count = 0
    plain: bool = False


@dataclass(frozen=True)
class Visit:
    """One request for a page."""

    runs: list[Run]
    address: Address
    form: queries.Filter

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
    logs = [run.logs for run in visit.runs]
    by = visit.address.by
    names = [visit.run.slice_column, *visit.store.data_columns]
    columns = list(dict.fromkeys(name for name in names if name))
    if not by:
        return {"logs": logs, "columns": columns, "sections": overall_sections(logs)}
    steps = [
        run.logs.steps if by == run.slice_column else queries.slice_log(run.store(held_out=False), by)
        for run in visit.runs
    ]
    evaluations = [
        run.logs.evaluations if by == run.slice_column else queries.slice_log(run.store(held_out=True), by)
        for run in visit.runs
    ]
    return {"logs": logs, "columns": columns, "sections": slice_sections(logs, steps, evaluations)}


def step(visit: Visit) -> Values:
    before, nearest, after = queries.nearby_steps(visit.store, visit.address.step)
    found = [] if nearest is None else queries.groups_of_step(visit.store, nearest, visit.slice_column)
    for own in found[:MAX_LISTED_IMAGES]:
        own["images"] = visit.run.thumbnails.as_urls((own["prompt_images"] or [])[:1])
    return {"before": before, "step": nearest, "after": after, "groups": found}


def group(visit: Visit) -> Values:
    return {"rollouts": [_shown(rollout, visit.run, visit) for rollout in _group_rollouts(visit)]}


def rollouts(visit: Visit) -> Values:
    store = visit.store
    found = queries.search(store, visit.form)
    chart = Chart("Share of each step's rollouts that match", [Line(visit.run.name, 0, found.shares)])
    is_filtered = 0 < found.count < found.total or (visit.form.text and found.total)
    return _slice_choices(visit) | {
        "found": found,
        "excerpts": [queries.excerpt(rollout, visit.form.text) for rollout in found.rollouts],
        "chart": chart if is_filtered else None,
        "has_more": visit.form.page * queries.PAGE_SIZE < min(found.count, queries.MAX_PAGE * queries.PAGE_SIZE),
        "figures": queries.figures(store),
        "problems": queries.problems(store),
    }


def prompt(visit: Visit) -> Values:
    if not visit.store.is_held_out:
        raise InputError("Only a held-out prompt can be followed through the evaluations.")
    rollout = _shown(_group_rollouts(visit)[0], visit.run, visit)
    histories = [queries.follow(run.store(held_out=True), rollout) for run in visit.runs]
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
    return {"rollout": rollout, "charts": without_empty(charts), "table": table}


def suspects(visit: Visit) -> Values:
    store = visit.run.store(held_out=False)
    scope = queries.slice_condition(store, visit.form.column, visit.form.value)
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


PAGES: dict[str, Callable[[Visit], Values]] = {
    page.__name__: page for page in (curves, step, group, rollouts, prompt, suspects)
}


def _shown(rollout: Values, run: Run, visit: Visit) -> Values:
    """Add a rollout's turns, and the images of its prompt and of each turn."""
    turns = _turns_of(rollout, None if visit.address.plain else run.tokenizer)
    for turn, names in zip(turns, rollout.get("message_images") or (), strict=False):
        turn["images"] = run.thumbnails.as_urls(names)
    return rollout | {"turns": turns, "images": run.thumbnails.as_urls(rollout.get("prompt_images"))}


def _group_rollouts(visit: Visit) -> list[Values]:
    found = queries.group_rollouts(visit.store, visit.address.step, visit.address.group)
    if not found:
        raise InputError("The run has no such group. If it was resumed from an earlier step, the group is gone.")
    return found


def _slice_choices(visit: Visit) -> Values:
    values = queries.slice_values(visit.store, visit.slice_column) if visit.slice_column else []
    return {"values": values if len(values) <= MAX_SLICES else []}


class Piece(NamedTuple):
    """One token, or the several that together spell one character, with the sum of their log-probs."""

    text: str
    logprob: float

    @property
    def shade(self) -> int:
        return sum(self.logprob < bound for bound in SHADE_BOUNDS)


def _turns_of(rollout: Record, tokenizer: Tokenizer | None) -> list[Record]:
    """Return the rollout's messages with their `calls`. If tokens are stored, assistant turns get `pieces`."""
    turns = [message | {"calls": json.loads(message["tool_calls"] or "[]")} for message in rollout["messages"]]
    for number, start in enumerate(rollout.get("branch_starts") or (), 2):
        turns[start]["branch"] = number
    if not tokenizer or not rollout.get("logprobs"):
        return turns
    tokens = zip(rollout["completion_ids"], rollout["logprobs"], rollout["completion_mask"], strict=True)
    sampled_spans = []
    for is_sampled, span in groupby(tokens, key=lambda token: token[2]):
        if is_sampled:
            sampled_spans.append([(token_id, logprob) for token_id, logprob, _ in span])
    assistant_turns = [turn for turn in turns if turn["role"] == "assistant"]
    if len(assistant_turns) == len(sampled_spans):
        for turn, sampled in zip(assistant_turns, sampled_spans, strict=True):
            turn["pieces"] = _pieces(sampled, tokenizer)
    return turns


def _pieces(tokens: list[tuple[int, float]], tokenizer: Tokenizer) -> list[Piece]:
    stream = DecodeStream(skip_special_tokens=False)
    pieces = []
    pending: list[float] = []  # the log-probs of the tokens that spell no whole character yet
    for token_id, logprob in tokens:
        pending.append(logprob)
        text = stream.step(tokenizer, token_id)
        if text:
            pieces.append(Piece(text, sum(pending)))
            pending = []
    if pending:
        pieces.append(Piece("\N{REPLACEMENT CHARACTER}", sum(pending)))
    return pieces
