"""The base of every class of settings."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from grpo.errors import InputError, suggest


def _name_equals_value(value: Any) -> Any:
    pairs = [value] if isinstance(value, str) else value or []
    if isinstance(pairs, list) and all("=" in str(pair) for pair in pairs):
        return dict(map(str.strip, str(pair).split("=", 1)) for pair in pairs)  # type: ignore[misc]
    return value


NamedValues = Annotated[dict[str, str], BeforeValidator(_name_equals_value)]  # a mapping, or a list of `name=value`


def _text_encoding(name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise ValueError("give the name of a text encoding, such as gb18030, big5 or cp1252") from None
    return name


Encoding = Annotated[str | None, AfterValidator(_text_encoding)]


class Checked(BaseModel):
    """Each field is also a flag, and the line under it is its help. A bad value raises InputError."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    def __init__(self, /, **settings: Any) -> None:
        fields = type(self).model_fields
        for key, value in settings.items():
            if isinstance(value, os.PathLike):
                settings[key] = value = os.fspath(value)
            is_list = key in fields and get_origin(fields[key].annotation) is list
            if is_list and not isinstance(value, list | tuple):  # one value may stand for a list of one
                settings[key] = [] if value is None else [value]
        try:
            super().__init__(**settings)
        except ValidationError as error:
            first_by_key = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
            raise InputError("\n".join(map(self._explain, reversed(first_by_key.values())))) from None

    def given(self, *keys: str) -> dict[str, Any]:
        """The settings that were given and not defaulted, or those among `keys`."""
        return {key: getattr(self, key) for key in self.model_fields_set if key in keys or not keys}

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"'{key}' is not a setting.{suggest(key, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"The setting '{key}' is missing. Give it, for example with --{key}."
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}, not {problem['input']!r:.200}."
