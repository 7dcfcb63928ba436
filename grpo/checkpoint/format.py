"""Write, find, verify and read a checkpoint's state. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from grpo.checkpoint import migrate
from grpo.checkpoint.backlog_file import BACKLOG, write_backlog
from grpo.checkpoint.log_gaps import logged_steps
from grpo.config.trust import sign
from grpo.errors import InputError
from grpo.files import create_private, to_json, write_text
from grpo.types import Cursor, NumericsState, Ranking, RateState, ScaleState, TrainState

FORMAT_VERSION = 4
STATE = "state.json"
CHECKSUMS = "checksums.json"
ORIGIN = "origin.json"  # in final/ and adapter/
ONLY_FOR_RESUMING = ("optimizer", "reference", BACKLOG, migrate.PENDING)  # prefixes of files' names


@dataclass(frozen=True)
class RunRecord:
    """What a run was started with. A resume is checked against it."""

    recipe: dict[str, Any]
    ds_config: dict[str, Any]
    data_fingerprint: str
    model_fingerprint: str
    # Each of these is None if the run has not recorded it.
    model_commit: str | None = None  # of a model from the hub
    date: str | None = None  # the one that the chat template prints
    held_out_fingerprint: str | None = None  # of the held-out rows, and of the source of the rewards that score them
    auto_budgets: dict[str, int] | None = None  # those that `auto` chose, as recipe.yaml has them. They may shrink
    teacher_identity: dict[str, str | None] | None = None  # the fingerprint and the commit of `teacher_model`


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainState
    record: RunRecord
    version: int  # of its format
    logged: dict[str, str]  # the steps that each of the run's logs held when it was saved
    is_rolling: bool  # only `save_minutes: auto` asked for it, so it is removed once a newer checkpoint is whole
    signature: str | None  # of the recipe, by the user who saved it


@dataclass(frozen=True)
class Origin:
    """Where a run's final model came from, by the names of checkpoints."""

    weights_of: str
    written_after: str  # the run's newest checkpoint at that time


class Damaged(InputError):
    """Raised when a checkpoint's files differ from what was written."""


def checkpoint_name(state: TrainState) -> str:
    return f"checkpoint-warm-{state.warm_step}" if state.in_warm_start else f"checkpoint-{state.step}"


def write_state(folder: Path, state: TrainState, record: RunRecord, *, is_rolling: bool) -> None:
    create_private(folder / STATE)
    (folder / STATE).write_text(_state_text(state, record, folder.parent, is_rolling=is_rolling), encoding="utf-8")
    write_backlog(folder, state.backlog)


def rewrite_state(folder: Path, state: TrainState, record: RunRecord, *, is_rolling: bool) -> None:
    """Replace the state of a saved step. The checksums accept both texts meanwhile, so a crash damages nothing."""
    text = _state_text(state, record, folder.parent, is_rolling=is_rolling)
    new = xxhash.xxh3_128_hexdigest(text.encode())
    # The new settings may outdate stored rollouts, which a resume can draw again.
    outdated = [migrate.PENDING] if state.backlog else [migrate.PENDING, BACKLOG]
    checksums = {name: value for name, value in _read(folder, CHECKSUMS).items() if name not in outdated}

    def write(name: str, content: str) -> None:
        write_text(folder / name, content, draft_in=folder.parent, is_private=name == STATE)

    write(CHECKSUMS, to_json(checksums | {STATE: f"{checksums[STATE]} {new}"}, indent=1))
    for name in outdated:
        (folder / name).unlink(missing_ok=True)
    write(STATE, text)
    write(CHECKSUMS, to_json(checksums | {STATE: new}, indent=1))


def _state_text(state: TrainState, record: RunRecord, run: Path, *, is_rolling: bool) -> str:
    progress = asdict(replace(state, backlog={}))
    del progress["backlog"]  # it has a file of its own
    progress |= progress.pop("numerics")
    progress["warming"] = progress.pop("in_warm_start")
    progress["widened"] = progress.pop("upcast_blocks")
    progress["held_out_rewards"] = progress.pop("held_out_values")
    content = {"format_version": FORMAT_VERSION, "rolling": is_rolling, "progress": progress}
    content |= {"logged": logged_steps(run), "signature": sign(record.recipe)}
    return to_json(content | asdict(record), indent=1)


