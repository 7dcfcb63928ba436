"""The run folder: who may write to it, what may be replaced in it, and its logs."""

import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grpo.checkpoint import migrate
from grpo.checkpoint.authorship import has_run_recipe, holds_only_listed_files, is_ours, signed_recipe
from grpo.checkpoint.best_step import best_checkpoint
from grpo.checkpoint.format import (
    CHECKSUMS,
    STATE,
    Checkpoint,
    best_saved_step,
    checkpoint_name,
    is_later,
    is_rolling,
    list_checkpoints,
    read_origin,
)
from grpo.checkpoint.rollout_files import HELD_OUT, TOKENIZER, TRAINING, RolloutFiles
from grpo.checkpoint.thumbnails import Thumbnails
from grpo.console import Console
from grpo.errors import InputError
from grpo.files import (
    START_ADAPTER,
    START_MODEL,
    UNFINISHED,
    create_private,
    publish_folder,
    remove,
    sync,
    to_json,
    write_text,
    writing,
)
from grpo.types import TrainState

EVAL_LOGS = ("eval.jsonl", "eval_samples.jsonl", "eval_rewards.jsonl")
LOGS = ("metrics.jsonl", "samples.jsonl", "set_aside.jsonl", *EVAL_LOGS, "warm_start.jsonl", "verdict.jsonl")
OUTPUTS = (
    "final", "adapter", "reference", "recipe.yaml", "ds_config.json", "report.html", "diagnosis.json", TOKENIZER, *LOGS,
)  # fmt: skip


