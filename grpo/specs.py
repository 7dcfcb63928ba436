"""The one way in which a setting names code: a reward, a metric, a task, a tool, an environment or a callback.

A spec is the object itself, a name, or `{name, args}` with either as its name. A name is built in, such as `chrf`, or
is `file.py:name` or `package.module:name`. A reward may also be a model, by its folder or its hub name.
"""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from grpo.errors import InputError, suggest
from grpo.user_files import import_file, import_module

BUILT_IN_PACKAGE = "grpo_rewards"
FROM_PYTHON = "<from Python"  # the start of the label that a run stores in place of an object


@dataclass(frozen=True)
class Spec:
    target: Any  # the object, or its name
    arguments: dict[str, Any] | None = None  # None unless the spec was given as `{name, args}`

    @classmethod
    def of(cls, value: Any) -> Self:
        if not isinstance(value, Mapping):
            return cls(os.fspath(value) if isinstance(value, os.PathLike) else value)
        arguments = value.get("args") or {}
        if value.keys() - {"args"} != {"name"} or not isinstance(arguments, Mapping):
            raise InputError(
                f"A function with arguments has the keys `name` and `args`, a mapping. This has {list(value)}."
            )
        return cls(cls.of(value["name"]).target, dict(arguments))

    @property
    def name(self) -> str:
        """The short name under which the spec appears in logs and messages."""
        if isinstance(self.target, str):
            return self.target.rpartition(":")[2]
        named = getattr(self.target, "func", self.target)  # see through functools.partial
        return getattr(named, "__name__", type(named).__name__)

    @property
    def is_model(self) -> bool:
        """Whether the spec is a transformers model, a hub name or a model folder."""
        target = self.target
        if isinstance(target, str):
            is_hub_name = "/" in target and ":" not in target and not target.endswith(".py")
            return is_hub_name or is_model_folder(target)
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(target, torch.nn.Module) and hasattr(target, "config")

    def source(self) -> str:
        """Return the source text of a user's function or class, or "" for what is built in or has none."""
        if self.is_model or (isinstance(self.target, str) and ":" not in self.target):
            return ""
        loaded = self.load()
        code = getattr(loaded, "func", loaded)
        with suppress(OSError, TypeError):
            return inspect.getsource(code if inspect.isroutine(code) or inspect.isclass(code) else type(code))
        return ""

    def load(self) -> Any:
        """Import and return the object that the spec names. Its arguments are not applied."""
        if not isinstance(self.target, str):
            return self.target
        if is_from_python(self.target):
            raise InputError(f"This run was given {self.target}. Resume it from Python, with the same functions.")
        source, _, name = self.target.rpartition(":")
        if not source:
            return _built_in(name)
        is_module = not source.endswith(".py") and all(part.isidentifier() for part in source.split("."))
        module = import_module(source) if is_module else import_file(Path(source).absolute())
        if not hasattr(module, name):
            known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise InputError(f"{source} has no function or class '{name}'.{suggest(name, known)}")
        return getattr(module, name)

    def load_callable(self) -> Any:
        loaded = self.load()
        if not callable(loaded):
            raise InputError(f"{self.target} is not a function or a class, but {loaded!r:.60}.")
        return loaded


def map_specs(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to each spec in a setting's value: one spec, a list of them, or environments by their kind."""
    if isinstance(value, list | tuple):
        return list(map(change, value))
    if isinstance(value, Mapping) and "name" not in value:
        return {kind: change(spec) for kind, spec in value.items()}
    return None if value is None else change(value)


def specs_in(value: Any) -> list[Any]:
    specs: list[Any] = []
    map_specs(specs.append, value)
    return specs


def is_built_in(spec: Any) -> bool:
    """Return whether the spec is one name that runs none of the user's code, and calls no judge."""
    name = _name_in(spec)
    return isinstance(name, str) and ":" not in name and name != "judge"


def is_tool_schema(spec: Any) -> bool:
    """Return whether an entry of `tools` describes a function in OpenAI's form, and so names no code."""
    return isinstance(spec, Mapping) and spec.get("type") == "function" and isinstance(spec.get("function"), Mapping)


def is_from_python(spec: Any) -> bool:
    """Return whether a stored spec is only the label of an object, from which nothing can be loaded."""
    name = _name_in(spec)
    return isinstance(name, str) and name.startswith(FROM_PYTHON)


def _name_in(spec: Any) -> Any:
    return spec.get("name") if isinstance(spec, Mapping) else spec


def is_model_folder(name: str) -> bool:
    return os.path.isfile(os.path.join(name, "config.json"))


def successor(spec: Any) -> str | None:
    """Return the built-in task that takes the place of this one, if an earlier release had it and this one does not."""
    name = _name_in(spec)
    return importlib.import_module(BUILT_IN_PACKAGE).SUCCESSORS.get(name) if isinstance(name, str) else None


def _built_in(name: str) -> Any:
    package = importlib.import_module(BUILT_IN_PACKAGE)
    if successor(name):
        raise InputError(
            f"The task '{name}' is gone. Name {successor(name)} in its place. Its models and checkpoints still work as "
            "--model, but a run on it cannot resume. CHANGELOG.md says how to train on from it."
        )
    if name not in package.__all__:
        raise InputError(
            f"'{name}' is not a built-in function.{suggest(name, package.__all__)} Built in are "
            f"{', '.join(package.__all__)}. Name one of your own as file.py:function."
        )
    return getattr(package, name)
