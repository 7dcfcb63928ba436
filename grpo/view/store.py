"""A run's training or held-out rollouts, as a table for SQL. Users' text reaches a query only as a parameter."""

import glob
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import filterfalse, groupby, islice, takewhile
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from grpo.checkpoint.rollout_files import HELD_OUT, READ_ERRORS, RolloutFiles, is_intact, is_rollout_file
from grpo.files import read_log
from grpo.reporting.rollouts import TYPES, Record, to_table
from grpo.reporting.shown import record_of_sample

MEMORY_LIMIT = "400MB"  # DuckDB spills larger results to disk
MAX_THREADS = 4
SAMPLED_FILES = 200
STEPS_AT_ONCE = 128  # when a log's samples are converted to Parquet


def connect(folders: list[Path], scratch: Path) -> duckdb.DuckDBPyConnection:
    """Open a database that can read only these folders, and downloads no extension."""
    options: dict[str, Any] = {
        "memory_limit": MEMORY_LIMIT,
        "temp_directory": str(scratch / "spilt"),
        "enable_external_file_cache": False,
    }
    database = duckdb.connect(config={**options, "autoinstall_known_extensions": False})
    [(threads,)] = database.execute("SELECT current_setting('threads')").fetchall()
    database.execute("SET threads = ?", [min(threads, MAX_THREADS)])
    allowed = [spelling for folder in (*folders, scratch) for spelling in (str(folder), glob.escape(str(folder)))]
    database.execute("SET allowed_directories = ?", [allowed])
    database.execute("SET enable_external_access = false")
    return database


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


class Store:
    """The table of a run's rollouts. For steps before the first Parquet file, it holds the samples in the log."""

    def __init__(self, run: Path, kind: str, database: duckdb.DuckDBPyConnection, scratch: Path) -> None:
        self.stored = RolloutFiles(run / kind)
        self.is_held_out = kind == HELD_OUT
        self.log = run / ("eval_samples.jsonl" if self.is_held_out else "samples.jsonl")
        self.database = database
        self.scratch = scratch
        self.files: dict[int, Path] = {}  # by first step
        self.types: dict[str, pa.DataType] = {}  # by column
        self.damaged: dict[Path, int] = {}  # the files that are left out, with the time of their last change
        self.samples: dict[int, Path] = {}  # the part of `files` that was made from the log
        self._samples_version: tuple[int, float] | None = None

    def refresh(self) -> None:
        """Find the files that the run has written by now."""
        stored = {step: path for step, path in self.stored.by_first_step().items() if not path.is_symlink()}
        first_step = min(stored, default=2**63)
        log_time = self.log.stat().st_mtime if self.log.exists() and not stored else 0
        version = first_step, log_time
        if version != self._samples_version:
            self.samples = self._samples_as_parquet(first_step)
            self._samples_version = version
        self.damaged = {path: time for path, time in self.damaged.items() if _changed_at(path) == time}
        latest = next((path for path in reversed(stored.values()) if is_rollout_file(path)), None)
        self._leave_out(path for path in stored.values() if latest is None or path > latest)
        self.files = {step: path for step, path in (self.samples | stored).items() if path not in self.damaged}
        self.types = {}
        for path in filter(None, [latest, *list(self.samples.values())[-1:]]):
            self.types |= {field.name: field.type for field in pq.read_schema(path) if field.name not in self.types}

    @property
    def columns(self) -> list[str]:
        return list(self.types)

    @property
    def functions(self) -> list[str]:
        """The columns that hold the reward functions' scores."""
        return [name for name in self.columns if name.startswith("rewards/")]

    @property
    def data_columns(self) -> list[str]:
        names = [name for name in self.columns if name not in TYPES and name not in self.functions]
        if "eval_set" in self.columns:
            names.append("eval_set")
        return names

    def has_all_of(self, step: int) -> bool:
        """Return whether the step's rollouts are stored, and are not merely the log's samples."""
        return any(path not in self.samples.values() for path in self._files_with([step]))

    def or_null(self, column: str) -> str:
        """Return the SQL for a column that only some runs have."""
        return quoted(column) if column in self.types else "NULL"

    def spaced_steps(self) -> list[int]:
        """Return a step of each file, or of evenly spaced files if there are many."""
        stride = math.ceil(len(self.files) / SAMPLED_FILES) or 1
        return list(self.files)[::stride]

    def query(self, sql: str, steps: list[int] | None = None, **parameters: Any) -> list[Record]:
        """Run SQL in which the table is called `rollouts`. With `steps`, only those steps' files are read.

        A damaged file is left out from then on. Files are only checked after a failure, since that reads them whole.
        """
        paths = self._files_with(steps)
        try:
            return self._execute(sql, paths, parameters)
        except (duckdb.Error, *READ_ERRORS):
            damaged = list(filterfalse(is_rollout_file, paths)) or list(filterfalse(is_intact, paths))
            if not damaged:
                raise
        self._leave_out(damaged)
        return self.query(sql, steps, **parameters)

    def _leave_out(self, paths: Iterable[Path]) -> None:
        self.damaged |= {path: path.stat().st_mtime_ns for path in paths}
        self.files = {step: path for step, path in self.files.items() if path not in self.damaged}

    def _execute(self, sql: str, paths: list[Path], parameters: dict[str, Any]) -> list[Record]:
        if not paths:
            return []
        source = f"read_parquet($files, hive_partitioning = false, union_by_name = {bool(self.samples)})"
        missing = "".join(f", NULL AS {quoted(name)}" for name in self._columns_missing_from(paths))
        table = f"WITH rollouts AS NOT MATERIALIZED (SELECT *{missing} FROM {source})"
        files = [glob.escape(str(path)) for path in paths]
        result = self.database.execute(f"{table} {sql}", parameters | {"files": files})
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def _files_with(self, steps: list[int] | None) -> list[Path]:
        if steps is None:
            return list(self.files.values())
        firsts = list(self.files)
        indices = {bisect_right(firsts, step) - 1 for step in steps}
        return [self.files[firsts[index]] for index in sorted(indices) if index >= 0]

    def _columns_missing_from(self, paths: list[Path]) -> list[str]:
        """Read only the first and the last file, since there are two schemas: the samples' and the run's own."""
        present = {*pq.read_schema(paths[0]).names, *pq.read_schema(paths[-1]).names}
        return [name for name in self.columns if name not in present]

    def _samples_as_parquet(self, first_stored_step: int) -> dict[int, Path]:
        files = RolloutFiles(Path(mkdtemp(dir=self.scratch)) / "samples")
        lines = takewhile(lambda line: line["step"] < first_stored_step, read_log(self.log))
        steps = (list(self._records(step_lines)) for _, step_lines in groupby(lines, key=lambda line: line["step"]))
        while records := [record for step in islice(steps, STEPS_AT_ONCE) for record in step]:
            files.append(to_table(records))
        return files.by_first_step()

    def _records(self, lines: Iterator[Record]) -> Iterator[Record]:
        """Describe one step's samples as rollouts."""
        kind = {"greedy": True} if self.is_held_out else {}
        numbered = ((line.get("group", index), line) for index, line in enumerate(lines))
        for group, members in groupby(numbered, key=lambda pair: pair[0]):
            for index, (_, line) in enumerate(members):
                yield record_of_sample(line) | {"group": group, "sample": index} | kind


def _changed_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
