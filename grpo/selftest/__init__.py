"""What `grpo selftest` runs on the user's own devices."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    """The result of one check, which is a line of the self-test's table."""

    check: str
    precision: str
    outcome: Literal["passed", "FAILED", "skipped"]
    tokens_per_second: float | None = None  # as measured on rank 0
    note: str = ""
