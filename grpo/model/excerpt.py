"""Run a model with one block of each kind, so that a check takes the same time and memory at any depth.

    blocks of a hybrid    linear  linear  linear  full  linear  linear  linear  full
    its excerpt           linear  -       -       full  -       -       -       -

A block that is left out passes its input on, and needs none of its weights.
"""

import re
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from torch import nn

from grpo.model.forwards import Forwards, replace_forwards
from grpo.model.language_model import LanguageModel
from grpo.model.vision.towers import tower_weights

POSITION = re.compile(r"layer_(idx|id|index|num|number)$")  # attributes in which blocks of one kind may differ


@dataclass(frozen=True)
class Excerpt:
    """A model, and the blocks to leave out of it. `Excerpt(model)` leaves out none."""

    model: LanguageModel
    left_out: dict[nn.Module, nn.Module] = field(default_factory=dict)  # maps a block to the kept block of its kind

    @classmethod
    def of(cls, model: LanguageModel) -> Self:
        """Keep the first block of each kind. If all are of one kind, keep the last block too."""
        blocks = list(model.blocks.values())
        first_by_kind: dict[Hashable, nn.Module] = {}
        first_like = {}
        for block, window in zip(blocks, model.windows, strict=True):
            first_like[block] = first_by_kind.setdefault((window, _kind(block)), block)
        kept = set(first_by_kind.values())
        if len(first_by_kind) == 1:
            kept.add(blocks[-1])
        return cls(model, {block: first for block, first in first_like.items() if block not in kept})

    @property
    def weights(self) -> list[nn.Parameter]:
        """The weights that text passes through: those of the kept blocks, the embeddings and the output layer."""
        kept = [block for block in self.model.blocks.values() if block not in self.left_out]
        unused = {id(weight) for block in self.left_out for weight in block.parameters()}
        unused -= {id(weight) for block in kept for weight in block.parameters()}  # blocks may share weights
        unused |= {id(weight) for weight in tower_weights(self.model.lm).values()}
        return [weight for weight in self.model.parameters() if id(weight) not in unused]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Leave the other blocks out of every forward pass in this context."""
        outputs: dict[nn.Module, Any] = {}

        def record(block: nn.Module, _inputs: Any, output: Any) -> None:
            outputs[block] = output

        def pass_on(like: nn.Module, *args: Any, **kwargs: Any) -> Any:
            """Return the input, in the form in which the kept block `like` has returned its output."""
            hidden = args[0] if args else kwargs["hidden_states"]
            return (hidden, *outputs[like][1:]) if isinstance(outputs[like], tuple | list) else hidden

        with ExitStack() as undo:
            for kept in set(self.left_out.values()):
                undo.enter_context(kept.register_forward_hook(record))
            forwards: Forwards = {block: partial(pass_on, like) for block, like in self.left_out.items()}
            undo.enter_context(replace_forwards(forwards))
            yield


def _kind(block: nn.Module) -> Hashable:
    """Describe a block by its modules' classes and options, and by its weights' shapes."""
    options = [
        (name, key, value)
        for name, module in block.named_modules()
        for key, value in [("class", type(module)), *vars(module).items()]
        if isinstance(value, type | int | str | None) and not key.startswith("_") and not POSITION.search(key)
    ]
    return *options, *(weight.shape for weight in block.parameters())
