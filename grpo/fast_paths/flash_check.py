"""Compare flash attention with tiles, on random inputs in the shape of each kind of layer that the model has."""

from functools import partial

import torch
from torch import Tensor

from grpo.fast_paths.checks import Mismatch
from grpo.model.language_model import LanguageModel
from grpo.model.packed.attention import Attend, ScoreTransform
from grpo.model.packed.flash_attention import FlashAttention, can_serve
from grpo.model.packed.mixers import Mixer
from grpo.model.packed.pack_attention import TiledAttention
from grpo.model.packed.packing import pack_sequences
from grpo.types import Ids

# Of an error's norm, relative to the result's. Half precision rounds each element by under 1%.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.03}
WINDOW = 70


def check_flash(model: LanguageModel, ids: Ids) -> None:
    """Raise unless outputs and gradients agree, on a pack that has a cut, a copied run and several blocks of keys."""
    prompt = (0,) * 150
    pack = pack_sequences([prompt + (1,) * 40, prompt + (2, 2) + (3,) * 35, prompt + (2, 2) + (4,) * 9, (5,) * 20])
    checked = set()

    def compare(window: int | None, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
        shapes = tuple(tensor.shape[1:] for tensor in (queries, keys, values))
        if (kind := (window, shapes)) not in checked and can_serve(model.device, queries, values, transform, window):
            checked.add(kind)
            generator = torch.Generator().manual_seed(0)
            inputs = [torch.randn(len(pack.token_ids), *shape, generator=generator) for shape in shapes]
            inputs += [] if transform.sinks is None else [torch.randn(queries.shape[1], generator=generator)]
            inputs = [tensor.to(model.device, queries.dtype).requires_grad_() for tensor in inputs]
            tiled = _results(TiledAttention(pack, window, model.device, recompute=False), inputs)
            for fast, simple in zip(_results(FlashAttention(pack, window, model.device), inputs), tiled, strict=True):
                if not (error := float((fast - simple).norm() / simple.norm())) <= TOLERANCES[queries.dtype]:
                    raise Mismatch(f"its results differ from the tiles' by {error:.2g} of their norm")
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    mixers = [Mixer(partial(compare, window and WINDOW), lambda _, inputs: inputs[0]) for window in model.windows]
    with torch.no_grad():
        model.run_pack(pack_sequences([ids[:1]]), mixers)


@torch.enable_grad()
def _results(attend: Attend, inputs: list[Tensor]) -> list[Tensor]:
    """Return the output, and the gradient of each input."""
    queries, keys, values, *sinks = inputs
    output = attend(queries, keys, values, ScoreTransform(queries.shape[2] ** -0.5, None, *sinks)).float()
    return [output.detach(), *(grad.float() for grad in torch.autograd.grad(output.square().sum(), inputs))]
