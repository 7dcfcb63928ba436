"""Decide whether a resumed run's stored settings may run code and reach servers.

A run signs its settings with a key that stays with the user. So a user's own run resumes from wherever it is moved,
while anyone can write a folder's checksums, and a downloaded file belongs to whoever downloaded it.
"""

import hmac
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo.config.public import without_arguments
from grpo.config.recipe import Config
from grpo.config.tags import Tag
from grpo.errors import GrpoError, InputError
from grpo.files import to_json
from grpo.keys import key_path, make_key, read_key
from grpo.specs import is_built_in, is_from_python, specs_in

SIGNING_KEY = "runs"


def sign(recipe: Mapping[str, Any]) -> str | None:
    """Return the user's signature of these settings, or None if the user has no key and none can be stored."""
    try:
        key = read_key(SIGNING_KEY) or make_key(SIGNING_KEY, replaces=False)
    except GrpoError:
        return None
    return _signature(recipe, key)


def is_signed_by_user(recipe: Mapping[str, Any], signature: str | None) -> bool:
    key = read_key(SIGNING_KEY)
    return key is not None and hmac.compare_digest(_signature(recipe, key).encode(), str(signature).encode())


def signing_warnings(recipe: Mapping[str, Any]) -> list[str]:
    if not _needing_trust(recipe) or sign(recipe):
        return []
    return [
        f"{key_path(SIGNING_KEY)} cannot be written, so this run is not signed as yours. To resume it, repeat its "
        "command or add --trust_run. Set XDG_CONFIG_HOME to keep the key elsewhere."
    ]


def refuse_untrusted(stored: Mapping[str, Any], source: Path) -> None:
    """Raise if one of these settings, which the user has neither signed nor given, runs code or reaches a server."""
    keys = _needing_trust(stored)
    if not keys:
        return
    listed = "".join(f"  {key}: {json.dumps(without_arguments(key, stored[key]), default=str):.300}\n" for key in keys)
    flags = " and ".join(f"--{key}" for key in keys)
    raise InputError(
        "This run is not signed with your key, so it may be someone else's, and its settings would run code, read a "
        f"file or reach a server:\n{listed}They stand in full in {source}. If you trust them, add --trust_run, or in "
        f"Python trust_run=True. Or give your own, with {flags}."
    )


def _needing_trust(stored: Mapping[str, Any]) -> list[str]:
    """Return those keys even if they are idle now, since a later flag could put them to use."""
    return [key for key, value in stored.items() if not _is_harmless(key, value)]


def _is_harmless(key: str, value: Any) -> bool:
    if Config.has_tag(key, Tag.CODE):
        return all(is_built_in(spec) or is_from_python(spec) for spec in specs_in(value))
    if Config.has_tag(key, Tag.PRIVATE):
        return value == Config.model_fields[key].default
    if key == "chat_template":  # a run stores the text. A file's name would copy that file into the model
        return not value or "{" in str(value)
    if key == "report_to":
        return value in (None, [], ["tensorboard"])
    return key != "hub_private_repo" or value in (None, True)


def _signature(recipe: Mapping[str, Any], key: str) -> str:
    """Sign the settings in a form that is the same whether they were read back from JSON or from YAML."""
    text = json.dumps(json.loads(to_json(recipe)), sort_keys=True)
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()
