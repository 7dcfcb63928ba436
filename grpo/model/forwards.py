"""The mechanisms that replace the `forward` of a model's modules, or the weight that one reads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

Forwards = dict[nn.Module, Callable[..., Any]]


def replace_forwards(forwards: Forwards) -> ExitStack:
    """Give each module its new `forward`. In a `with`, the change is undone on exit; otherwise it lasts."""
    undo = ExitStack()
    for module, forward in forwards.items():
        if "forward" in vars(module):
            undo.callback(setattr, module, "forward", module.forward)
        else:
            undo.callback(delattr, module, "forward")
        module.forward = forward
    return undo


@contextmanager
def hiding_weight(module: nn.Module, name: str, value: Tensor) -> Iterator[None]:
    """Make the module read `value` in place of a parameter, which an instance attribute of the same name hides."""
    earlier = vars(module).get(name)
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
        if earlier is not None:
            vars(module)[name] = earlier


def is_gathered_copy(weight: Any) -> bool:
    """Return whether ZeRO-3 has gathered this weight into memory of its own. On one rank, it may be the shard."""
    return hasattr(weight, "ds_tensor") and weight.untyped_storage() is not weight.ds_tensor.untyped_storage()
