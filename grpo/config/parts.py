"""The forms of `data` and `eval_data` that have parts: a mixture's sources, and held-out sets by name."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from grpo.config.checked import Checked, NonEmptyText
from grpo.errors import InputError


class Part(Checked):
    """One source of rows. In a mixture, these are the keys of an entry."""

    path: Any  # any form of `data` but a mixture
    name: NonEmptyText | None = None  # only a mixture's parts have one
    weight: float | None = Field(default=None, gt=0, le=10**12)
    config: NonEmptyText | None = None
    split: NonEmptyText | None = None
    fill_columns: dict[str, JsonValue] = {}


def is_mixture(value: Any) -> bool:
    """Tell a list of sources from a list of rows, which may have a column `path` among others."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, Mapping) or "path" not in first or "prompt" in first:
        return False
    return all(isinstance(entry, Mapping) for entry in value) and first.keys() <= Part.model_fields.keys()


def has_named_sets(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and "prompt" not in value


def parts_of(value: Any, config: str | None, split: str | None) -> list[Part]:
    """Return the sources in a value of `data`. `config` and `split` serve those that have none of their own."""
    defaults: dict[str, Any] = {"config": config, "split": split}
    if not is_mixture(value):
        return [Part(path=value, **defaults)]
    parts = []
    for number, entry in enumerate(value, 1):
        path = entry.get("path")
        name = Path(path).stem if isinstance(path, str | os.PathLike) else f"source {number}"
        try:
            given: dict[str, Any] = (
                defaults | {"name": name} | {key: entry[key] for key in entry if entry[key] is not None}
            )
            parts.append(Part(**given))
        except InputError as error:
            raise InputError(f"Source {number} of the data takes {', '.join(Part.model_fields)}. {error}") from None
    names = [part.name for part in parts]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise InputError(f"Two sources of the data have the name '{repeated[0]}'. Give each its own `name`.")
    if len({part.weight is None for part in parts}) > 1:
        raise InputError("Some sources of the data have a `weight`, and some have none. Give each one, or none.")
    return parts


def map_sources(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each source in a value of `data` or `eval_data`, and keep the value's form."""
    if is_mixture(value):
        return [{key: change(item) if key == "path" else item for key, item in entry.items()} for entry in value]
    if has_named_sets(value) and type(value) is dict:  # a DatasetDict is one source, with splits
        return {name: map_sources(change, source) for name, source in value.items()}
    return change(value)
