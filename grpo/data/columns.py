"""Give a file's columns the names that the task and the rewards use."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from grpo.errors import InputError
from grpo.readers.image_values import IMAGE_COLUMNS, MEDIA_COLUMNS
from grpo.readers.tables import canonical

CORE_COLUMNS = ("prompt", "demonstration")


def filled(row: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return the row with these values in the columns that it lacks or leaves empty."""
    if not values:
        return row
    return row | {name: value for name, value in values.items() if row.get(name) in (None, "")}


class Columns:
    """Renames and fills a row's columns. Only wanted names are respelt, and any other column keeps its name."""

    def __init__(
        self,
        wanted: Collection[str],
        mapping: dict[str, str],
        defaults: dict[str, str],
        needed: Collection[str] = (),
        *,
        has_tower: bool = False,
    ) -> None:
        self.has_tower = has_tower
        self.mapping = mapping
        self.defaults = defaults
        self.wanted = {*wanted, *CORE_COLUMNS, *defaults}
        if has_tower:
            self.wanted.update(IMAGE_COLUMNS)
        self.known = {*self.wanted, *mapping.values()}
        self.needed = {*needed, *mapping.values()}  # the columns that the prompt is made from
        self._sources = lru_cache(maxsize=256)(self._find_sources)

    @property
    def of_images(self) -> set[str]:
        """The names under which the data may hold its images."""
        return {*IMAGE_COLUMNS, *(self.mapping[name] for name in IMAGE_COLUMNS if name in self.mapping)}

    def __call__(self, location: str, row: dict[str, Any]) -> dict[str, Any]:
        try:
            sources = self._sources(tuple(row))
        except ValueError as error:
            raise InputError(f"{location}: {error}") from None
        if sources is not None:
            row = {name: row[source] for name, source in sources.items()}
        return filled(row, self.defaults)

    def _find_sources(self, names: tuple[str, ...]) -> dict[str, str] | None:
        """Map each new name to the row's own name for that column, or return None if nothing is renamed."""

        def find(wanted: str) -> str | None:
            if wanted in names:
                return wanted
            found = [name for name in names if canonical(str(name)) == canonical(wanted)]
            if len(found) > 1:
                raise ValueError(f"both '{found[0]}' and '{found[1]}' could be the column '{wanted}'. Rename one.")
            return found[0] if found else None

        respelt = {source: name for name in sorted(self.wanted) if (source := find(name))}
        sources = {respelt.get(name, name): name for name in names}
        for name, given in self.mapping.items():
            source = find(given)
            if source is None:
                raise ValueError(f"`columns` names '{given}', and the row has {list(names)}.")
            # `mapping` copies a column, but one that the model would be shown must lose its old name.
            old_name = respelt.get(source, source)
            if self.has_tower and old_name in MEDIA_COLUMNS and old_name not in self.mapping:
                sources.pop(old_name, None)
            sources[name] = source
        return None if all(name == source for name, source in sources.items()) else sources
