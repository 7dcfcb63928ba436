"""What a model's config says about the parts that the fast paths compute themselves. grpo/fast_paths checks each."""

from typing import Any, NamedTuple

from torch import Tensor


class LogitTransform(NamedTuple):
    """The transform of a model's logits after its output layer: `softcap * tanh(scale * logits / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def softcap_slope(self, transformed: Tensor) -> Tensor | None:
        """Return the soft cap's derivative, given the result of `apply_`."""
        return 1 - (transformed / self.softcap) ** 2 if self.softcap else None

    def at_temperature(self, temperature: float) -> "LogitTransform":
        softcap = self.softcap / temperature if self.softcap else None
        return LogitTransform(self.scale / temperature, softcap)


def logit_transform(config: Any) -> LogitTransform:
    multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1.0
    scale = multiplier / (getattr(config, "logits_scaling", None) or 1.0)
    for key in ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"):
        softcap = getattr(config, key, None)
        if softcap:
            return LogitTransform(scale, softcap)
    return LogitTransform(scale)


def layer_windows(config: Any, layers: int) -> list[int | None]:
    """Return each layer's sliding window: how many tokens a query sees, its own included, or None for all."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]


def attention_chunk(config: Any) -> int | None:
    """Return the chunk size of Llama 4's chunked attention, which the fast paths do not compute."""
    kinds = getattr(config, "layer_types", None) or ["chunked_attention"]
    return getattr(config, "attention_chunk_size", None) if "chunked_attention" in kinds else None


def has_attention(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None) or ["attention"]
    return any(kind == "hybrid" or ("attention" in kind and "linear" not in kind) for kind in kinds)


def short_rope_length(config: Any) -> int | None:
    """Return `longrope`'s limit. One longer sequence gives its whole batch different rotary frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
