"""Attention over a pack: by flash_attention.py where that serves, and else in tiles of equal length, with masks.

A pack is in depth-first order, so a tile's queries see only the tile itself and the ancestors of its first token.
For the pack in packing.py, in tiles of three:

    keys   A B x        A B x u y D
    A      1 . .     u  1 1 1 1 . .
    B      1 1 .     y  1 1 1 . 1 .
    x      1 1 1     D  1 . . . . 1

In a `two_way` layer, an image's tokens also see the later ones of that image. Only tiles compute that.
"""

from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grpo.model.packed.attention import KEYS_MULTIPLE, ScoreTransform, attend_tiles, round_up, score_bias
from grpo.model.packed.flash_attention import FlashAttention, can_serve
from grpo.model.packed.packing import Pack

CPU_TILE_TOKENS = 128
GPU_TILE_TOKENS = 256
# The most query-key pairs whose mask is held at once. A pack's pairs grow with the square of a sequence's length.
CPU_MASK_PAIRS = 2**22
GPU_MASK_PAIRS = 2**25
MAX_KEPT_COPIES = 3  # the most copies of each key, on average, that are kept for the backward pass
# A CPU's flash attention makes a call for each branch, which pays only if the longest sequence has this many tokens.
MIN_CPU_FLASH_TOKENS = 384


class PackAttention:
    """The `Attend` of all layers that have this `window`.

    Each call chooses between flash attention and tiles, since an upcast layer may need tiles where the others do not.
    """

    def __init__(
        self,
        pack: Pack,
        window: int | None,
        device: torch.device,
        *,
        recompute: bool,
        flash: bool,
        two_way: bool = False,
    ) -> None:
        longest = max(pack.positions) + 1
        self.pack = pack
        self.window = window if window and window < longest else None
        self.device = device
        self.recompute = recompute
        self.two_way = two_way
        self.may_flash = flash and not two_way and (device.type != "cpu" or longest >= MIN_CPU_FLASH_TOKENS)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
        if self.may_flash and can_serve(self.device, queries, values, transform, self.window):
            return self.flash(queries, keys, values, transform)
        return self.tiles(queries, keys, values, transform)

    @cached_property
    def flash(self) -> FlashAttention:
        return FlashAttention(self.pack, self.window, self.device)

    @cached_property
    def tiles(self) -> "TiledAttention":
        return TiledAttention(self.pack, self.window, self.device, recompute=self.recompute, two_way=self.two_way)


