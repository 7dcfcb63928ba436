"""The form of a run's settings that may be shared: in a model's folder, in the report and with trackers.

It holds no `args` of a user's function or a judge, and no address or absolute path of a server, of data or of code.
`...` stands for what is withheld:

    {name: /home/me/tests.py:passes, args: {key: abc}}   ->   {name: .../tests.py:passes, args: ...}
"""

import re
from collections.abc import Mapping
from typing import Any

from grpo.config.recipe import Config
from grpo.config.tags import Tag
from grpo.specs import is_built_in, is_tool_schema, map_specs

WITHHELD = "..."
# The folders of an absolute path. The label of a model that was given as an object holds its path too.
FOLDERS = re.compile(r"^(<from Python: )?[/~](?:.*/(?=[^/]))?", re.DOTALL)


def public_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the shareable form of stored settings. A key that is no setting is left out."""
    return {key: public_value(key, value) for key, value in stored.items() if key in Config.model_fields}


def public_value(key: str, value: Any) -> Any:
    if Config.has_tag(key, Tag.CODE):
        return map_specs(_public_spec, value)
    if Config.has_tag(key, Tag.PATH) or key == "fill_columns":
        return without_places(value)
    if Config.has_tag(key, Tag.PRIVATE) and value:
        return WITHHELD
    return value


def without_arguments(key: str, value: Any) -> Any:
    """Return a setting's value for the user's own log, which may show paths, and must show no secret."""
    if Config.has_tag(key, Tag.CODE):
        return map_specs(_without_arguments, value)
    return public_value(key, value) if Config.has_tag(key, Tag.PRIVATE) else value


def without_places(value: Any) -> Any:
    """Withhold every address in a value, and the folders of every absolute path."""
    if isinstance(value, list | tuple):
        return list(map(without_places, value))
    if isinstance(value, Mapping):
        return {key: without_places(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    return WITHHELD if "://" in value else FOLDERS.sub(rf"\1{WITHHELD}/", value)


def is_withheld(spec: Any) -> bool:
    """Return whether a spec has lost its folder or its `args`, and so cannot be loaded as it is."""
    if isinstance(spec, Mapping):
        return spec.get("args") == WITHHELD or is_withheld(spec.get("name"))
    return str(spec).startswith(WITHHELD)


def _public_spec(spec: Any) -> Any:
    return without_places(_without_arguments(spec))


def _without_arguments(spec: Any) -> Any:
    """Keep only the `args` of a built-in function that name no place, such as `lyric_coach`'s number of revisions."""
    if not isinstance(spec, Mapping) or is_tool_schema(spec):
        return spec
    name = _without_arguments(spec.get("name"))
    arguments = spec.get("args")
    if not arguments:
        return name
    is_harmless = is_built_in(spec) and without_places(arguments) == arguments
    return {"name": name, "args": arguments if is_harmless else WITHHELD}
