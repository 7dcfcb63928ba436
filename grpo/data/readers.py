"""Files to rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo.errors import InputError, first_line
from grpo.settings.files import shipped

Row = dict[str, Any]


def read_rows(source: Any) -> Iterator[tuple[str, Row]]:
    """Each row with its place, such as `lyrics.jsonl line 3`."""
    if isinstance(source, list) and all(isinstance(item, str) for item in source):
        for name in source:
            yield from read_rows(name)
    elif not isinstance(source, str):
        yield from ((f"row {number}", row) for number, row in enumerate(source, 1))
    elif path := Path(source) if Path(source).is_file() else shipped("grpo_data", source):
        yield from _read_json(path)
    else:
        yield from ((f"{source} row {number}", row) for number, row in enumerate(_load_dataset(source), 1))


def _read_json(path: Path) -> Iterator[tuple[str, Row]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("["):
            yield from ((f"{path.name} row {number}", row) for number, row in enumerate(json.loads(text), 1))
            return
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"{path.name} line {number}", json.loads(line)
    except ValueError as error:
        raise InputError(f"Cannot read {path} as JSON: {error}") from None


def _load_dataset(name: str) -> Any:
    import datasets

    if Path(name).suffix in (".json", ".jsonl"):
        raise InputError(f"There is no data file '{name}'.")
    try:
        loaded = datasets.load_from_disk(name) if Path(name).is_dir() else datasets.load_dataset(name)
    except Exception as error:
        raise InputError(f"Cannot load the data '{name}': {first_line(error)}") from None
    return loaded["train"] if isinstance(loaded, dict) else loaded
