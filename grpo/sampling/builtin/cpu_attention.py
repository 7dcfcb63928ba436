"""A decode step's attention on a CPU, which reads the KV cache in place.

A sequence's slots form a few extents of adjacent ones, such as its prompt's and its own. Attention runs on views of
those, and a sequence's partial results are merged by their log-sum-exps. For three sequences with the prompt P:

    slots       P P P P . .  a a a . .  b b b . .  c c c . .

    one call    P, with the queries of a, b and c              A shared extent is read once.
    one call    a, b and c, as a batch with a stride of 5      Extents of one length, evenly spaced, make one view.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grpo.model.packed.attention import Attend, ScoreTransform
from grpo.sampling.builtin.cache import PagedCache


class Extent(NamedTuple):
    """Adjacent slots, which hold a sequence's tokens from `position` on."""

    position: int
    slot: int
    length: int


def extents_of(slots: np.ndarray) -> list[Extent]:
    starts = [0, *(np.flatnonzero(np.diff(slots) != 1) + 1).tolist()]
    ends = [*starts[1:], len(slots)]
    return [Extent(start, int(slots[start]), end - start) for start, end in zip(starts, ends, strict=True)]


class _Call(NamedTuple):
    """One call of the kernel, with an extent for each sequence, `stride` slots apart. With 0, all share one extent."""

    sequences: list[int]
    slot: int
    length: int
    stride: int


class _Layout(NamedTuple):
    calls: list[_Call]
    queries: Tensor  # [P]: the sequence of each partial result, call after call
    parts: Tensor  # [B, most]: each sequence's partial results, padded with P


class CpuAttention:
    """One step's attention. The new keys of the sequences `sources` go to `new_slots`, which are among the extents."""

    def __init__(
        self,
        kv_cache: PagedCache,
        extents: Sequence[list[Extent]],
        positions: Sequence[int],
        new_slots: Tensor,
        sources: Tensor,
    ) -> None:
        self.kv_cache = kv_cache
        self.writes = new_slots, sources
        self.layout = cache(partial(_layout, extents, positions))

    def __call__(self, layer: int, window: int | None) -> Attend:
        return partial(_attend, self.kv_cache.layers[layer], self.layout(window), *self.writes)


def _layout(extents: Sequence[list[Extent]], positions: Sequence[int], window: int | None) -> _Layout:
    readers = defaultdict(list)  # the sequences that read each extent, by its length and first slot
    for sequence, (own, position) in enumerate(zip(extents, positions, strict=True)):
        first = max(0, position + 1 - window) if window else 0
        for extent in own:
            start = max(first, extent.position)
            end = min(position + 1, extent.position + extent.length)
            if start < end:
                readers[end - start, extent.slot + start - extent.position].append(sequence)
    calls = list(_calls(readers))
    queries = [sequence for call in calls for sequence in call.sequences]
    parts: list[list[int]] = [[] for _ in extents]
    for part, sequence in enumerate(queries):
        parts[sequence].append(part)
    most = max(map(len, parts))
    padded_parts = [own + [len(queries)] * (most - len(own)) for own in parts]
    return _Layout(calls, torch.tensor(queries), torch.tensor(padded_parts))


def _calls(readers: dict[tuple[int, int], list[int]]) -> Iterator[_Call]:
    """Yield a call for each shared extent, and one for each run of unshared extents that can be one strided view."""
    batch = None
    for (length, slot), sequences in sorted(readers.items()):
        if len(sequences) > 1:
            yield _Call(sequences, slot, length, 0)
        elif (
            batch
            and batch.length == length
            and (not batch.stride or slot == batch.slot + batch.stride * len(batch.sequences))
        ):
            batch = _Call(batch.sequences + sequences, batch.slot, length, batch.stride or slot - batch.slot)
        else:
            if batch:
                yield batch
            batch = _Call(sequences, slot, length, 0)
    if batch:
        yield batch


def _attend(
    states: Tensor,
    layout: _Layout,
    new_slots: Tensor,
    sources: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    transform: ScoreTransform,
) -> Tensor:
    states.index_copy_(0, new_slots, torch.cat([keys, values], dim=2).index_select(0, sources))
    kv_heads = keys.shape[1]
    slot_stride, head_stride, _ = states.stride()
    # The G query heads of a KV head are its queries: [kv_heads, P, G, D].
    grouped = queries.unflatten(1, (kv_heads, -1)).transpose(0, 1).index_select(1, layout.queries)
    outputs = []
    log_sums = []
    for call, own in zip(layout.calls, grouped.split([len(call.sequences) for call in layout.calls], 1), strict=True):
        view = states.as_strided(
            (len(call.sequences) if call.stride else 1, kv_heads, call.length, states.shape[2]),
            (call.stride * slot_stride, head_stride, slot_stride, 1),
            states.storage_offset() + call.slot * slot_stride,
        )
        if call.stride:
            results = _partial_attention(own.transpose(0, 1), view, transform)
            output, log_sum = (part.transpose(0, 1) for part in results)
        else:
            results = _partial_attention(own.flatten(1, 2)[None], view, transform)
            output, log_sum = (part[0].unflatten(1, own.shape[1:3]) for part in results)
        outputs.append(output)
        log_sums.append(log_sum)
    merged = _merge(torch.cat(outputs, 1), torch.cat(log_sums, 1), layout.parts, transform.sinks)
    return merged.transpose(0, 1).flatten(1, 2).to(queries.dtype)


def _partial_attention(queries: Tensor, states: Tensor, transform: ScoreTransform) -> tuple[Tensor, Tensor]:
    """Attend with queries [B, kv_heads, Q, D] over states [B, kv_heads, K, D + Dv]. Also return the log-sum-exps."""
    width = queries.shape[3]
    keys = states[..., :width]
    value_width = states.shape[3] - width
    if transform.softcap or value_width > width:  # the fused kernel has neither
        scores = queries.float() @ keys.float().mT * transform.scale
        if transform.softcap:
            scores = torch.tanh(scores / transform.softcap) * transform.softcap
        return scores.softmax(-1).to(states.dtype) @ states[..., width:], scores.logsumexp(-1)
    # The fused kernel wants values as wide as the keys, so a narrower value is read with the end of its key.
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    output, log_sum = kernel(queries, keys, states[..., -width:], scale=transform.scale)
    return (output if value_width == width else output[..., -value_width:]), log_sum


def _merge(outputs: Tensor, log_sums: Tensor, parts: Tensor, sinks: Tensor | None) -> Tensor:
    """Merge partial results [kv_heads, P, G, ...] into each sequence's, [kv_heads, B, G, Dv]."""
    log_sums = F.pad(log_sums, (0, 0, 0, 1), value=-torch.inf)[:, parts]
    if sinks is not None:  # a sink is one more part, which has no output
        sink_parts = sinks.float().view(len(log_sums), 1, 1, -1).expand(-1, len(parts), 1, -1)
        log_sums = torch.cat([log_sums, sink_parts], 2)
    weights = log_sums.softmax(2)[:, :, : parts.shape[1], :, None]
    return (weights * F.pad(outputs, (0, 0, 0, 0, 0, 1))[:, parts]).sum(2)
