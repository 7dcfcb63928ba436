"""The run folder: who may write to it, and its logs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grpo.checkpoint.format import Checkpoint, checkpoint_name, list_checkpoints, position
from grpo.errors import InputError
from grpo.files import UNFINISHED, read_log, remove, sync, to_json, write_text, writing
from grpo.types import TrainState

LOGS = ("metrics.jsonl", "samples.jsonl", "set_aside.jsonl", "eval.jsonl", "eval_samples.jsonl", "warm_start.jsonl")


class RunFolder:
    """Only rank 0 calls these methods."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock however the process ends."""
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
        """With `restartable`, a run that died before its first checkpoint does not count."""
        names = ["final"] if restartable else ["final", "adapter", "reference", "recipe.yaml", "ds_config.json", *LOGS]
        if list_checkpoints(self.path):
            raise InputError(f"{self.path} holds a run. Go on with it with --resume, or choose another output_dir.")
        if used := [name for name in names if (self.path / name).exists()]:
            restart = "" if "final" in used else ", or start it again with `--resume auto`"
            raise InputError(
                f"{self.path} holds a run ({used[0]}) with nothing to --resume. Choose another output_dir{restart}."
            )

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Bring along the logs and the reference of a checkpoint that lies in another folder."""
        source = checkpoint.path.parent
        with writing(self.path):
            for name in LOGS:
                if (source / name).exists():
                    shutil.copyfile(source / name, self.path / name)
            if (source / "reference").exists():
                shutil.copytree(source / "reference", self.path / "reference", dirs_exist_ok=True)

    def rewind(self, state: TrainState) -> list[str]:
        """Undo what came after a checkpoint. Later checkpoints are moved aside, not deleted; returns their names."""
        resumed = position(Path(checkpoint_name(state))) or (0, 0)
        later = [path for path in list_checkpoints(self.path) if (position(path) or resumed) > resumed]
        last_steps = {
            "warm_start.jsonl": state.warm_step,
            "eval.jsonl": state.evaluated_step,
            "eval_samples.jsonl": state.evaluated_step,
        }
        with writing(self.path):
            if later:
                aside = next(path for n in count(1) if not (path := self.path / f"superseded-{n}").exists())
                aside.mkdir()
                for path in reversed(later):
                    path.rename(aside / path.name)
                if state.in_warm_start and (self.path / "reference").exists():  # it will be written anew
                    (self.path / "reference").rename(aside / "reference")
            for name in LOGS:
                last = last_steps.get(name, state.step)
                if (path := self.path / name).exists():
                    write_text(path, "".join(to_json(line) for line in read_log(path) if line["step"] <= last))
            remove(self.path / "diagnosis.json")
        return [f"{path.name} was moved to {aside.name}/." for path in later]

    def append(self, name: str, records: list[dict[str, Any]]) -> None:
        if not records:
            return
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8", errors="replace") as file:
            file.writelines(map(to_json, records))

    def sync_logs(self) -> None:
        for name in LOGS:
            if (self.path / name).exists():
                sync(self.path / name)

    def held_out_rewards(self) -> dict[int, float]:
        return {
            line["step"]: line["reward"] for line in read_log(self.path / "eval.jsonl") if line["reward"] is not None
        }
