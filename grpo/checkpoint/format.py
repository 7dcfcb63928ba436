"""Write, find, verify and read a checkpoint's state. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import xxhash

from grpo.errors import InputError
from grpo.files import is_log_line, read_log, to_json
from grpo.types import Cursor, NumericsState, PendingBatch, Ranking, Rollout, ScaleState, TrainState

FORMAT_VERSION = 3
STATE, PENDING, CHECKSUMS = "state.json", "pending.json", "checksums.json"


@dataclass(frozen=True)
class RunRecord:
    """What a run was started with. A resume is checked against it."""

    recipe: dict[str, Any]
    ds_config: dict[str, Any]
    data_fingerprint: str
    model_fingerprint: str
    # An older format may lack these.
    model_commit: str | None = None  # of a model from the hub
    date: str | None = None  # the one that the chat template prints
    held_out_fingerprint: str | None = None  # of the held-out rows, and of the source of the rewards that score them


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainState
    record: RunRecord


class Damaged(InputError):
    """Raised when a checkpoint's files differ from what was written."""


def checkpoint_name(state: TrainState) -> str:
    return f"checkpoint-warm-{state.warm_step}" if state.in_warm_start else f"checkpoint-{state.step}"


def write_state(folder: Path, state: TrainState, record: RunRecord) -> None:
    progress = asdict(replace(state, pending=state.pending and replace(state.pending, examples=None)))
    if pending := progress.pop("pending"):
        del pending["examples"]
        (folder / PENDING).write_text(to_json(pending), encoding="utf-8")
    progress |= progress.pop("numerics")
    progress["warming"] = progress.pop("in_warm_start")
    progress["widened"] = progress.pop("upcast_blocks")
    progress["held_out_rewards"] = progress.pop("held_out_values")
    content = {"format_version": FORMAT_VERSION, "progress": progress, **asdict(record)}
    (folder / STATE).write_text(to_json(content, indent=1), encoding="utf-8")


def _parse_state(progress: dict[str, Any]) -> TrainState:
    """Invert `write_state`. A field that an older format lacks takes its default."""
    rest = dict(progress)
    return TrainState(
        numerics=NumericsState(
            ScaleState(**rest.pop("loss_scale")), tuple(rest.pop("widened")), rest.pop("failed_steps")
        ),
        cursor=_parse_cursor(rest.pop("cursor")),
        warm_cursor=Cursor(**rest.pop("warm_cursor")),
        ranking=Ranking(**rest.pop("ranking", {})),
        held_out_values={int(step): value for step, value in rest.pop("held_out_rewards").items()},
        in_warm_start=rest.pop("warming"),
        **rest,
    )


def _parse_cursor(stored: dict[str, Any]) -> Cursor:
    postponed = {int(draw): Cursor(**origin) for draw, origin in stored.get("postponed", {}).items()}
    return replace(Cursor(**stored), postponed=postponed)


def _migrated(progress: dict[str, Any], run: Path) -> dict[str, Any]:
    """Bring the `progress` of format 1 or 2 up to date. They left the held-out rewards in the run's eval.jsonl."""
    progress, last = dict(progress), progress["evaluated_step"]
    lines = [line for line in read_log(run / "eval.jsonl") if is_log_line(line)]  # it may be the user's own data
    rewards = {line["step"]: line.get("reward") for line in lines if line["step"] <= last}
    if "best_eval_reward" in progress:  # format 2 has it. The log may be gone, or date from different rewards
        best, best_step, since = map(progress.pop, ("best_eval_reward", "best_eval_step", "evals_since_best"))
        later = {step: reward for step, reward in rewards.items() if step > best_step}
        if best is None or len(later) != since:
            later = dict.fromkeys(range(last - since + 1, last + 1))
        if best is None:
            return progress | {"held_out_rewards": later}
        worse = {step: mean for step, mean in rewards.items() if step < best_step and mean is not None and mean < best}
        rewards = worse | {best_step: best} | later
    return progress | {"held_out_rewards": rewards}


def _parse_pending(content: dict[str, Any]) -> PendingBatch:
    def rollout(stored: dict[str, Any]) -> Rollout:
        sequences = ("prompt_ids", "completion_ids", "loss_mask", "sampler_logprobs", "images")
        stored.update({key: tuple(stored.get(key, ())) for key in sequences})
        return Rollout(**stored)

    rollouts = {int(draw): list(map(rollout, group)) for draw, group in content["rollouts"].items()}
    return PendingBatch(rollouts, _parse_cursor(content["cursor"]), content["seconds"])


def position(path: Path) -> tuple[int, int] | None:
    """Return a checkpoint's sort key, which puts the warm start's first, or None if the name is no checkpoint's."""
    match = re.fullmatch(r"checkpoint-(warm-)?(\d+)", path.name)
    return match and (0 if match[1] else 1, int(match[2]))


def list_checkpoints(folder: Path) -> list[Path]:
    """List the checkpoints in the folder, oldest first."""
    found = [(key, path) for path in folder.glob("checkpoint-*") if (key := position(path))]
    return [path for _, path in sorted(found)]


def seal(folder: Path, checksums: dict[str, str] | None = None) -> None:
    """Record the checksums of the folder's files, which are computed here unless they are given."""
    checksums = checksums or {path.name: checksum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    (folder / CHECKSUMS).write_text(to_json(checksums, indent=1), encoding="utf-8")


def verify(folder: Path) -> None:
    checksums = _read(folder, CHECKSUMS)
    for name, expected in checksums.items():
        if not (folder / name).is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
        if checksum(folder / name) != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")


def open_checkpoint(path: Path) -> Checkpoint:
    content = _read(path, STATE)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:  # before the checksums, which a later format may change
        raise InputError(
            f"{path} has the newer format {version}; this release reads up to {FORMAT_VERSION}. Upgrade grpo."
        )
    verify(path)
    record = RunRecord(**{field.name: content[field.name] for field in fields(RunRecord) if field.name in content})
    progress = content["progress"] if version == FORMAT_VERSION else _migrated(content["progress"], path.parent)
    state = _parse_state(progress)
    if (path / PENDING).exists():
        state.pending = _parse_pending(_read(path, PENDING))
    return Checkpoint(path, state, record)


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


def locate(name: str) -> str:
    """Resolve a run folder to its final model or, if that is missing or stale, to its newest checkpoint."""
    path = Path(name).expanduser()
    final, checkpoints = path / "final", list_checkpoints(path)
    if final.is_dir() and all(final.stat().st_mtime >= saved.stat().st_mtime for saved in checkpoints):
        return str(final)
    if found := newest_whole(path)[0]:
        return str(found.path)
    if (path / CHECKSUMS).exists():
        verify(path)
    return str(path) if path.exists() else name


def starting_model(name: str) -> str:
    """Resolve a run folder as `locate` does, unless a model has been saved into the folder itself."""
    is_model = any(Path(name, file).is_file() for file in ("config.json", "adapter_config.json"))
    return name if is_model else locate(name)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _read(folder: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads((folder / name).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        content = None
    if not content or not isinstance(content, dict):
        raise Damaged(f"{folder} is damaged: {name} is missing or unreadable.")
    return content