class TiledAttention:
    """An `Attend` that any device can run, in any precision.

    Each tile has a copy of its keys. With `recompute`, many such copies are recomputed in the backward pass.
    A pack with too many pairs is taken a segment of tiles at a time, and then no mask is kept either.
    """

    def __init__(
        self, pack: Pack, window: int | None, device: torch.device, *, recompute: bool, two_way: bool = False
    ) -> None:
        length = len(pack.token_ids)
        on_cpu = device.type == "cpu"
        size = CPU_TILE_TOKENS if on_cpu else min(GPU_TILE_TOKENS, round_up(length, KEYS_MULTIPLE))
        last_seen = torch.tensor(_image_ends(pack)) if two_way else torch.arange(length)
        tree = _Tree(torch.tensor(pack.positions), torch.tensor(pack.subtree_ends), last_seen, window)
        tiles = [_Call(queries, tree.keys_of(queries)) for queries in torch.arange(length).split(size)]
        pairs_per_tile = size * max(len(tile.keys) for tile in tiles)
        max_pairs = CPU_MASK_PAIRS if on_cpu else GPU_MASK_PAIRS
        per_segment = max(1, max_pairs // pairs_per_tile)
        tree = _Tree(tree.positions.to(device), tree.subtree_ends.to(device), last_seen.to(device), window)
        self.segments = [
            _TileSegment(tiles[start : start + per_segment], size, tree, keeps_masks=per_segment >= len(tiles))
            for start in range(0, len(tiles), per_segment)
        ]
        copies = sum(len(segment.key_indices) for segment in self.segments) / length
        self.recompute = (recompute and copies > MAX_KEPT_COPIES) or len(self.segments) > 1

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
        outputs = []
        for segment in self.segments:
            attend = partial(segment.attend, transform=transform)
            if self.recompute and torch.is_grad_enabled():
                attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
            outputs.append(attend(queries[segment.tokens], keys, values))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _image_ends(pack: Pack) -> list[int]:
    """Return, for each token of an image, the index of the last one in its run, and for any other token its own."""
    ends = list(range(len(pack.token_ids)))
    for index in reversed(ends[:-1]):
        if pack.token_ids[index] < 0 and pack.token_ids[index + 1] < 0:
            ends[index] = ends[index + 1]
    return ends


class _Call(NamedTuple):
    """One tile, or the B tiles of one call of the kernel, as indices in the pack."""

    queries: Tensor  # [Q] or [B, Q]
    keys: Tensor  # [K], or [B, K] padded with -1


class _Tree(NamedTuple):
    """A pack's tree as tensors, which tell the keys that each query sees."""

    positions: Tensor
    subtree_ends: Tensor
    last_seen: Tensor  # the last key that each query sees
    window: int | None

    def keys_of(self, tile: Tensor) -> Tensor:
        start = int(tile[0])
        is_ancestor = self.subtree_ends[:start] > start
        if self.window:
            is_ancestor &= self.positions[:start] > self.positions[tile].min() - self.window
        end = int(self.last_seen[tile[-1]]) + 1
        return torch.cat([is_ancestor.nonzero()[:, 0], torch.arange(start, end)])

    def visible(self, call: _Call) -> Tensor:
        queries = call.queries[:, :, None]
        keys = call.keys[:, None, :]
        visible = (keys >= 0) & (keys <= self.last_seen[queries]) & (queries < self.subtree_ends[keys])
        if self.window:
            visible &= self.positions[keys] > self.positions[queries] - self.window
        return visible


class _TileSegment:
    """Consecutive tiles. A GPU runs them in one call, each padded to the most keys. A CPU runs one at a time."""

    def __init__(self, tiles: list[_Call], size: int, tree: _Tree, *, keeps_masks: bool) -> None:
        device = tree.positions.device
        last = tiles[-1].queries
        self.tokens = slice(int(tiles[0].queries[0]), int(last[-1]) + 1)
        if device.type == "cpu":
            self.padding = 0
            self.calls = [_Call(tile.queries[None], tile.keys[None]) for tile in tiles]
        else:
            self.padding = size - len(last)
            queries = [*(tile.queries for tile in tiles[:-1]), F.pad(last, (0, self.padding), value=int(last[-1]))]
            keys = nn.utils.rnn.pad_sequence([tile.keys for tile in tiles], batch_first=True, padding_value=-1)
            keys = F.pad(keys, (0, -keys.shape[1] % KEYS_MULTIPLE), value=-1)
            self.calls = [_Call(torch.stack(queries).to(device), keys.to(device))]
        # Spread the padding's reads over the pack: a deterministic backward pass serializes the adds to one token.
        indices = torch.cat([call.keys.flatten() for call in self.calls])
        spread = torch.arange(len(indices), device=device) % len(tree.positions)
        self.key_indices = torch.where(indices >= 0, indices, spread)

        calls = self.calls  # a closure over `self` would be a cycle, and keep the masks until a garbage collection

        def biases(group_size: int, dtype: torch.dtype) -> list[Tensor]:
            return [score_bias(tree.visible(call), group_size, dtype) for call in calls]

        self.biases = cache(biases) if keeps_masks else biases

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
        # A CPU's kernel is faster in fp32.
        dtype = torch.float32 if queries.device.type == "cpu" else queries.dtype
        states = torch.cat([keys, values], dim=2).to(dtype)
        return self._attend(queries.to(dtype), states, transform).to(queries.dtype)

    def _attend(self, queries: Tensor, states: Tensor, transform: ScoreTransform) -> Tensor:
        count = len(queries)
        group_size = queries.shape[1] // states.shape[1]
        biases = self.biases(group_size, queries.dtype)
        # One gather and one split have one backward pass. A gather for each call would make a whole gradient each.
        states = states.index_select(0, self.key_indices)
        if self.padding:
            queries = F.pad(queries, (0, 0, 0, 0, 0, self.padding))
        if len(self.calls) == 1:
            return attend_tiles(queries, states.unflatten(0, self.calls[0].keys.shape), biases[0], transform)[:count]
        tile_queries = queries.split([call.queries.numel() for call in self.calls])
        tile_states = states[None].split([call.keys.numel() for call in self.calls], dim=1)
        tiles = zip(tile_queries, tile_states, biases, strict=True)
        return torch.cat([attend_tiles(*tile, transform) for tile in tiles])
