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
from grpo.model.packed.packing import Pack, pack_sequences
from grpo.types import Ids

# The largest norm of an error, relative to the result's norm. Half precision rounds each element by under 1%.
FLASH_TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.03}
FLASH_WINDOW = 70


def check_flash(model: LanguageModel, ids: Ids) -> None:
    """Compare flash attention with tiles, on random inputs in the shape of each kind of layer that the model has."""
    # This pack has a cut, a copied run and several blocks of keys.
    prompt = (0,) * 150
    pack = pack_sequences([prompt + (1,) * 40, prompt + (2, 2) + (3,) * 35, prompt + (2, 2) + (4,) * 9, (5,) * 20])
    checked = set()

    def compare(window: int | None, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
        shapes = tuple(tensor.shape[1:] for tensor in (queries, keys, values))
        if (window, shapes) not in checked and can_serve(model.device, queries, values, transform, window):
            checked.add((window, shapes))
            generator = torch.Generator().manual_seed(0)
            inputs = [torch.randn(len(pack.token_ids), *shape, generator=generator) for shape in shapes]
            if transform.sinks is not None:
                inputs.append(torch.randn(queries.shape[1], generator=generator))
            inputs = [tensor.to(model.device, queries.dtype).requires_grad_() for tensor in inputs]
            _compare_flash_with_tiles(pack, window, model.device, inputs)
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    mixers = [Mixer(partial(compare, window and FLASH_WINDOW), lambda _, inputs: inputs[0]) for window in model.windows]
    with torch.no_grad():
        model.run_pack(pack_sequences([ids[:1]]), mixers)


def _compare_flash_with_tiles(pack: Pack, window: int | None, device: torch.device, inputs: list[Tensor]) -> None:
    tiled = _output_and_gradients(TiledAttention(pack, window, device, recompute=False), inputs)
    flash = _output_and_gradients(FlashAttention(pack, window, device), inputs)
    for fast, simple in zip(flash, tiled, strict=True):
        error = float((fast - simple).norm() / simple.norm())
        if not error <= FLASH_TOLERANCES[inputs[0].dtype]:  # NaN too
            raise Mismatch(f"its results differ from the tiles' by {error:.2g} of their norm")


@torch.enable_grad()
def _output_and_gradients(attend: Attend, inputs: list[Tensor]) -> list[Tensor]:
    queries, keys, values, *sinks = inputs
    output = attend(queries, keys, values, ScoreTransform(queries.shape[2] ** -0.5, None, *sinks)).float()
    gradients = torch.autograd.grad(output.square().sum(), inputs)
    return [output.detach(), *(gradient.float() for gradient in gradients)]
