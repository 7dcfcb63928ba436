"""Datasets that make each row as it is read: one of torch, or one of `datasets` that has a transform."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import xxhash

from grpo.errors import InputError, StreamError, user_traceback
from grpo.images.files import is_pil_image

# The check at the start reads this many rows again. It goes through a small dataset repeatedly, to catch a rare change.
ROWS_READ_AGAIN = 500
FIX = (
    "The rows are read once, so every epoch would see the same ones. To keep one version, make it first, as with "
    "dataset.map. To read them anew in each epoch, set dataset_streaming to true, with max_steps."
)


def is_lazy(rows: Any) -> bool:
    """Return whether these are an `IterableDataset`, of `datasets` or of torch."""
    return any(kind.__name__ == "IterableDataset" for kind in type(rows).__mro__)


def makes_rows(rows: Any) -> bool:
    """Return whether these rows are read by their index, and that may run the user's code."""
    if is_lazy(rows) or type(rows) in (list, tuple) or isinstance(rows, Mapping | str | bytes):
        return False
    if hasattr(rows, "column_names"):
        return getattr(rows, "format", {}).get("type") == "custom"
    return hasattr(rows, "__getitem__") and hasattr(rows, "__len__") and not hasattr(rows, "iloc")


class MadeRows:
    """Iterates over such a dataset once, and can then check that it still makes the same rows."""

    def __init__(self, dataset: Any, prefix: str) -> None:
        self.dataset = dataset
        self.prefix = prefix
        self._digests = array("Q")

    def __iter__(self) -> Iterator[Any]:
        for index in range(len(self.dataset)):
            row, row_digest = self._read(index)
            self._digests.append(row_digest)
            yield row

    def check_at_start(self) -> None:
        step = max(1, len(self._digests) // ROWS_READ_AGAIN)
        change = self._change(range(0, ROWS_READ_AGAIN * step, step))
        if change:
            raise InputError(change)

    def check_in_training(self, draws: Iterable[int]) -> None:
        """Read one row for each draw, since a callback may change the dataset, as for a curriculum."""
        try:
            change = self._change(draws)
        except InputError as error:
            change = str(error)
        if change:
            raise StreamError(change)

    def _change(self, numbers: Iterable[int]) -> str | None:
        """Read these rows again, and return a message if the dataset has changed."""
        kind = type(self.dataset).__name__
        count = len(self._digests)
        if len(self.dataset) != count:
            return f"The {kind} had {count} rows, and now has {len(self.dataset)}. {FIX}"
        for number in numbers:
            index = number % count
            _, row_digest = self._read(index)
            if row_digest != self._digests[index]:
                return f"The {kind} makes its {self.prefix}row {index + 1} differently when it is read again. {FIX}"
        return None

    def _read(self, index: int) -> tuple[Any, int]:
        """Return a row and its digest."""
        try:
            row = self.dataset[index]
            return row, digest(row)
        except Exception as error:  # the user's code
            raise InputError(f"Making {self.prefix}row {index + 1} failed:\n{user_traceback(error)}") from None


def digest(row: Any) -> int:
    return xxhash.xxh3_64_intdigest(ascii(_content(row)).encode())


def _content(value: Any) -> Any:
    """Return what two reads of a value must share. For an object that is not data, that is only its type."""
    if isinstance(value, Mapping):
        return sorted((str(key), ascii(_content(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    if is_pil_image(value):
        return value.size, xxhash.xxh3_64_intdigest(value.tobytes())
    if hasattr(value, "tolist"):  # an array or a tensor
        return _content(value.tolist())
    return value if isinstance(value, str | bytes | int | float | None) else type(value).__name__
