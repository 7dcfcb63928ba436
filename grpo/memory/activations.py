"""Count what each block saves for its backward pass, by running a few tokens through a model that has no weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.memory.target import Target
from grpo.model.language_model import LanguageModel
from grpo.model.packed.attention import ScoreTransform
from grpo.model.packed.flash_attention import can_serve
from grpo.model.packed.mixers import Mixer
from grpo.model.packed.pack_attention import (
    CPU_MASK_PAIRS,
    CPU_TILE_TOKENS,
    GPU_MASK_PAIRS,
    GPU_TILE_TOKENS,
    MAX_KEPT_COPIES,
)
from grpo.model.packed.recurrences import GatedDeltaRule, Inputs, Mamba2, Recurrence
from grpo.model.vision.towers import tower_blocks, vision_weights

TRACED_TOKENS = 4  # the whole model is traced with this many tokens, and with twice as many
SCANNED_TOKENS = 256  # the length at which a recurrence's scan is measured
KERNEL_PACKAGES = {GatedDeltaRule: "fla", Mamba2: "mamba_ssm"}


class BlockActivations(NamedTuple):
    """The bytes that one block saves for its backward pass."""

    per_token: float
    fixed: float = 0  # such as the experts' weights with an adapter folded in
    per_pair: float = 0  # for each query and key, where eager attention saves its probabilities

    def of(self, tokens: int, longest: int = 0) -> float:
        return self.fixed + (self.per_token + self.per_pair * longest) * tokens


class Activations(NamedTuple):
    blocks: list[BlockActivations]
    per_pair: float  # bytes for each query and key, in the layer whose attention is running; 0 with flash attention
    is_packed: bool


class TowerActivations(NamedTuple):
    """The bytes that a vision tower saves for each value of its input. A pixel has three values."""

    blocks: list[float]
    block_input: float = 0


def tower_activations(model: LanguageModel) -> TowerActivations:
    """Count each linear layer's input and output. A tower cannot be traced, since its forward pass needs values."""
    tower_ids = {id(weight) for weight in vision_weights(model.lm).values()}
    layers = [layer for layer in model.lm.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d)]
    weights = [layer.weight for layer in layers if id(layer.weight) in tower_ids]
    if not weights:
        return TowerActivations([])
    patch_embedding = weights[0]
    per_value = model.head.weight.dtype.itemsize / patch_embedding[0].numel()
    blocks = []
    for block in tower_blocks(model.lm):
        matrices = [weight for weight in block.parameters() if weight.dim() == 2 and id(weight) in tower_ids]
        blocks.append(per_value * sum(sum(matrix.shape) for matrix in matrices))
    return TowerActivations(blocks, per_value * len(patch_embedding))


def activations_of(model: LanguageModel, target: Target, *, is_packed: bool) -> Activations:
    activations = _traced(model, target, is_packed=is_packed)
    if activations.is_packed or model.stock_attention != "eager":
        return activations
    # The softmax is saved in fp32, and again in the model's precision.
    per_pair = getattr(model.config, "num_attention_heads", 0) * (4 + model.head.weight.dtype.itemsize % 4)
    return activations._replace(blocks=[block._replace(per_pair=per_pair) for block in activations.blocks])


def _traced(model: LanguageModel, target: Target, *, is_packed: bool) -> Activations:
    """Trace the model at two lengths, which tells the bytes for each token from those that are fixed."""
    mixing = _Mixing(target)
    try:
        short = _saved_by_block(model, mixing, TRACED_TOKENS)
        long = _saved_by_block(model, mixing, 2 * TRACED_TOKENS)
    except Exception:  # model code may fail in any way on the meta device, which has no values
        return _from_shapes(model)
    blocks = [
        BlockActivations(per_token=(at_long - at_short) / TRACED_TOKENS, fixed=2 * at_short - at_long)
        for at_short, at_long in zip(short, long, strict=True)
    ]
    return Activations(blocks, mixing.per_pair, is_packed) if mixing.was_called else _from_shapes(model)


def _from_shapes(model: LanguageModel) -> Activations:
    """Guess for a model that takes no mixers: each linear layer's input and two outputs, and two norms in fp32."""
    itemsize = model.head.weight.dtype.itemsize
    blocks = []
    for block in model.blocks.values():
        widths = sum(1.5 * max(weight.shape) for weight in block.parameters() if weight.dim() == 2)
        blocks.append(BlockActivations(8 * model.width + itemsize * widths))
    return Activations(blocks, per_pair=0, is_packed=False)