class RunFolder:
    """A run's output folder, used by rank 0 only. It removes or replaces only what the trainer provably wrote."""

    def __init__(self, path: Path, console: Console) -> None:
        self.path = path
        self.console = console
        self._aside: Path | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder and clear unfinished writes. The operating system frees the lock however the process ends."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Stop it, or choose another output_dir.") from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as output_dir: {error.strerror}. Choose another.") from None
        try:
            for leftover in self.path.glob(UNFINISHED + "*"):
                if leftover.is_dir():
                    shutil.rmtree(leftover)
                else:
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def refuse_if_used(self, *, restartable: bool) -> None:
        """Raise if the folder was used. With `restartable`, a run that died before its first checkpoint is ignored."""
        checkpoints = list_checkpoints(self.path)
        if any((path / STATE).exists() or (path / CHECKSUMS).exists() for path in checkpoints):
            raise InputError(f"{self.path} holds a run. Go on with it with --resume, or choose another output_dir.")
        used = [name for name in OUTPUTS if os.path.lexists(self.path / name)]
        used += [name for name in (TRAINING, HELD_OUT) if RolloutFiles(self.path / name).by_first_step()]
        if checkpoints or (used and not has_run_recipe(self.path)):
            raise self._not_ours(checkpoints[0].name if checkpoints else used[0])
        if "final" in used or (used and not restartable):
            restart = "" if "final" in used else ", or start it again with `--resume auto`"
            raise InputError(
                f"{self.path} holds a run ({used[0]}) with nothing to --resume. Choose another output_dir{restart}."
            )

    def make_room(self, name: str) -> Path:
        """Return the path of an output, ready to be replaced. A user's file or folder there is moved aside."""
        path = self.path / name
        if os.path.lexists(path) and not is_ours(path):
            self._move_aside(path, ", since the trainer cannot show that it wrote all of it")
        return path

    def make_room_for_model(self, name: str) -> None:
        """Do as `make_room`, and also move aside a final/ that does not record its origin."""
        path = self.make_room(name)
        if name == "final" and path.exists() and read_origin(path) is None:
            self._move_aside(path, migrate.WHY_KEEP_FINAL)

    def write(self, name: str, text: str) -> None:
        write_text(self.make_room(name), text)

    def write_settings(self, recipe: dict[str, Any], ds_config: dict[str, Any]) -> None:
        ds_text = to_json(ds_config, indent=2)
        ds_path = self.path / "ds_config.json"
        if not ds_path.is_file() or ds_path.read_bytes() != ds_text.encode():
            self.make_room(ds_path.name)  # first, since the old recipe holds its checksum
        write_text(self.make_room("recipe.yaml"), signed_recipe(recipe, ds_text), is_private=True)
        write_text(ds_path, ds_text)

    def refuse_foreign_logs(self) -> None:
        """Raise if a user's file has a log's name. It may be the run's data, so it cannot be moved aside."""
        for log in _logs_in(self.path):
            if not is_ours(log.resolve()):
                raise self._not_ours(log.name)

    def adopt(self, checkpoint: Checkpoint, state: TrainState, model: Path) -> None:
        """Copy in all that the run needs from the different folder in which its checkpoint lies."""
        source = checkpoint.path.parent
        folders = [source / "reference"] if state.warm_step else []
        if model in (source / START_MODEL, source / START_ADAPTER):
            folders += sorted({source / START_MODEL, model})
        best = checkpoint.path if state.best_step() == state.step else best_checkpoint(state, source)
        if best:  # the resumed checkpoint comes first, or a resume after a crash would go back to the best step
            folders += dict.fromkeys([checkpoint.path, best])
        with writing(self.path):
            for log in filter(is_ours, _logs_in(source)):
                shutil.copyfile(log, self.path / log.name)
            for name in (TRAINING, HELD_OUT):
                RolloutFiles(source / name).copy_to(self.path / name, checkpoint.state.step)
            Thumbnails(source).copy_to(self.path)
            for folder in filter(Path.exists, folders):
                self._copy_in(folder, checkpoint_name(state) if folder == checkpoint.path else folder.name)

    def rewind(self, state: TrainState) -> None:
        """Undo what came after `state`. Later checkpoints, and the models made from them, are moved aside."""
        resumed = checkpoint_name(state)
        later = [path for path in list_checkpoints(self.path) if is_later(path.name, resumed)]
        outdated = ["final", "adapter", "reference"] if state.in_warm_start else ["final", "adapter"]
        origin = read_origin(self.path / "final")
        if later or (origin and is_later(origin.written_after, resumed)):
            for path in [*(self.path / name for name in outdated), *reversed(later)]:
                if path.exists():
                    self._move_aside(path)
        last_steps = {"warm_start.jsonl": state.warm_step} | dict.fromkeys(EVAL_LOGS, state.evaluated_step)
        with writing(self.path):
            for log in _logs_in(self.path):
                _truncate_log(log, last_steps.get(log.name, state.step), state.warm_step)
            RolloutFiles(self.path / TRAINING).cut_after(state.step)
            RolloutFiles(self.path / HELD_OUT).cut_after(state.evaluated_step)
            remove(self.make_room("diagnosis.json"))

    def prune(self, limit: int | None, state: TrainState) -> None:
        """Remove outdated rolling checkpoints. Of the others keep the newest, the best, then the next newest."""
        needed = (checkpoint_name(state), f"checkpoint-{state.best_step()}")
        paths = []
        for path in filter(holds_only_listed_files, list_checkpoints(self.path)):
            if not is_rolling(path):
                paths.append(path)
            elif path.name not in needed:
                remove(path)
        if not limit or not paths:
            return
        kept = {paths[-1], self.path / f"checkpoint-{best_saved_step(state, paths)}"}.intersection(paths)
        for path in reversed(paths):
            if len(kept) < limit:
                kept.add(path)
            elif path not in kept:
                remove(path)

    def append(self, name: str, records: list[dict[str, Any]]) -> None:
        if not records:
            return
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8", errors="replace") as file:
            file.writelines(map(to_json, records))

    def sync_logs(self) -> None:
        for log in _logs_in(self.path):
            sync(log)

    def _copy_in(self, folder: Path, name: str) -> None:
        draft = self.path / f"{UNFINISHED}{name}"
        shutil.copytree(folder, draft, copy_function=_copy_keeping_privacy)
        publish_folder(draft, self.make_room(name))

    def _move_aside(self, path: Path, reason: str = "") -> None:
        with writing(path):
            if self._aside is None or os.path.lexists(self._aside / path.name):
                candidates = (self.path / f"superseded-{number}" for number in count(1))
                self._aside = next(aside for aside in candidates if not aside.exists())
                self._aside.mkdir()
            path.rename(self._aside / path.name)
        self.console.say(f"{path.name} was moved to {self._aside.name}/{reason}.")

    def _not_ours(self, name: str) -> InputError:
        return InputError(
            f"{self.path / name} was not written by this trainer, which needs that name. "
            "Move it, or choose another output_dir."
        )


def _copy_keeping_privacy(source: str, destination: str) -> None:
    """Copy a file's content. Its mode is not copied, since the source may be read-only."""
    is_private = not os.stat(source).st_mode & (stat.S_IRGRP | stat.S_IROTH)
    if is_private or Path(source).name == STATE:  # the state holds the settings, whatever the source's mode
        create_private(Path(destination))
    shutil.copyfile(source, destination)


def _logs_in(folder: Path) -> list[Path]:
    return [folder / name for name in LOGS if (folder / name).exists()]


def _truncate_log(path: Path, last_step: int, last_warm_step: int) -> None:
    """Truncate the log before the first line of a later step, or before a last line that a crash left unfinished."""
    with path.open("r+b") as file:
        end = 0
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                line = {}
            if line.get("step", -1) > last_step or line.get("warm_step", 0) > last_warm_step or text[-1:] != b"\n":
                break
            end += len(text)
        file.truncate(end)
