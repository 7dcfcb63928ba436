"""The paged KV cache, and the prefill that fills it and the recurrent states.

A decode step attends over it in one of three ways: cpu_attention.py, kernel_attention.py, or else tile_attention.py.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from grpo.model.language_model import LanguageModel
from grpo.model.packed.attention import Attend, ScoreTransform, key_owner
from grpo.model.packed.mixers import Mixer
from grpo.model.packed.packing import pack_samples, split_packed
from grpo.model.packed.segments import START, pack_segments
from grpo.model.survey import Survey
from grpo.sampling.builtin.scheduler import GATHERED_PER_SLOT
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.states import StateCache, StepRows

# A GPU's allocator cannot release a segment in which any tensor still lives, so a large KV cache is never one tensor.
POOL_BYTES = 2**28


def bytes_per_token(layers: Survey, dtype: torch.dtype, *, gathers_keys: bool) -> int:
    """Return the memory that one token of the KV cache's budget takes, including what attention may gather."""
    gathered = GATHERED_PER_SLOT * max(layers.kv_widths, default=0) if gathers_keys else 0
    return dtype.itemsize * (sum(layers.kv_widths) + gathered)


class PagedCache:
    """The KV cache: a tensor [slots, kv_heads, 2 * D] for each layer that attends, in the dtype that it computes in.

    Nothing is cleared: attention never reads a slot that its sequences have not written. After the pages comes one
    slot that filler rows write to, and then a slot for each sequence, in which tile attention stages its new keys.
    """

    def __init__(self, model: LanguageModel, slots: int, states: StateCache) -> None:
        self.model = model
        self.states = states
        self.max_sequences = states.unused_row
        self.unused_slot = slots
        self.staging = slots + 1  # the first staging slot
        self.pools: list[Tensor] = []  # small layers of one dtype and shape share a tensor
        self.layers: dict[int, Tensor] = {}
        self.group_sizes: dict[int, int] = {}  # query heads per KV head

    def prefill(self, stored_tokens: Mapping[SequenceState, int], max_tokens: int) -> None:
        """Prefill the sequences. Cache each one's tokens from its `stored_tokens` on, except for the last."""
        sequences = list(stored_tokens)
        for batch in split_packed([sequence.as_sample() for sequence in sequences], max_tokens):
            self._prefill_pack({sequences[index]: stored_tokens[sequences[index]] for index in batch})

    def _prefill_pack(self, stored_tokens: Mapping[SequenceState, int]) -> None:
        samples = [sequence.as_sample() for sequence in stored_tokens]
        pack = pack_samples(samples)
        new_indices: list[int] = []  # the pack's tokens whose keys are to be cached
        new_slots: list[int] = []
        ends: dict[int, int] = {}  # the last token for each row of recurrent states
        for (sequence, start), path in zip(stored_tokens.items(), pack.paths, strict=True):
            new_indices += path[start : sequence.position]
            new_slots += sequence.slots[start : sequence.position].tolist()
            ends[sequence.state_row] = path[-2] if sequence.position else START
        indices, slots = torch.tensor([new_indices, new_slots], dtype=torch.long, device=self.model.device)
        keys: dict[int, Tensor] = {}
        owners: dict[int, int] = {}
        states: dict[int, Tensor] = {}

        def record(
            layer: int, attend: Attend, query: Tensor, key: Tensor, value: Tensor, transform: ScoreTransform
        ) -> Tensor:
            if layer in keys:
                raise NotImplementedError("one of its blocks attends more than once")
            owners[layer] = key_owner(keys, layer, key)
            self.group_sizes[layer] = query.shape[1] // key.shape[1]
            if owners[layer] == layer:
                states[layer] = torch.cat([key, value], dim=2).index_select(0, indices)
            return attend(query, key, value, transform)

        attention = [partial(record, layer, attend) for layer, attend in enumerate(self.model.pack_attention(pack))]
        recurrences = self.states.prefilling(pack_segments(pack, set(ends.values())), ends)
        self.model.run_pack(pack, list(map(Mixer, attention, recurrences)), samples)
        if not self.layers:
            self._allocate(states)
            self.layers |= {layer: self.layers[owner] for layer, owner in owners.items()}
        for layer, layer_states in states.items():
            self.layers[layer].index_copy_(0, slots, layer_states)

    def _allocate(self, states: Mapping[int, Tensor]) -> None:
        kinds = defaultdict(list)
        for layer, layer_states in states.items():
            kinds[layer_states.dtype, layer_states.shape[1:]].append(layer)
        for (dtype, shape), layers in kinds.items():
            layer_shape = torch.Size([self.staging + self.max_sequences, *shape])
            layers_per_pool = max(1, POOL_BYTES // (layer_shape.numel() * dtype.itemsize))
            for start in range(0, len(layers), layers_per_pool):
                pooled = layers[start : start + layers_per_pool]
                pool = torch.empty(len(pooled), *layer_shape, dtype=dtype, device=self.model.device)
                self.pools.append(pool)
                self.layers |= dict(zip(pooled, pool, strict=True))

    def mixers(self, attention: Callable[[int, int | None], Attend], rows: StepRows) -> list[Mixer]:
        """Return each block's mixer for one decode step, given `attention(layer, window)` for those that have keys."""
        windows = enumerate(self.model.windows)
        attends = [attention(layer, window) if layer in self.layers else _has_no_keys for layer, window in windows]
        return list(map(Mixer, attends, self.states.stepping(rows)))


def _has_no_keys(*_: object) -> Tensor:
    raise NotImplementedError("one of its blocks attends in a decode step, and not in the prefill")
