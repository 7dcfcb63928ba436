"""Find and read recipes and DeepSpeed configs."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from grpo.errors import InputError, suggest


def shipped(package: str, name: str) -> Path | None:
    """The file of that name in an installed package of configs or data."""
    path = Path(str(resources.files(package))) / name
    return path if Path(name).name == name and path.is_file() else None


def find_config(name: str) -> Path:
    """The file of that name, here or else among the shipped configs."""
    if Path(name).is_file():
        return Path(name).absolute()
    if path := shipped("grpo_configs", name.removeprefix("configs/")):
        return path
    names = sorted(p.name for p in resources.files("grpo_configs").iterdir() if p.name.endswith((".yaml", ".json")))
    raise InputError(f"There is no file '{name}'.{suggest(name, names)} The shipped configs are {', '.join(names)}.")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        settings = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold keys with values.")
    return settings
