"""Stop a run whose script changes the trainer's settings during `train()`, since the run reads them only once."""

from collections.abc import Callable, Mapping
from typing import Any

from grpo.errors import InputError
from grpo.reporting.callback import Callback


def changed_in_training(name: str) -> InputError:
    return InputError(
        f"{name} was changed during train(), and a run reads it only at its start. Change it between two calls of "
        "train() instead: the second continues the first."
    )


class Unchanged(Callback):
    """Raises once something that the run was given differs. It comes after all other callbacks."""

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self.read = read
        self.first = _summary(read())

    def check(self, _argument: Any = None) -> None:
        now = _summary(self.read())
        for name in sorted(now.keys() | self.first.keys()):
            if now.get(name) != self.first.get(name):
                raise changed_in_training(name)

    on_start = on_warm_step_end = on_step_begin = on_step_end = on_evaluate = on_save = check  # type: ignore[assignment]


def _summary(value: Any) -> Any:
    """Copy a setting's structure. Plain values count by their text, and other objects by their identity."""
    if isinstance(value, Mapping):
        return {key: _summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_summary, value))
    return repr(value) if isinstance(value, str | int | float | None) else id(value)
