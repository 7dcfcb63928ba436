"""The base class of callbacks. docs/python.md shows how to write one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grpo.config.recipe import RunConfig
from grpo.errors import InputError, user_traceback
from grpo.specs import Spec
from grpo.types import StepResult

Request = Literal["evaluation", "save", "stop"]
REQUESTS = "_requests"  # in the instance's dict, so that a subclass need not call `__init__`, and may be frozen


@dataclass(frozen=True)
class RunInfo:
    config: RunConfig  # as resolved, with no `auto` left
    step: int  # finished GRPO steps; above 0 on a resume
    total_steps: int


class Callback:
    """The base class of callbacks. Override the hooks that you need. They run on rank 0, while the other ranks wait."""

    def on_start(self, info: RunInfo) -> None:
        """Called once the model is loaded, before any step is taken."""

    def on_warm_step_end(self, result: StepResult) -> None:
        """Called after each supervised step of the warm start. The result has no groups."""

    def on_step_begin(self, step: int) -> None:
        """Called before each GRPO step, with its number."""

    def on_step_end(self, result: StepResult) -> None:
        """Called after each GRPO step."""

    def on_evaluate(self, result: StepResult) -> None:
        """Called after each evaluation. The result's `groups` hold the greedy completions, and `sampled` the others."""

    def on_save(self, checkpoint: Path) -> None:
        """Called after a checkpoint is written."""

    def on_end(self, final: Path | None) -> None:
        """Called with the folder of the trained model, or with None if an error or a signal ended the run."""

    def request_evaluation(self) -> None:
        """Evaluate on the held-out rows when the current step is done."""
        vars(self).setdefault(REQUESTS, set()).add("evaluation")

    def request_save(self) -> None:
        """Save a checkpoint when the current step is done."""
        vars(self).setdefault(REQUESTS, set()).add("save")

    def request_stop(self) -> None:
        """Take no further step. The run saves a checkpoint and its final model, and ends without an error."""
        vars(self).setdefault(REQUESTS, set()).add("stop")


def load_callback(value: Any) -> Callback:
    """Return the callback that a spec names. A class is instantiated, with the spec's `args`."""
    spec = Spec.of(value)
    if isinstance(spec.target, str) and ":" not in spec.target:
        raise InputError(f"The callback '{spec.name}' is not built in. Remove it, or name your own as file.py:Class.")
    callback = spec.load()
    if isinstance(callback, type) and issubclass(callback, Callback):
        try:
            return callback(**spec.arguments or {})
        except (Exception, SystemExit) as error:
            raise InputError(
                f"Cannot make the callback {spec.name}. If it needs arguments, give them as `args`.\n"
                + user_traceback(error)
            ) from None
    if not isinstance(callback, Callback) or spec.arguments:
        raise InputError(
            f"The callback {spec.target!r} must be a subclass of grpo.Callback, or an instance of one without `args`."
        )
    return callback
