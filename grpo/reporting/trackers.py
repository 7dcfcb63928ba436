"""Log metrics to TensorBoard, Weights & Biases, Trackio, MLflow and SwanLab. A failure in one never ends a run.

A tracker gets the metrics and the shareable settings, and nothing else. Most of these libraries also collect the
command line, paths or the host's name, so each class turns that off. To add a tracker, write a class with the
methods of `Tracker`, and name it in `TRACKERS` and in the type of `report_to`.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import xxhash

from grpo.config.public import public_settings
from grpo.config.recipe import RunConfig
from grpo.console import Console
from grpo.errors import first_line
from grpo.hub import refuse_if_public
from grpo.reporting.callback import Callback, RunInfo
from grpo.types import StepResult

SECRET_VARIABLES = ("WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD", "SWANLAB_API_KEY")
PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)")
TRACKIO_METADATA = ("_Username", "_Created", "_Group")
SWANLAB_PROBES = ("hardware", "runtime", "requirements", "conda", "git", "swanlab", "monitor")
MAX_NAME_LENGTH = 250  # MLflow's limit, which is the lowest
MAX_MLFLOW_PARAM_LENGTH = 6000
# MLflow takes few characters, and no name that changes when it is normalised as a path. The colon is kept for `=`.
REFUSED_BY_MLFLOW = re.compile(r"[^\w./ =-]|/(?=\.{0,2}(?:/|\Z))")
# SwanLab drops a name with a control character, and strips the end of any other.
REFUSED_BY_SWANLAB = re.compile(r"[\x00-\x1f\x7f]|[ ./]\Z")


class Tracker(Protocol):
    """One run in a tracking service. It is made from the config, the shareable settings and the finished steps."""

    def log(self, metrics: dict[str, float], step: int) -> None: ...

    def close(self, *, has_failed: bool) -> None: ...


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

        self.owns_run = wandb.run is None  # a script that has opened a run also finishes it
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        if not is_offline and not wandb.login(prompt=False, verify=False):  # `init` would stop and ask for a key
            raise LookupError("run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
        name = _run_name(config)
        project = os.environ.get("WANDB_PROJECT", "grpo")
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
        if self.owns_run:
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
        # Trackio adds the command line, with any `args`, and the user's files. Both go out with the first metrics.
        for key in [key for key in self.run.config if key.startswith("_") and key not in TRACKIO_METADATA]:
            del self.run.config[key]

    def log(self, metrics: dict[str, float], step: int) -> None:
        self.run.log(metrics, step=step)

    def close(self, *, has_failed: bool) -> None:
        self.run.finish()


class MLflow:
    """Logs to MLflow. The store, the experiment and any tags come from MLflow's environment variables."""

    def __init__(self, config: RunConfig, settings: dict[str, Any], step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self.mlflow = mlflow
        self.client = mlflow.MlflowClient()
        is_nested = os.environ.get("MLFLOW_NESTED_RUN", "").lower() in ("1", "true", "yes", "on")
        scripts_run = mlflow.active_run()
        self.owns_run = scripts_run is None or is_nested
        tags = json.loads(os.environ.get("MLFLOW_TAGS") or "{}")
        if self.owns_run:
            run_id = os.environ.get("MLFLOW_RUN_ID") or self._create_run(_run_name(config), parent=scripts_run)
            mlflow.start_run(run_id, nested=is_nested)  # the active run, to which the user's callbacks can log too
        self.run_id = mlflow.active_run().info.run_id

        # MLflow refuses a new value for a parameter, so a run that is continued keeps its first ones.
        logged = self.client.get_run(self.run_id).data.params
        params = {key: str(value)[:MAX_MLFLOW_PARAM_LENGTH] for key, value in settings.items() if key not in logged}
        mlflow.log_params(params)
        mlflow.set_tags(tags)

    def log(self, metrics: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        entries = [self.mlflow.entities.Metric(mlflow_name(name), value, now, step) for name, value in metrics.items()]
        self.client.log_batch(self.run_id, entries)

    def close(self, *, has_failed: bool) -> None:
        if not self.owns_run:
            return
        status = "FAILED" if has_failed else "FINISHED"
        active = self.mlflow.active_run()
        if active and active.info.run_id == self.run_id:
            self.mlflow.end_run(status)
        else:  # a user's callback has ended the run, or has opened another
            self.client.set_terminated(self.run_id, status)

    def _create_run(self, name: str, parent: Any) -> str:
        """Create a run and return its id. `start_run` would tag it with the user, the script and the git remote."""
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")  # a script's `set_experiment` sets this variable
        if parent:
            experiment_id = parent.info.experiment_id
        elif os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            experiment_id = self.mlflow.set_experiment(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id
        tags = {"mlflow.parentRunId": parent.info.run_id} if parent else {}
        return self.client.create_run(experiment_id, tags=tags, run_name=name).info.run_id


class SwanLab:
    """Logs to SwanLab. The key, the project and the mode come from `swanlab login` and SwanLab's variables."""

    def __init__(self, config: RunConfig, settings: dict[str, Any], step: int) -> None:
        # transformers documents SWANLAB_PROJECT, but SwanLab itself parses that variable as JSON, and fails.
        with _hidden_variable("SWANLAB_PROJECT") as project:
            import swanlab

            self.owns_run = not swanlab.has_run()
            if self.owns_run:
                with _keeping_error_handlers():
                    self._start_run(config, project, step)
        self.run = swanlab.get_run()
        self.run.config.update(settings)

    def log(self, metrics: dict[str, float], step: int) -> None:
        self.run.log({swanlab_name(name): value for name, value in metrics.items()}, step=step)

    def close(self, *, has_failed: bool) -> None:
        if not self.owns_run:
            return
        if has_failed:
            self.run.finish(state="crashed", error="An error or a signal ended the run.")
        else:
            self.run.finish()

    def _start_run(self, config: RunConfig, project: str | None, step: int) -> None:
        import swanlab

        options = swanlab.Settings(
            interactive=False, probe=dict.fromkeys(SWANLAB_PROBES, False), terminal={"proxy_type": "none"}
        )
        name = config.run_name or options.experiment.name or _run_name(config)
        has_log_dir = os.environ.get("SWANLAB_LOG_DIR") or os.environ.get("SWANLAB_LOGDIR")
        continues_a_run = step and options.run.id and "SWANLAB_RESUME" not in os.environ
        swanlab.init(
            project=project or options.project.name or "grpo",  # SwanLab's default is the working folder's name
            name=name,
            group=options.experiment.group or name,
            log_dir=None if has_log_dir else str(Path(config.output_dir) / "swanlog"),
            resume="allow" if continues_a_run else None,
            settings=options,
        )


TRACKERS: dict[str, Callable[[RunConfig, dict[str, Any], int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "trackio": Trackio,
    "mlflow": MLflow,
    "swanlab": SwanLab,
}


class Trackers(Callback):
    """Logs to each tracker in `report_to`. One that raises is turned off, with a warning."""

    def __init__(self, console: Console, recipe: dict[str, Any]) -> None:
        self.console = console
        self.settings = public_settings(recipe)
        self.active: dict[str, Tracker] = {}

    def on_start(self, info: RunInfo) -> None:
        for name in info.config.report_to:
            with self._guarded(name):
                self.active[name] = TRACKERS[name](info.config, self.settings, info.step)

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
            cause = f"install the `{name}` extra" if isinstance(error, ImportError) else _without_secrets(error)
            self.console.warn(f"report_to {name} failed and is turned off ({cause}). metrics.jsonl holds every figure.")


def mlflow_name(name: str) -> str:
    """Return a metric's name in MLflow, such as `train/task:sql/reward` for `train/task=sql/reward`."""
    # MLflow's file store keeps a metric at the path of its name, so no metric can also be the folder of others.
    name = re.sub(r"^(\w+/(?:seconds|reward_std))/", r"\1.", name)
    return _accepted_name(name, REFUSED_BY_MLFLOW).replace("=", ":")


def swanlab_name(name: str) -> str:
    return _accepted_name(name, REFUSED_BY_SWANLAB)


def _accepted_name(name: str, refused: re.Pattern[str]) -> str:
    """Replace what a tracker refuses in a name. A changed name ends in a hash, so that no two names become one."""
    accepted = refused.sub("_", name)
    if accepted == name and len(name) <= MAX_NAME_LENGTH:
        return name
    suffix = "-" + xxhash.xxh32_hexdigest(ascii(name).encode())
    return accepted[: MAX_NAME_LENGTH - len(suffix)] + suffix


def _run_name(config: RunConfig) -> str:
    return config.run_name or Path(config.output_dir).name


def _without_secrets(error: Exception) -> str:
    message = PASSWORD_IN_URL.sub("***", first_line(error))
    for variable in SECRET_VARIABLES:
        if os.environ.get(variable):
            message = message.replace(os.environ[variable], "***")
    return message


@contextmanager
def _hidden_variable(name: str) -> Iterator[str | None]:
    """Take a variable out of the environment for the duration of the block, and yield its value."""
    value = os.environ.pop(name, None)
    try:
        yield value
    finally:
        if value is not None:
            os.environ[name] = value


@contextmanager
def _keeping_error_handlers() -> Iterator[None]:
    """Undo SwanLab's handlers for Ctrl-C and uncaught errors, which end its run early and upload the traceback."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    on_error = sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = on_error
        if signal.getsignal(signal.SIGINT) != on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)
