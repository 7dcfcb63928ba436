"""One row of the table."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    check: str
    precision: str
    outcome: Literal["passed", "FAILED", "skipped"]
    tokens_per_second: float | None = None  # of rank 0
    note: str = ""