def _parse_state(progress: dict[str, Any]) -> TrainState:
    """Rebuild the state from the `progress` that `_state_text` has written."""
    rest = dict(progress)
    rate = rest.pop("rate", None)
    return TrainState(
        numerics=NumericsState(
            ScaleState(**rest.pop("loss_scale")),
            tuple(rest.pop("widened")),
            rest.pop("failed_steps"),
            tuple(rest.pop("teacher_blocks", ())),
        ),
        cursor=_parse_cursor(rest.pop("cursor")),
        warm_cursor=Cursor(**rest.pop("warm_cursor")),
        rate=RateState(**rate) if rate else None,
        ranking=Ranking(**rest.pop("ranking")),
        held_out_values={int(step): value for step, value in rest.pop("held_out_rewards").items()},
        in_warm_start=rest.pop("warming"),
        **rest,
    )


def _parse_cursor(stored: dict[str, Any]) -> Cursor:
    postponed = {int(draw): Cursor(**origin) for draw, origin in stored.get("postponed", {}).items()}
    return replace(Cursor(**stored), postponed=postponed)


def position(path: Path) -> tuple[int, int] | None:
    """Return a checkpoint's sort key, which puts the warm start's first, or None if the name is no checkpoint's."""
    match = re.fullmatch(r"checkpoint-(warm-)?(\d+)", path.name)
    if not match:
        return None
    phase = 0 if match[1] else 1
    return phase, int(match[2])


def list_checkpoints(folder: Path) -> list[Path]:
    """List the checkpoints in the folder, oldest first."""
    found = [(key, path) for path in folder.glob("checkpoint-*") if (key := position(path))]
    return [path for _, path in sorted(found)]


def best_saved_step(state: TrainState, checkpoints: Collection[Path]) -> int | None:
    """Return the best of the evaluated steps that have one of these checkpoints."""
    names = {path.name for path in checkpoints}
    return state.best_step(among=[step for step in state.held_out_values if f"checkpoint-{step}" in names])


