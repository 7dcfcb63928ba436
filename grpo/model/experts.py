"""Mixtures of experts: loading them for ZeRO-3, and recording how they route tokens for the auxiliary loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpo.errors import InputError
from grpo.runtime.world import World


def is_fused_experts(module: nn.Module, weight: Tensor) -> bool:
    return weight.dim() == 3 and len(weight) == getattr(module, "num_experts", None)


@contextmanager
def dealing_out_experts(world: World) -> Iterator[None]:
    """Keep only this rank's share of the experts of a model that loads in this context.

    Most weights stay memory-mapped, so a machine's ranks share them. But transformers fuses each layer's experts into
    new tensors, of which each rank would have a whole copy in host memory. So the layers are dealt out: one rank holds
    a layer's experts, and sends them to the others when ZeRO-3 shards that layer. Until then, the others have only the
    first expert, repeated by a view.
    """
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


def aux_loss_coef(asked: float | str, lm: Any) -> float:
    """Return the weight of the auxiliary loss, given the setting and the model, which needs no weights."""
    has_routers = _returns_router_logits(lm)
    if asked == "auto":
        if not has_routers:
            return 0.0
        return getattr(lm.config.get_text_config(), "router_aux_loss_coef", None) or 0.0
    if asked and not has_routers:
        raise InputError(f"router_aux_loss_coef is {asked}, and this model returns no router logits. Set it to 0.")
    return float(asked)


def _returns_router_logits(lm: Any) -> bool:
    """Ask the layers, since a dense model may have a mixture's config, as the small Granite 4 models do."""
    decoder = lm.get_decoder()
    has_experts = any(getattr(module, "num_experts", 0) for module in decoder.modules())
    is_recorded = "router_logits" in getattr(decoder, "can_record_outputs", ())
    return has_experts and is_recorded and hasattr(lm.config.get_text_config(), "num_experts_per_tok")


class Routing:
    """Sums for each expert, over all routers and tokens. A token counts once for each sample that shares it."""

    def __init__(self, experts_per_token: int) -> None:
        self.experts_per_token = experts_per_token
        # Both sums take the shape [experts] once a router has run.
        self.choices = torch.zeros(())  # how often each expert was chosen
        self.probabilities = torch.zeros(())  # the routers' probabilities, which have a gradient
        self.tokens = 0  # the routed tokens, counted once for each router

    @contextmanager
    def recording(self, lm: Any, paths: Sequence[Sequence[int]]) -> Iterator[None]:
        """Record the forward pass in this context. `paths` has the indices of each sample's tokens in its batch."""
        indices = torch.tensor([index for path in paths for index in path], dtype=torch.long)

        def ask(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"output_router_logits": True}

        def record(_model: nn.Module, _args: Any, output: Any) -> None:
            for logits in getattr(output, "router_logits", None) or ():
                self._add(logits.flatten(0, -2), indices)

        decoder = lm.get_decoder()
        with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(record):
            yield

    def _add(self, logits: Tensor, indices: Tensor) -> None:
        uses = indices.bincount(minlength=len(logits)).to(logits.device, torch.float32)[:, None]
        probabilities = logits.float().softmax(-1)
        chosen = probabilities.topk(self.experts_per_token).indices
        is_chosen = torch.zeros_like(probabilities, requires_grad=False).scatter_(1, chosen, 1.0)
        self.choices = self.choices + (is_chosen * uses).sum(0)
        self.probabilities = self.probabilities + (probabilities * uses).sum(0)
        self.tokens += len(indices)
