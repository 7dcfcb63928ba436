"""The errors that end a command with a message instead of a traceback."""

import difflib
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


class GrpoError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""

    exit_code = 2


class SelftestFailed(GrpoError):
    exit_code = 1


class InputError(GrpoError):
    """Bad data or settings."""


class RewardError(GrpoError):
    """A reward function raised, or returned something other than one score for each completion."""


class EpisodeError(GrpoError):
    """A user's environment failed outside a tool call."""


class LossError(GrpoError):
    """A user's loss raised, or returned something other than one value for each token."""


class StreamError(InputError):
    """A stream of rows failed, or gave a bad row, after training had begun."""


class ImageError(InputError):
    """An image cannot be read, or cannot be shown to the model. A run may meet one after it has begun."""


class CallbackError(GrpoError):
    """A user's callback raised."""


class SamplerError(GrpoError):
    """vLLM, or its server, cannot continue sampling."""


class WrongWeights(SamplerError):
    """vLLM does not hold the weights that it was sent."""

    exit_code = 3


class OutOfMemory(GrpoError):
    """A phase ran out of memory. The command that catches this adds the fix, since it knows the settings."""

    checkpoint: Path | None = None  # the last finished step, if the ranks could still save it
    shrunk: dict[str, int] | None = None  # the token budgets that the run has lowered by itself

    @property
    def phase(self) -> str:
        return self.args[0]


class ExportError(GrpoError):
    """The trained model cannot be written as the starting model was stored."""

    def __str__(self) -> str:
        return (
            f"final/ was not written: {self.args[0]}. The newest checkpoint holds the trained weights, and "
            "transformers or peft loads it. If the starting model was moved, resume with its new path as --model."
        )


class RankLost(GrpoError):
    """Another rank has died. Rank 0 may be the one, so the first survivor on each machine reports it."""

    def __init__(self, message: str, *, is_first_survivor: bool) -> None:
        super().__init__(message)
        self.is_first_survivor = is_first_survivor


@dataclass
class Diagnosis:
    """Where the first NaN or infinity appeared, and what to do about it."""

    stage: Literal["weights", "logits", "loss", "gradient"]
    module: str | None
    advice: str
    samples: list[dict[str, Any]] = field(default_factory=list)
    step: int | None = None


class NumericalStop(GrpoError):
    """Non-finite numbers that the run cannot recover from."""

    exit_code = 3

    @property
    def diagnosis(self) -> Diagnosis:
        return self.args[0]

    def __str__(self) -> str:
        found = self.diagnosis
        when = "" if found.step is None else f" at step {found.step}"
        where = f", first in {found.module}" if found.module else ""
        rows = ", ".join(dict.fromkeys(sample["row"] for sample in found.samples[:64] if "row" in sample))
        return f"Non-finite {found.stage}{when}{where}{f' (on {rows})' if rows else ''}. {found.advice}"


class Interrupted(BaseException):
    """A signal asked the run to stop. Not an Exception, so that a user's `except Exception` lets it through."""

    @property
    def exit_code(self) -> int:
        return 128 + self.args[0]


class Problems(list[str]):
    """Collects the errors in some settings, so that the user can fix them all at once."""

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def raise_if_any(self) -> None:
        if self:
            raise InputError("\n".join(self))


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known name that `name` abbreviates or is nearest to, or else nothing."""
    names = list(known)
    abbreviated = [other for other in names if _initials(other) == name.lstrip("-") and "_" in other]
    nearest = abbreviated or difflib.get_close_matches(name, names, n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def _initials(name: str) -> str:
    return "".join(word[:1] for word in name.lstrip("-").split("_"))


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type's name if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def user_traceback(error: BaseException) -> str:
    """Format the traceback of an exception in a user's code, without this package's frames above it."""
    frames = error.__traceback__
    package = str(Path(__file__).parent) + os.sep
    while frames and frames.tb_frame.f_code.co_filename.startswith(package):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
