"""Data that `datasets` loads: a hub name, a folder in the hub's layout, a saved folder, or a DatasetDict."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from grpo.errors import InputError, first_line
from grpo.types import Row


def is_dataset_dict(source: Any) -> bool:
    parts = source.values() if isinstance(source, Mapping) else ()
    return bool(parts) and all(hasattr(part, "column_names") for part in parts)


def has_splits(source: Any) -> bool:
    return is_dataset_dict(source) or (isinstance(source, str | Path) and not Path(source).is_file())


def load_dataset(name: str, config: str | None, *, streaming: bool = False) -> Any:
    import datasets

    datasets.disable_progress_bars()
    path = Path(name)
    try:
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, config, streaming=streaming)
    except Exception as error:  # the hub's client and Arrow share no base class
        if "Config name is missing" in str(error):
            choices = str(error).partition("configs:")[2].partition("\n")[0]
            raise InputError(f"'{name}' has several configurations. Set dataset_config to one of{choices}.") from None
        kind = "a folder of a dataset; for plain files, list them" if path.is_dir() else "a file or a hub name"
        raise InputError(f"Cannot load '{name}' as {kind}. {first_line(error)}") from None


def split_names(source: Any, config: str | None, *, streaming: bool) -> list[str]:
    """Return the splits of a source that `has_splits`."""
    loaded = source if is_dataset_dict(source) else load_dataset(str(source), config, streaming=streaming)
    return list(map(str, loaded)) if isinstance(loaded, Mapping) else ["train"]


def choose_split(loaded: Any, name: str, split: str | None) -> Iterable[Row]:
    """Return the named split. The default is the one called train, or else the only one."""
    if not isinstance(loaded, Mapping):
        loaded = {"train": loaded}
    if split is None and len(loaded) == 1:
        return next(iter(loaded.values()))
    if (wanted := split or "train") not in loaded:
        raise InputError(
            f"{name} has the splits {', '.join(loaded)} and none is '{wanted}'. Name one in dataset_train_split or "
            "dataset_test_split."
        )
    return loaded[wanted]
