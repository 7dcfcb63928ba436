"""The runs that are served, and one request for a page of them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from duckdb import DuckDBPyConnection
from tokenizers import Tokenizer

from grpo.checkpoint.rollout_files import HELD_OUT, TOKENIZER, TRAINING
from grpo.checkpoint.thumbnails import Thumbnails
from grpo.config.checked import Checked
from grpo.data.slices import MAX_SLICES
from grpo.errors import InputError
from grpo.reporting.charts import SLICE_KEY
from grpo.reporting.logs import RunLogs, weigh_differently
from grpo.reporting.rollouts import data_column
from grpo.reporting.shown import Presenter
from grpo.view import queries
from grpo.view.store import Store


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
    def data_columns(self) -> list[str]:
        return list(dict.fromkeys(self.store(held_out=False).data_columns + self.store(held_out=True).data_columns))

    @property
    def damaged_files(self) -> list[str]:
        return [str(path.relative_to(self.folder)) for store in self._stores.values() for path in store.damaged]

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
    # For a comparison:
    against: int | None = None
    score: str | None = None
    completions: Literal["sampled", "greedy"] = "sampled"
    rank: Literal["difference", "first", "second"] = "difference"


@dataclass(frozen=True)
class Visit:
    """One request for a page."""

    runs: list[Run]
    address: Address
    form: queries.Filter

    def __post_init__(self) -> None:
        for number in (self.address.run, self.against):
            if number not in range(len(self.runs)):
                raise InputError(f"There is no run {number}. They are numbered from 0 to {len(self.runs) - 1}.")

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

    @property
    def slice_values(self) -> list[str]:
        values = queries.slice_values(self.store, self.slice_column) if self.slice_column else []
        return values if len(values) <= MAX_SLICES else []

    @property
    def curve_columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.run.slice_column, *self.store.data_columns])))

    @property
    def comparable_scores(self) -> list[str]:
        """The held-out scores that mean the same in the two runs that are compared."""
        other = self.runs[self.against]
        shared = other.store(held_out=True).functions
        functions = [name for name in self.run.store(held_out=True).functions if name in shared]
        return functions if weigh_differently([self.run.logs, other.logs]) else ["reward", *functions]

    @property
    def against(self) -> int:
        """The run that this one is compared with. By default it is the one that was named before it."""
        asked = self.address.against
        return (self.address.run - 1) % len(self.runs) if asked is None else asked

    def presenter(self, run: Run) -> Presenter:
        return Presenter(run.thumbnails, run.logs.weights, None if self.address.plain else run.tokenizer)
