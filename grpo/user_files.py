"""Import a user's Python file under a module name that encodes its path.

The file's own name could clash with a library's. Also, a spawned child receives a function by its module's name and
must be able to import that module. Doing so imports this module first, whose finder then locates the file.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from grpo.errors import InputError

__path__: list[str] = []  # makes this module a package, so that names below it can be imported
PREFIX = f"{__name__}."
PACKAGE_MARK = "/__init__"


def import_file(path: Path) -> ModuleType:
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"There is no Python file '{path}'.")
    package = _package_of(path)
    _add_to_sys_path(path.parent)
    if (package / "__init__.py").is_file():
        _add_to_sys_path(package.parent)
    with _explaining(str(path)):
        if not _relative_import_depth(path):
            return importlib.import_module(_name_of(path.with_suffix("")))
        parts = path.with_suffix("").relative_to(package).parts
        return importlib.import_module(".".join([_name_of(package) + PACKAGE_MARK, *parts]))


def import_module(name: str) -> ModuleType:
    """Import an installed module, or one under the working folder."""
    _add_to_sys_path(Path.cwd())
    with _explaining(name):
        return importlib.import_module(name)


def _add_to_sys_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's files shadow nothing


@contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {source} failed with {type(error).__name__}: {error}") from None


def _name_of(path: Path) -> str:
    return PREFIX + str(path).replace("%", "%25").replace(".", "%2E")


def _relative_import_depth(path: Path) -> int:
    """Return the file's deepest relative import: 1 for `from . import x`, 2 for `from .. import x`, 0 for none."""
    with suppress(SyntaxError, ValueError):  # the import itself will report the error
        nodes = ast.walk(ast.parse(path.read_bytes()))
        return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    return 0


def _package_of(path: Path) -> Path:
    """Return the outermost folder that the file's imports can reach."""
    depth = max(_relative_import_depth(path), 1)
    folder = path.parents[min(depth, len(path.parents)) - 1]
    while folder != folder.parent and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder


class _Finder:
    """Finds the file or the package whose path a module name below `PREFIX` encodes."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(PREFIX) or "." in name.removeprefix(PREFIX):  # Python finds a package's own modules
            return None
        location = Path(unquote(name.removeprefix(PREFIX)).removesuffix(PACKAGE_MARK))
        if not name.endswith(PACKAGE_MARK):
            return importlib.util.spec_from_file_location(name, f"{location}.py")
        if (location / "__init__.py").is_file():
            return importlib.util.spec_from_file_location(name, location / "__init__.py")
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(location)]
        return spec


sys.meta_path.append(_Finder())
