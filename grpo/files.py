"""Strict JSON, shipped files, and atomic writes and deletions."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

from grpo.errors import GrpoError, InputError, first_line

UNFINISHED = ".unfinished-"  # the prefix of whatever is being written or deleted
START_MODEL = "start_model"  # in the run folder of a `GRPOTrainer` that was given a model object
START_ADAPTER = "start_adapter"  # beside START_MODEL, if that model object has an adapter


def shipped(package: str, name: str) -> Path | None:
    """Return the path of a file in an installed package of configs or data, or None if it is not there."""
    path = Path(str(resources.files(package))) / name
    return path if Path(name).name == name and path.is_file() else None


def read_bytes(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message. Rust libraries report one with their own exception types."""
    try:
        yield
    except GrpoError:
        raise
    except Exception as error:
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise GrpoError(
            f"Cannot write {path}: {first_line(error)}. What was saved before is unharmed. "
            "Free some disk space, or check that the folder exists and is writable. A run goes on with --resume."
        ) from None


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialize as strict JSON, in which NaN and infinity become null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False, indent=indent) + "\n"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_private(path: Path) -> None:
    """Create an empty file that only its owner can read, so that no one else can open it before it is filled."""
    path.unlink(missing_ok=True)
    path.touch(mode=0o600, exist_ok=False)


def write_text(path: Path, text: str, *, draft_in: Path | None = None, is_private: bool = False) -> None:
    """Replace a file atomically. The draft lies beside the file, or in the folder `draft_in` on the same disk."""
    draft = (draft_in or path.parent) / (UNFINISHED + path.name)
    with writing(path):
        if is_private:
            create_private(draft)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)  # on a full disk, a part of it would be left


def check_output(path: Path, is_earlier_output: Callable[[Path], bool]) -> None:
    """Raise, before any work is done, unless a command may write this file. An empty file may be replaced."""
    with writing(path):
        is_replaceable = path.is_file() and (path.stat().st_size == 0 or is_earlier_output(path))
        if path.exists() and not is_replaceable:
            raise InputError(f"{path} exists already, and is no output that this command may replace. Choose another.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so that a half-deleted one never passes as complete."""
    if path.is_dir():
        renamed = path.rename(path.with_name(f"{UNFINISHED}old-{path.name}"))
        shutil.rmtree(renamed)
    else:
        path.unlink(missing_ok=True)


def publish_folder(draft: Path, path: Path) -> None:
    """Put a finished draft folder in the place of `path`, once all of it is on disk."""
    for written in (*draft.iterdir(), draft):
        sync(written)
    remove(path)
    draft.rename(path)
    sync(path.parent)


def is_log_line(line: Any) -> bool:
    return isinstance(line, dict) and type(line.get("step")) is int


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the valid lines of a JSON Lines log. Its last line may be truncated, or still being written."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                continue
