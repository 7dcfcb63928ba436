"""Notice what a script changes in its model or tokenizer, since a run trains a copy and not the objects."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import xxhash


class _Summary(NamedTuple):
    dtype: torch.dtype
    checksum: int
    norm: float

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Summary":
        flat = tensor.detach().cpu().contiguous().flatten()
        checksum = xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy().data)
        return cls(tensor.dtype, checksum, flat.float().norm().nan_to_num().item())

    def is_at_most_cast(self, earlier: "_Summary") -> bool:
        if self.dtype == earlier.dtype:
            return self.checksum == earlier.checksum
        return math.isclose(self.norm, earlier.norm, rel_tol=0.01, abs_tol=1e-3)


@dataclass(frozen=True)
class Snapshot:
    """Checksums of a model's tensors, and what its tokenizer and its configs hold."""

    tensors: dict[str, _Summary]
    tokenizer: str
    configs: str

    @classmethod
    def of(cls, model: Any, processing_class: Any) -> Self:
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        tensors = {name: _Summary.of(tensor) for name, tensor in model.state_dict().items()}
        generation = getattr(model, "generation_config", None)
        prompting = [tokenizer.chat_template, len(tokenizer), tokenizer.eos_token, tokenizer.bos_token]
        prompting += [getattr(generation, "eos_token_id", None), getattr(processing_class, "image_processor", None)]
        return cls(tensors, repr(prompting), repr([model.config, generation]))

    def edit_since(self, earlier: Self) -> str | None:
        """Name a change that a continued run would undo. A dtype cast does not count as an edit."""
        if self.tokenizer != earlier.tokenizer:
            return "The tokenizer, the image processor or a stop token"
        renamed = self.tensors.keys() ^ earlier.tensors.keys()
        if renamed:
            return f"The model's {min(renamed)}"
        edited = (name for name, summary in self.tensors.items() if not summary.is_at_most_cast(earlier.tensors[name]))
        return next((f"The model's {name}" for name in edited), None)