def seal(folder: Path, checksums: dict[str, str] | None = None) -> None:
    """Record the checksums of the folder's files, which are computed here unless they are given."""
    checksums = checksums or {path.name: checksum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    (folder / CHECKSUMS).write_text(to_json(checksums, indent=1), encoding="utf-8")


def verify(folder: Path, advice: str = "", *, model_only: bool = False) -> None:
    """Raise, with the advice, if a file differs from its checksum. `model_only` skips what only a resume reads."""
    try:
        for name, accepted in _read(folder, CHECKSUMS).items():
            if not (model_only and name.startswith(ONLY_FOR_RESUMING)):
                _verify_file(folder, name, str(accepted).split())
    except Damaged as damage:
        raise Damaged(f"{damage} {advice}".strip()) from None


def _verify_file(folder: Path, name: str, accepted: list[str]) -> None:
    if not (folder / name).is_file():
        raise Damaged(f"{folder} is damaged: {name} is missing.")
    try:
        found = checksum(folder / name)
    except PermissionError:
        raise _not_shared(folder / name) from None
    except OSError as error:
        raise Damaged(f"{folder} is damaged: {name} cannot be read ({error.strerror}).") from None
    if found not in accepted:
        raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")


def open_checkpoint(path: Path, *, model_only: bool = False) -> Checkpoint:
    """Verify a checkpoint and read its state. With `model_only`, it need not be fit for a resume."""
    version = _read(path, STATE).get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:  # before the checksums, which a later format may change
        raise InputError(
            f"{path} has the newer format {version}; this release reads up to {FORMAT_VERSION}. Upgrade grpo."
        )
    verify(path, model_only=model_only)
    return read_checkpoint(path)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the state of a checkpoint that is known to be whole."""
    content = migrate.upgraded_state(_read(path, STATE), path.parent)
    record = RunRecord(**{field.name: content[field.name] for field in fields(RunRecord) if field.name in content})
    return Checkpoint(
        path=path,
        state=_parse_state(content["progress"]),
        record=record,
        version=content["format_version"],
        logged=content["logged"],
        is_rolling=content["rolling"],
        signature=content["signature"],
    )


def is_rolling(path: Path) -> bool:
    try:
        return _read(path, STATE).get("rolling") is True
    except Damaged:
        return False


def newest_whole(folder: Path) -> tuple[Checkpoint | None, list[str]]:
    """Return the newest undamaged checkpoint, and what is wrong with each newer one."""
    problems: list[str] = []
    for path in reversed(list_checkpoints(folder)):
        try:
            return open_checkpoint(path), problems
        except Damaged as damage:
            problems.append(str(damage))
    if problems:
        raise InputError("\n".join([*problems, "No whole checkpoint is left. Start anew in another output_dir."]))
    return None, []


def write_origin(folder: Path, origin: Origin) -> None:
    (folder / ORIGIN).write_text(to_json(asdict(origin), indent=1), encoding="utf-8")


def read_origin(folder: Path) -> Origin | None:
    """Return what a final model records of its origin, or None if that record is missing or unreadable."""
    try:
        return Origin(**_read(folder, ORIGIN))
    except (Damaged, TypeError):
        return None


def is_later(name: str, other: str) -> bool:
    """Return whether the first of two checkpoints comes after the second, by their names."""
    return (position(Path(name)) or (0, 0)) > (position(Path(other)) or (0, 0))


def locate(name: str) -> str:
    """Resolve a run folder to its final model or, if that is missing or stale, to its newest checkpoint."""
    path = Path(name).expanduser()
    checkpoints = list_checkpoints(path)
    if (path / "final").is_dir() and not (checkpoints and _is_final_stale(path, checkpoints)):
        return str(path / "final")
    if checkpoints:
        verify(checkpoints[-1], f"Name another checkpoint or model in {path} as the model.", model_only=True)
        return str(checkpoints[-1])
    if (path / CHECKSUMS).exists():
        verify(path, "Restore that file, or name another model.", model_only=True)
    return str(path) if path.exists() else name


def _is_final_stale(run: Path, checkpoints: list[Path]) -> bool:
    """Return whether the run has saved a later step since it wrote its final model."""
    origin = read_origin(run / "final")
    if origin:
        return is_later(checkpoints[-1].name, origin.written_after)
    if (run / "final" / ORIGIN).exists():
        raise Damaged(f"{run / 'final' / ORIGIN} is damaged. Name final/ itself as the model, or a checkpoint.")
    try:
        newest = read_checkpoint(checkpoints[-1])
        best_step = best_saved_step(newest.state, checkpoints)
        return migrate.is_final_stale(newest.path, newest.state.step, best_step, newest.record.recipe)
    except (Damaged, SafetensorError, KeyError, TypeError):
        raise Damaged(
            f"{run / 'final'} does not record its step, and it or {checkpoints[-1].name} is damaged, so they cannot be "
            "compared. Name the one that you want as the model."
        ) from None


def starting_model(name: str) -> str:
    """Resolve a run folder as `locate` does, unless a model has been saved into the folder itself."""
    is_model = any(Path(name, file).is_file() for file in ("config.json", "adapter_config.json"))
    return name if is_model else locate(name)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _not_shared(path: Path) -> InputError:
    return InputError(
        f"You may not read {path}. A run keeps its settings and weights for their owner, who can share them with "
        f"`chmod -R go+r {path.parent.parent}`."
    )


def _read(folder: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads((folder / name).read_text(encoding="utf-8"))
    except PermissionError:
        raise _not_shared(folder / name) from None
    except (OSError, ValueError):
        content = None
    if not content or not isinstance(content, dict):
        raise Damaged(f"{folder} is damaged: {name} is missing or unreadable.")
    return content
