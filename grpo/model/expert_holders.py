"""Load a mixture of experts for ZeRO-3 without a whole copy in each rank's host memory.

Most weights stay memory-mapped, so a machine's ranks share them. But transformers fuses each layer's experts into new
tensors. So the layers are dealt out: one rank holds a layer's experts, and sends them to the others when it is sharded.
Until then, the others have only the first expert, repeated by a view.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

import torch.distributed as dist
from torch import Tensor, nn

from grpo.runtime.world import World


def is_fused_experts(module: nn.Module, weight: Tensor) -> bool:
    return weight.dim() == 3 and len(weight) == getattr(module, "num_experts", None)


@contextmanager
def dealing_out_experts(world: World) -> Iterator[None]:
    """Keep only this rank's share of the experts of a model that loads in this context."""
    ranks = cycle(range(world.size))

    def on_register(module: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
        if weight is None or not is_fused_experts(module, weight):
            return
        if "holding_rank" not in vars(module):  # all ranks build the modules in the same order, and so agree
            vars(module)["holding_rank"] = next(ranks)
        if module.holding_rank != world.rank and not weight.is_meta:
            weight.data = weight.data[:1].clone().expand(weight.shape)

    with nn.modules.module.register_module_parameter_registration_hook(on_register):
        yield


def receive_from_holder(module: nn.Module, weight: Tensor) -> None:
    """Give a weight of this module its values on every rank, if one rank holds it. All ranks call this."""
    holder = vars(module).get("holding_rank")
    if holder is not None and is_fused_experts(module, weight):
        weight.data = weight.data.contiguous()
        dist.broadcast(weight.data, holder)
