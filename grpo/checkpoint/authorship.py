"""Tell whether the trainer wrote a file in a run folder, and it is unchanged. The trainer replaces only such files."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import xxhash
import yaml

from grpo.checkpoint import migrate
from grpo.checkpoint.format import CHECKSUMS, Damaged, verify
from grpo.checkpoint.rollout_files import TOKENIZER
from grpo.config.resolve import StoredSettings, without_recipe_keys
from grpo.config.trust import is_signed_by_user, sign
from grpo.errors import Diagnosis
from grpo.files import is_log_line, read_log

SIGNATURE_LINE = "# Signed by its user: "
CHECKSUM_LINE = "# Written by grpo. Checksums of the lines above and of ds_config.json: "


def signed_recipe(settings: dict[str, Any], ds_config_text: str) -> str:
    text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
    text += f"{SIGNATURE_LINE}{sign(settings)}\n"
    return f"{text}{CHECKSUM_LINE}{_checksum(text)} {_checksum(ds_config_text)}\n"


def read_own_settings(folder: Path) -> StoredSettings | None:
    """Return a run folder's recipe and DeepSpeed config, or None unless both are as the trainer wrote them."""
    recipe_file = folder / "recipe.yaml"
    ds_file = folder / "ds_config.json"
    if not is_ours(recipe_file) or not is_ours(ds_file):
        return None
    text = _text(recipe_file)
    recipe = yaml.safe_load(text)
    signature = text.rpartition(SIGNATURE_LINE)[2].partition("\n")[0]
    ds_config = without_recipe_keys(json.loads(_text(ds_file)))
    return StoredSettings(recipe, ds_config, recipe_file, is_signed_by_user(recipe, signature))


def has_run_recipe(folder: Path) -> bool:
    """Return whether a run has begun in this folder, even if its recipe was edited later."""
    text = _text(folder / "recipe.yaml")
    return CHECKSUM_LINE in text or migrate.is_unmarked_run_recipe(text)


def is_ours(path: Path) -> bool:
    """Return whether the trainer wrote this output of a run folder, and it is unchanged."""
    if path.is_symlink():
        return False
    if path.is_dir():
        return _is_sealed(path)
    if path.suffix == ".jsonl":
        return _is_log(path)
    if path.name == "report.html":
        return is_report(path)
    if path.name == TOKENIZER:
        return _keys(path) >= {"model", "decoder", "added_tokens"}
    if path.name == "diagnosis.json":
        return _keys(path) == {field.name for field in fields(Diagnosis)}
    recipe, _, checksums = _text(path.parent / "recipe.yaml").partition(CHECKSUM_LINE)
    if path.name == "recipe.yaml":
        return checksums.count("\n") == 1 and checksums.startswith(_checksum(recipe))
    return checksums.endswith(f" {_checksum(_text(path))}\n")  # ds_config.json's checksum ends recipe.yaml


def is_report(path: Path) -> bool:
    return ": GRPO report</title>" in _text(path)


def is_evaluation(path: Path) -> bool:
    return _keys(path) == {"rows", "systems"}


def holds_only_listed_files(folder: Path) -> bool:
    """Return whether the checksums list every file in the folder. This is quick, and a damaged checkpoint can pass."""
    listed = _keys(folder / CHECKSUMS)
    if not listed or folder.is_symlink():
        return False
    return {path.name for path in folder.iterdir()} <= {*listed, CHECKSUMS}


def _is_sealed(folder: Path) -> bool:
    try:
        verify(folder)
    except Damaged:
        return False
    return holds_only_listed_files(folder)


def _is_log(path: Path) -> bool:
    """Return whether every line has a step. Lines that do not parse are ignored, since a crash may leave one."""
    verdicts = set(map(is_log_line, read_log(path)))
    if verdicts:
        return all(verdicts)
    opening = '{"step": '
    return opening.startswith(_text(path)[: len(opening)])  # the log is empty, or its first line is unfinished


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def _text(path: Path) -> str:
    is_readable = path.is_file() and os.access(path, os.R_OK)  # another user's recipe.yaml is not
    return path.read_text(encoding="utf-8", errors="replace") if is_readable else ""


def _keys(path: Path) -> set[str]:
    try:
        return set(json.loads(_text(path)).keys())
    except (ValueError, AttributeError):
        return set()
