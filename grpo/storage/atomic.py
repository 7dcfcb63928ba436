"""Write files and folders so that they appear whole or not at all."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo.errors import GrpoError, StorageError, first_line
from grpo.ranks import World

UNFINISHED = ".unfinished-"  # the prefix of whatever is being written or deleted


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
        raise StorageError(
            f"Cannot write {path}: {first_line(error)}. What was saved before is unharmed. "
            "Free some disk space or check the folder's permissions, then go on with --resume."
        ) from None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(_finite(value), ensure_ascii=False, indent=indent, default=str) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(UNFINISHED + path.name)
    with writing(path):
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        sync(draft)
        draft.replace(path)


def remove(path: Path) -> None:
    """Take the name away first, so that a half-deleted folder is never taken for a whole one."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f"{UNFINISHED}old-{path.name}")))
    else:
        path.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, world: World) -> Iterator[Path]:
    """A draft for rank 0 to fill, which then takes the place of `path`."""
    draft = path.with_name(UNFINISHED + path.name)

    @writing(path)
    def publish() -> None:
        for written in (*draft.iterdir(), draft):
            sync(written)
        remove(path)
        draft.rename(path)
        sync(path.parent)

    try:
        world.on_first(writing(path)(draft.mkdir))
        yield draft
        world.on_first(publish)
    finally:
        if world.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