@torch.enable_grad()
def _saved_by_block(model: LanguageModel, mixing: "_Mixing", tokens: int) -> list[float]:
    token_ids = torch.zeros(1, tokens, dtype=torch.long, device=model.device)
    totals = []
    with ExitStack() as stack, _GroupedMatmulOnMeta(), model.using_packs(True), _saving(model.parameters()) as saved:
        mixing.saved = saved
        for block in model.blocks.values():
            stack.enter_context(block.register_forward_hook(lambda *_: totals.append(saved.nbytes)))
        mixers = [Mixer(mixing.attention(window), mixing.recur) for window in model.windows]
        model.hidden_states(token_ids, token_ids, mixers)
    return [total - before for before, total in zip([0, *totals], totals, strict=False)]


@dataclass
class _Saved:
    """The bytes of the tensors that autograd has saved. A storage counts once, and a weight's not at all."""

    nbytes: float = 0
    seen: dict[int, Any] = field(default_factory=dict)

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self.seen:
            self.seen[id(storage)] = storage
            self.nbytes += storage.nbytes()


@contextmanager
def _saving(weights: Iterable[Tensor]) -> Iterator[_Saved]:
    saved = _Saved(seen={id(storage): storage for storage in map(Tensor.untyped_storage, weights)})
    with torch.autograd.graph.saved_tensors_hooks(saved.add, lambda nothing: nothing):
        yield saved


class _Mixing:
    """Token mixers that compute nothing, and count what the target's real ones would save."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.saved = _Saved()
        self.was_called = False
        self.per_pair = 0.0
        self.scans: dict[object, float] = {}  # bytes per token, by the kind of recurrence and its shapes

    def attention(self, window: int | None) -> Callable[..., Tensor]:
        def attend(queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
            output = queries.new_zeros(*queries.shape[:2], values.shape[2]) + queries.sum() + keys.sum() + values.sum()
            self.was_called = True
            self.saved.add(output)
            self.saved.nbytes += queries.nbytes + keys.nbytes + values.nbytes
            if not (self.target.has_flash and can_serve(self.target.device, queries, values, transform, window)):
                self._count_tiles(queries, (keys.nbytes + values.nbytes) / len(keys), keys.shape[1], transform)
            return output

        return attend

    def _count_tiles(self, queries: Tensor, kv_bytes: float, kv_heads: int, transform: ScoreTransform) -> None:
        """Count the keys that tiled attention saves, and the masks and soft-capped scores of the layer that runs."""
        tokens, heads, _ = queries.shape
        self.saved.nbytes += (MAX_KEPT_COPIES - 1) * tokens * kv_bytes + queries.nbytes
        masks = 3 + queries.itemsize * heads / kv_heads
        keys = 3 * kv_bytes / (GPU_TILE_TOKENS if self.target.is_gpu else CPU_TILE_TOKENS)
        self.per_pair = max(self.per_pair, masks + keys + (20 * heads if transform.softcap else 0))

    def recur(self, recurrence: Recurrence, inputs: Inputs) -> Tensor:
        kind = type(recurrence), *(tensor.shape[1:] for tensor in inputs)
        if kind not in self.scans:
            self.scans[kind] = self._scan_bytes(recurrence, inputs)
        self.was_called = True
        self.saved.nbytes += len(inputs[0]) * self.scans[kind] + sum(tensor.nbytes for tensor in inputs)
        return sum((tensor.sum().to(inputs[0].dtype) for tensor in inputs), start=inputs[0])

    def _scan_bytes(self, recurrence: Any, inputs: Inputs) -> float:
        if self.target.is_gpu and find_spec(KERNEL_PACKAGES.get(type(recurrence), "causal_conv1d")):
            return 2 * sum(tensor[0].nbytes for tensor in inputs)  # the kernels recompute their chunks' states
        device = "meta" if self.target.is_gpu else "cpu"  # the length of a scan's chunks depends on the device

        def zeros(tensor: Tensor, *shape: int) -> Tensor:
            return torch.zeros(shape, dtype=tensor.dtype, device=device, requires_grad=True)

        fields = [zeros(value, *value.shape) if isinstance(value, Tensor) else value for value in recurrence]
        recurrence = recurrence._make(fields)
        row = [zeros(tensor, 1, SCANNED_TOKENS, *tensor.shape[1:]) for tensor in inputs]
        with _saving([]) as saved:
            state = recurrence.zero_state([tensor[0] for tensor in row])[None]
            recurrence.scan(row, torch.tensor([SCANNED_TOKENS], device=device), state)
        return saved.nbytes / SCANNED_TOKENS


def mask_pairs(target: Target, tokens: int, longest: int) -> int:
    """Return the most pairs of a query and a key that tiles work on at once."""
    return min(tokens * longest, GPU_MASK_PAIRS if target.is_gpu else CPU_MASK_PAIRS)


class _GroupedMatmulOnMeta(TorchDispatchMode):
    """Gives the experts' grouped matmul a result in any dtype. On the meta device, torch's own takes only bf16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._grouped_mm.default:
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return func(*args, **kwargs or {})
