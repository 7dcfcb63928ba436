"""Find and read recipes and DeepSpeed configs."""

import re
from importlib import resources
from pathlib import Path
from typing import Any

import hjson
import yaml

from grpo.config.checked import typed
from grpo.config.recipe import Config
from grpo.config.tags import Tag
from grpo.errors import InputError, suggest
from grpo.files import shipped
from grpo.readers.json_rows import unique_keys
from grpo.readers.text import detect_encoding, open_text

FREE_FORM_KEYS = ("args", *Config.keys_with(Tag.FREE_FORM))


def find_config(name: str) -> Path:
    """Return the path of a local file of that name, or else of the shipped config."""
    if Path(name).is_file():
        return Path(name).absolute()
    return shipped_config(name)


def shipped_config(name: str) -> Path:
    path = shipped("grpo_configs", name.removeprefix("configs/"))
    if path:
        return path
    names = sorted(p.name for p in resources.files("grpo_configs").iterdir() if p.name.endswith((".yaml", ".json")))
    raise InputError(f"There is no file '{name}'.{suggest(name, names)} The shipped configs are {', '.join(names)}.")


def read_settings(path: Path) -> dict[str, Any]:
    with open_text(path, detect_encoding(path)) as file:
        text = file.read()
    try:
        if path.suffix.lower() == ".json":
            settings = hjson.loads(_respell_python_constants(text), object_pairs_hook=unique_keys)
        else:
            settings = yaml.load(text, _TextLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not text.strip() or not isinstance(settings, dict):
        raise InputError(f"{path} must hold keys with values.")
    return settings


def _respell_python_constants(text: str) -> str:
    """Rewrite `True`, `False` and `None` outside strings as JSON. Hjson would read the rest of the line as text."""
    constants = {"True": "true", "False": "false", "None": "null"}
    return re.sub(r'"(?:[^"\\\n]|\\.)*"|\b(?:True|False|None)\b', lambda word: constants.get(word[0], word[0]), text)


class _TextLoader(yaml.BaseLoader):
    """Loads scalars as text, for each setting's type to parse. YAML would turn `010` into 8 and `no` into false."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL", "None")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = unique_keys([(str(key), value) for key, value in self.construct_pairs(node, deep)])
        for key, value in node.value:
            if key.value in FREE_FORM_KEYS:
                mapping[key.value] = _typed_node(value)
        return mapping


def _typed_node(node: Any) -> Any:
    """Infer the types of a function's or a template's arguments, which no field declares. Quoted text stays text."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _typed_node(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_typed_node, node.value))
    return node.value if node.style else typed(node.value or "null")
