"""Log metrics to TensorBoard, Weights & Biases, Trackio, MLflow and SwanLab. A failure in one never ends a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo.config.public import public_settings
from grpo.config.recipe import RunConfig
from grpo.console import Console
from grpo.errors import first_line
from grpo.hub import refuse_if_public
from grpo.reporting.callback import Callback, RunInfo
from grpo.types import StepResult

SECRET_VARIABLES = ("WANDB_API_KEY",)
TRACKIO_METADATA = ("_Username", "_Created", "_Group")


class TensorBoard:
    def __init__(self, config: RunConfig, settings: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # After a resume, `purge_step` hides the steps that are about to be taken again.
        self.writer = SummaryWriter(Path(config.output_dir) / "tensorboard", purge_step=step + 1 if step else None)

    def log(self, metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self, *, has_failed: bool) -> None:
        self.writer.close()


class WeightsAndBiases:
    """Logs to W&B. The key, the project and the mode come from `wandb login` and W&B's environment variables."""

    def __init__(self, config: RunConfig, settings: dict[str, Any], step: int) -> None:
        import wandb

        self.is_the_scripts = wandb.run is not None  # which then also finishes it
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        if not is_offline and not wandb.login(prompt=False, verify=False):  # `init` would stop and ask for a key
            raise LookupError("run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
        name, project = _run_name(config), os.environ.get("WANDB_PROJECT", "grpo")
        # W&B's own metadata would hold the command line with any `args`, the machine's name, and paths on it.
        options = wandb.Settings(
            silent=True, console="off", x_disable_meta=True, disable_git=True, save_code=False, host="-",
            x_save_requirements=False,
        )  # fmt: skip
        self.run = wandb.run or wandb.init(
            project=project, name=name, group=name, dir=config.output_dir, config=settings, settings=options
        )
        for pattern in ("train/*", "eval/*"):
            self.run.define_metric(pattern, step_metric="global_step")

    def log(self, metrics: dict[str, float], step: int) -> None:
        # With `step=`, W&B would hold a row back until the next step, or else drop the evaluation that follows it.
        self.run.log(metrics | {"global_step": step})

    def close(self, *, has_failed: bool) -> None:
        if not self.is_the_scripts:
            self.run.finish(exit_code=int(has_failed))


class Trackio:
    def __init__(self, config: RunConfig, settings: dict[str, Any], step: int) -> None:
        import trackio

        space = config.trackio_space_id or os.environ.get("TRACKIO_SPACE_ID")
        if space and config.hub_private_repo:
            refuse_if_public(space, "space")
        self.run = trackio.init(
            project=config.project, name=_run_name(config), space_id=config.trackio_space_id,
            private=config.hub_private_repo is not False, config=settings,
            resume="allow" if step else "never", embed=False,
        )  # fmt: skip
        # Trackio adds the command line, with any `args`, and the user's files. It sends them with the first metrics.
        for key in [key for key in self.run.config if key.startswith("_") and key not in TRACKIO_METADATA]:
            del self.run.config[key]

    def log(self, metrics: dict[str, float], step: int) -> None:
        self.run.log(metrics, step=step)

    def close(self, *, has_failed: bool) -> None:
        self.run.finish()


def _run_name(config: RunConfig) -> str:
    return config.run_name or Path(config.output_dir).name


KINDS = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "trackio": Trackio}


class Trackers(Callback):
    def __init__(self, console: Console, recipe: dict[str, Any]) -> None:
        self.console = console
        self.settings = public_settings(recipe)
        self.active: dict[str, Any] = {}

    def on_start(self, info: RunInfo) -> None:
        for name in info.config.report_to:
            with self._guarded(name):
                self.active[name] = KINDS[name](info.config, self.settings, info.step)

    def on_step_end(self, result: StepResult) -> None:
        self._log("train", result)

    def on_evaluate(self, result: StepResult) -> None:
        self._log("eval", result)

    def on_end(self, final: Path | None) -> None:
        for name, tracker in list(self.active.items()):
            with self._guarded(name):
                tracker.close(has_failed=final is None)

    def _log(self, prefix: str, result: StepResult) -> None:
        metrics = {f"{prefix}/{key}": float(value) for key, value in result.metrics.items() if value is not None}
        for name, tracker in list(self.active.items()):
            with self._guarded(name):
                tracker.log(metrics, result.step)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.active.pop(name, None)
            cause = f"install the `{name}` extra" if isinstance(error, ImportError) else first_line(error)
            for key in filter(None, map(os.environ.get, SECRET_VARIABLES)):
                cause = cause.replace(key, "***")
            self.console.warn(f"report_to {name} failed and is turned off ({cause}). metrics.jsonl holds every figure.")
