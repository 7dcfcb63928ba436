"""Import a user's Python file under a name that holds its path.

The file's own name may be that of a library. And a spawned child, which is sent a function by the name of its module,
must be able to import it: it imports this module first, which then finds the file.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from grpo.errors import InputError

__path__: list[str] = []  # makes this module a package, so that names below it can be imported
PREFIX = f"{__name__}."


def import_file(path: Path) -> ModuleType:
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"There is no Python file '{path}'.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it can import its neighbours and they shadow nothing
    try:
        return importlib.import_module(PREFIX + str(path.with_suffix("")).replace("%", "%25").replace(".", "%2E"))
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {path} failed with {type(error).__name__}: {error}") from None


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(PREFIX):
            return None
        return importlib.util.spec_from_file_location(name, unquote(name.removeprefix(PREFIX)) + ".py")


sys.meta_path.append(_Finder())
