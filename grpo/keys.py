"""The secrets that grpo makes for a user. They lie in the user's own folder of settings, and never in a run folder."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from grpo.files import write_text, writing


def key_path(name: str) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "grpo", f"{name}.key")


def read_key(name: str) -> str | None:
    with suppress(OSError, ValueError):
        return key_path(name).read_text(encoding="ascii").strip() or None
    return None


def make_key(name: str, *, replaces: bool) -> str:
    """Return a new key, stored in a file that only the user can read. Without `replaces`, an earlier one is kept."""
    path = key_path(name)
    with writing(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.parent / ".lock"):  # the runs of a sweep start together, and must agree on one key
            key = None if replaces else read_key(name)
            if key is None:
                key = secrets.token_hex(32)
                write_text(path, f"{key}\n", is_private=True)
    return key
