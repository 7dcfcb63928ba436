"""The policy term of each `loss_type`. A user's own is written in the same way; docs/extending.md shows one.

A term is a function that names the keywords it needs, out of `KEYWORDS`. Each tensor has one value for each token of a
micro-batch. It returns a tensor of that shape to minimise, or that and a dict of such tensors, whose means are logged.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from grpo.config.sections import LossConfig
from grpo.errors import InputError, LossError, suggest, user_traceback
from grpo.functions import Function, load_function
from grpo.specs import Spec

KEYWORDS = (
    "ratio", "advantages", "logprobs", "old_logprobs", "reference_logprobs", "sampler_logprobs", "entropy", "lengths",
    "config",
)  # fmt: skip
Normalizer = Literal["token", "sequence", "constant"]
Terms = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class PolicyTerm:
    name: str
    function: Callable[..., Any]
    normalizer: Normalizer = "token"
    skips_zero_advantage: bool = False  # true if a token of advantage 0 has no gradient, and so need not be run

    def __call__(self, **keywords: Any) -> Terms:
        accepted = Function(self.name, self.function).accepted(keywords)
        try:
            result = self.function(**{name: keywords[name] for name in accepted})
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise LossError(f"The loss '{self.name}' raised:\n{user_traceback(error)}") from None
        terms, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        tensors = [terms, *metrics.values()] if isinstance(metrics, dict) else [None]
        if not all(isinstance(tensor, Tensor) and tensor.shape == keywords["ratio"].shape for tensor in tensors):
            raise LossError(
                f"The loss '{self.name}' must return a tensor with one value for each token, or that and a dict of "
                "such tensors. Do not sum them: the trainer does, over all micro-batches and ranks."
            )
        if not terms.requires_grad:
            raise LossError(f"The loss '{self.name}' has no gradient. Compute it from `ratio` or `logprobs`, in torch.")
        return terms, metrics


def clipped(ratio: Tensor, advantages: Tensor, config: LossConfig) -> Terms:
    """GRPO's clipped loss, https://arxiv.org/abs/2402.03300, with DAPO's upper clip, https://arxiv.org/abs/2503.14476

    `delta` is the two-sided clip of INTELLECT-2, https://arxiv.org/abs/2505.07291
    """
    unclipped_terms = -advantages * (ratio if config.delta is None else ratio.clamp(max=config.delta))
    clipped_terms = -advantages * ratio.clamp(1 - config.epsilon, 1 + config.upper_clip)
    is_clipped = clipped_terms > unclipped_terms
    return torch.where(is_clipped, clipped_terms, unclipped_terms), {"clipped": is_clipped}


def cispo(ratio: Tensor, advantages: Tensor, logprobs: Tensor, config: LossConfig) -> Terms:
    """CISPO, from MiniMax-M1, https://arxiv.org/abs/2506.13585"""
    weights = ratio.clamp(max=config.upper_clip).detach()
    return -weights * advantages * logprobs, {"clipped": ratio > config.upper_clip}


def sapo(ratio: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
    """SAPO, https://arxiv.org/abs/2511.20347"""
    temperatures = torch.where(advantages > 0, config.sapo_temperature_pos, config.sapo_temperature_neg)
    return -advantages * (torch.sigmoid(temperatures * (ratio - 1)) * 4 / temperatures)


BUILT_IN: dict[str, tuple[Callable[..., Any], Normalizer]] = {
    "dapo": (clipped, "token"),
    "grpo": (clipped, "sequence"),
    "dr_grpo": (clipped, "constant"),
    "bnpo": (clipped, "token"),  # TRL cites no paper for it, and it is not the Beta normalisation of the paper BNPO
    "cispo": (cispo, "token"),
    "sapo": (sapo, "sequence"),
}


def load_term(config: LossConfig) -> PolicyTerm:
    """Return the term that `loss_type` names.

    A user's function may have the attributes `normalizer` and `skips_zero_advantage`, which set those fields.
    """
    spec = Spec.of(config.loss_type)
    if not config.has_own_loss:
        return PolicyTerm(spec.name, *BUILT_IN[spec.name], skips_zero_advantage=True)
    loaded = spec.load_callable()
    function = load_function(config.loss_type, KEYWORDS).call
    unknown = [name for name in Function(spec.name, function).required() if name not in KEYWORDS]
    if unknown:
        raise InputError(
            f"The loss '{spec.name}' needs '{unknown[0]}'.{suggest(unknown[0], KEYWORDS)} A loss is given "
            f"{', '.join(KEYWORDS)}. Give it anything else in `args`."
        )
    options = {
        name: getattr(holder, name)
        for holder in (loaded, function)
        for name in ("normalizer", "skips_zero_advantage")
        if hasattr(holder, name)
    }
    if options.get("normalizer", "token") not in get_args(Normalizer):
        raise InputError(f"The normalizer of the loss '{spec.name}' must be one of {', '.join(get_args(Normalizer))}.")
    return PolicyTerm(spec.name, function, **options)
