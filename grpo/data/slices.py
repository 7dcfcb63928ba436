"""Slices of the data: the rows that share a value of the column `group_metrics_by`, such as one task's."""

from collections.abc import Collection

from grpo.errors import InputError, suggest
from grpo.types import Row

MAX_SLICES = 50
MAX_VALUE_LENGTH = 100


def slice_of(row: Row, column: str | None) -> str | None:
    """Return the name of the row's slice, `COLUMN=VALUE`, or None if the row has no value there."""
    value = row.get(column) if column else None
    if isinstance(value, float) and value.is_integer():  # pandas turns whole numbers into floats if one is missing
        value = int(value)
    text = "" if value is None or str(value) == "nan" else " ".join(str(value).split())
    return f"{column}={text}" if text else None


def check_slices(column: str, slices: Collection[str | None], columns: Collection[str]) -> None:
    """Refuse a column that has no values, or whose values are too many or too long to name metrics."""
    names = sorted(filter(None, slices))
    if not names:
        raise InputError(
            f"group_metrics_by is '{column}', and no row has a value in such a column. The columns are "
            f"{', '.join(map(str, columns))}.{suggest(column, map(str, columns))}"
        )
    longest = max(names, key=len)
    if len(names) > MAX_SLICES:
        problem = f"more than {MAX_SLICES} different values, such as {names[0]:.60} and {names[-1]:.60}"
    elif len(longest) > len(f"{column}=") + MAX_VALUE_LENGTH:
        problem = f"values of more than {MAX_VALUE_LENGTH} characters, such as {longest:.60}..."
    else:
        return
    raise InputError(
        f"Metrics cannot be split by the column '{column}', which has {problem}. Set group_metrics_by to a column "
        "with a few short values, such as the name of the task, or to false."
    )
