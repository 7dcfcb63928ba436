"""Record how a mixture of experts routes its tokens, for the auxiliary loss that balances its experts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from grpo.errors import InputError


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
