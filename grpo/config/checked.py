"""The base of every class of settings."""

import inspect
import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
)

from grpo.config.tags import BelongsTo, Replaces, Tag
from grpo.errors import InputError, suggest

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _name_equals_value(value: Any) -> Any:
    """Parse `name=value` items. YAML splits `[syllables=7,7,5]` in three, so one without `=` joins the previous."""
    items = [value] if isinstance(value, str) else value or []
    if not isinstance(items, list) or (items and "=" not in str(items[0])):
        return value
    named: dict[str, str] = {}
    for item in map(str, items):
        if "=" in item:
            name, text = map(str.strip, item.split("=", 1))
            named[name] = text
        else:
            named[name] += f",{item}"
    return named


NamedValues = Annotated[dict[str, str], BeforeValidator(_name_equals_value), Tag.PAIRS]


def _text_encoding(name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise ValueError("give the name of a text encoding, such as gb18030, big5 or cp1252") from None
    return name


Encoding = Annotated[str | None, AfterValidator(_text_encoding)]


def _json_or_pairs(value: Any) -> Any:
    """Parse a flag's mapping, given as JSON or as `name=value` pairs. Each value is read as JSON, or else as text."""
    words = [value] if isinstance(value, str) else value or []
    if not isinstance(words, list):
        return value
    if words and str(words[0]).lstrip().startswith("{"):
        return json.loads(" ".join(words))
    if words and "=" not in str(words[0]):
        return value
    return {name: typed(text) for name, text in _name_equals_value(words).items()}


def typed(text: str) -> Any:
    """Return the number, boolean or null that a text spells, or else the text itself."""
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    try:
        return json.loads("null" if text in ("None", "~") else text)
    except ValueError:
        return text


Keywords = Annotated[dict[str, JsonValue], BeforeValidator(_json_or_pairs), Tag.FREE_FORM]
NonEmptyText = Annotated[str, Field(min_length=1)]


def _server_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url or parts.query:  # not a ValueError, whose message would repeat the secret
        raise InputError("A server's address must hold no password or key: messages show it. Set VLLM_API_KEY.")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give an address such as http://127.0.0.1:8000")
    return url.rstrip("/").removesuffix("/v1")


def _server_urls(urls: str | list[str]) -> str | list[str]:
    """Check one address, or several in a list or between commas. One stays a string."""
    checked = [_server_url(url.strip()) for url in (urls.split(",") if isinstance(urls, str) else urls)]
    if not checked or len(set(checked)) < len(checked):
        raise ValueError("name each server once")
    return checked if checked[1:] else checked[0]


ServerUrls = Annotated[str | list[str], AfterValidator(_server_urls)]


class Checked(BaseModel):
    """Validated settings. Each field is a flag, and the line under it is its help. A bad value raises InputError."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    title: ClassVar[str] = "Options"  # the heading of the class's own fields, in the help and in the manual

    def __init__(self, /, **settings: Any) -> None:
        settings = {key: self._shaped(key, value) for key, value in settings.items() if not self.is_unset(key, value)}
        try:
            super().__init__(**settings)
        except ValidationError as error:
            first_by_key = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
            raise InputError("\n".join(map(self._explain, reversed(first_by_key.values())))) from None

    @classmethod
    def _shaped(cls, key: str, value: Any) -> Any:
        """Turn a path into text, and one value into a list of one where the setting is a list."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        field = cls.model_fields.get(key)
        is_list = field is not None and get_origin(field.annotation) is list
        if not is_list or isinstance(value, list | tuple):
            return value
        return [] if value is None else [value]

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these values, which the trainer has worked out itself, and so are not checked."""
        return self.model_copy(update=changes)

    @classmethod
    def section_of(cls, key: str) -> type["Checked"]:
        """Return the class that defines a setting."""
        return next(base for base in cls.__mro__ if key in inspect.get_annotations(base))

    @classmethod
    def keys_by_title(cls) -> dict[str, list[str]]:
        titled: dict[str, list[str]] = {}
        for key in cls.keys_in_order():
            titled.setdefault(cls.section_of(key).title, []).append(key)
        return titled

    @classmethod
    def has_tag(cls, key: str, tag: Tag) -> bool:
        """Return whether the field has this tag, or any of several that are joined by `|`."""
        field = cls.model_fields.get(key)
        return field is not None and any(isinstance(item, Tag) and item & tag for item in field.metadata)

    @classmethod
    def keys_with(cls, tag: Tag) -> list[str]:
        return [key for key in cls.keys_in_order() if cls.has_tag(key, tag)]

    @classmethod
    def related_keys(cls, relation: type[Replaces | BelongsTo]) -> dict[str, str]:
        """Map each setting that has this relation to the other setting that it names."""
        fields = cls.model_fields.items()
        return {key: item.key for key, field in fields for item in field.metadata if isinstance(item, relation)}

    @classmethod
    def is_unset(cls, key: str, value: Any) -> bool:
        """Return whether the value is `null` for a setting that cannot be null, which then takes its default."""
        field = cls.model_fields.get(key)
        if value is not None or field is None:
            return False
        accepts_null = cls.has_tag(key, Tag.NULL_IS_A_CHOICE) or type(None) in get_args(field.annotation)
        return isinstance(field.default, str | float | int) and not accepts_null

    @field_validator("*")
    @classmethod
    def _fits_in_64_bits(cls, value: Any) -> Any:
        if isinstance(value, int) and value >= 2**63:
            raise ValueError("it must be below 2^63")
        return value

    @classmethod
    def keys_in_order(cls) -> list[str]:
        """Return the keys in display order: a class's own settings before those that it inherits."""
        keys = [key for base in cls.__mro__ for key in inspect.get_annotations(base) if key in cls.model_fields]
        return list(dict.fromkeys(keys))

    def changed_keys(self) -> list[str]:
        """Return the settings that were given, and differ from their defaults."""
        fields = type(self).model_fields
        return [key for key in fields if key in self.model_fields_set and getattr(self, key) != fields[key].default]

    def given(self) -> dict[str, Any]:
        """Return the explicitly given settings."""
        return {key: getattr(self, key) for key in self.model_fields_set}

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"'{key}' is not a setting.{suggest(key, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"The setting '{key}' is missing. Give it, for example with --{key}."
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}, not {problem['input']!r:.200}."
