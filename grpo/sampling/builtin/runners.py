"""Two ways to run a decode step: one saves arithmetic on a CPU, and one saves kernel launches on a GPU."""

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from grpo.model.language_model import LanguageModel
from grpo.sampling.builtin.cache import PagedCache
from grpo.sampling.builtin.cpu_attention import CpuAttention, Extent, extents_of
from grpo.sampling.builtin.draw import draw_tokens
from grpo.sampling.builtin.graphs import Graphs
from grpo.sampling.builtin.kernel_attention import KernelAttention
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.states import StateCache, StepRows
from grpo.sampling.builtin.tile_attention import TileAttention
from grpo.types import SamplingParams

Sampled = tuple[list[list[int]], list[list[float]]]  # each sequence's tokens, and their log-probs

MIN_BATCH_SIZE, MIN_TABLE_LENGTH = 8, 256


class Runner(Protocol):
    tokens_per_sync: int
    states: StateCache

    def admit(self, cache: PagedCache, admitted: Collection[SequenceState], running: Sequence[SequenceState]) -> None:
        """Take note of sequences that were just prefilled. Only here may the work depend on their lengths."""

    def decode(self, cache: PagedCache, sequences: Sequence[SequenceState], count: int) -> Sampled:
        """Sample `count` tokens for each sequence, which must already have the slots for them."""


class SharingRunner:
    """A runner that decodes identical sequences once. Each sequence must get all its slots when it is admitted."""

    tokens_per_sync = 1

    def __init__(self, model: LanguageModel, params: SamplingParams, max_sequences: int) -> None:
        self.model, self.params = model, params
        self.states = StateCache(max_sequences, len(model.blocks), model.device)
        self.histories: dict[SequenceState, Hashable] = {}  # equal for sequences with the same tokens
        self.extents: dict[SequenceState, list[Extent]] = {}

    def admit(self, cache: PagedCache, admitted: Collection[SequenceState], running: Sequence[SequenceState]) -> None:
        self.histories = {sequence: sequence.sharing_key for sequence in running}
        self.extents = {sequence: extents_of(sequence.slots) for sequence in running}

    def decode(self, cache: PagedCache, sequences: Sequence[SequenceState], count: int) -> Sampled:
        numbers: dict[Hashable, int] = {}
        numbered = [numbers.setdefault(self.histories[sequence], len(numbers)) for sequence in sequences]
        distinct = list(dict(zip(numbered, sequences, strict=True)).values())
        inputs = [(sequence.last_token, sequence.rotary_position, sequence.state_row) for sequence in distinct]
        token_ids, rotary_positions, read_rows = torch.tensor(inputs).unbind(1)
        outputs = [(sequence.slots[sequence.position], sequence.state_row) for sequence in sequences]
        (new_slots, written_rows), sources = torch.tensor(outputs).unbind(1), torch.tensor(numbered)

        positions = [sequence.position for sequence in distinct]
        attention = CpuAttention(
            cache, [self.extents[sequence] for sequence in distinct], positions, new_slots, sources
        )
        rows = StepRows(read_rows, written_rows, sources if len(distinct) < len(sequences) else None)
        logits = self.model.next_logits(token_ids, rotary_positions, cache.mixers(attention, rows))
        uniform = torch.from_numpy(np.concatenate([sequence.uniform(1) for sequence in sequences]))
        tokens, logprobs = draw_tokens(logits if rows.sources is None else logits[sources], uniform, self.params)
        self.histories = dict(zip(sequences, zip(numbered, tokens.tolist(), strict=True), strict=True))
        return tokens[:, None].tolist(), logprobs[:, None].tolist()


class FixedShapeRunner:
    """A runner whose steps use fixed buffers and no host sync, so they can be compiled, captured and run ahead.

    With `kernel`, it holds nothing of a KV cache but its address, so it can serve one cache after another.
    """

    tokens_per_sync = 8

    def __init__(
        self,
        model: LanguageModel,
        params: SamplingParams,
        max_sequences: int,
        max_length: int,
        *,
        graphs: bool,
        kernel: bool,
    ) -> None:
        self.model, self.params, self.max_sequences, self.kernel = model, params, max_sequences, kernel
        self.graphs = Graphs() if graphs else None
        self.states = StateCache(max_sequences, len(model.blocks), model.device)
        self.table_rows: dict[SequenceState, int] = {}
        rows, columns = max_sequences, self.tokens_per_sync
        with model.device:
            self.table = torch.zeros(rows, max_length, dtype=torch.long)  # the slots of a sequence, by position
            self.addresses = torch.zeros(len(model.blocks), 1, dtype=torch.long)
            self.inputs = torch.zeros(len(_Inputs._fields), rows, dtype=torch.long)
            self.new_slots, self.tokens = torch.zeros(2, rows, columns, dtype=torch.long)
            self.uniform = torch.zeros(rows, columns, dtype=torch.float64)
            self.logprobs = torch.zeros(rows, columns)
            self.row_numbers = torch.arange(rows)
        self.stop_ids = torch.tensor(params.stop_ids, dtype=torch.long, device=model.device)

    def admit(self, cache: PagedCache, admitted: Collection[SequenceState], running: Sequence[SequenceState]) -> None:
        kept = {sequence: self.table_rows[sequence] for sequence in running if sequence not in admitted}
        free_rows = sorted(set(range(self.max_sequences)) - set(kept.values()))
        self.table_rows = kept | dict(zip(admitted, free_rows, strict=False))
        slots = np.zeros((len(admitted), max(sequence.position for sequence in admitted)), dtype=np.int64)
        for row, sequence in zip(slots, admitted, strict=True):
            row[: sequence.position] = sequence.slots[: sequence.position]
        on_device = partial(torch.tensor, device=self.model.device)
        self.table[on_device(free_rows[: len(admitted)]), : slots.shape[1]] = on_device(slots)
        if self.kernel:
            layers = (cache.layers.get(layer) for layer in range(len(self.addresses)))
            self.addresses.copy_(torch.tensor([[0 if states is None else states.data_ptr()] for states in layers]))

    def decode(self, cache: PagedCache, sequences: Sequence[SequenceState], count: int) -> Sampled:
        # Rounding the batch size, and the tiles' length, up to powers of two leaves only a few shapes.
        size = min(power_of_two(len(sequences), MIN_BATCH_SIZE), self.max_sequences)
        longest = max(sequence.position for sequence in sequences) + count
        length = 0 if self.kernel else min(power_of_two(longest, MIN_TABLE_LENGTH), self.table.shape[1])
        self._upload(cache, sequences, size, count)
        for _ in range(count):
            if self.graphs:
                self.graphs.run(partial(self._step, cache), size, length)
            else:
                self._step(cache, size, length)
        return self.tokens[: len(sequences), :count].tolist(), self.logprobs[: len(sequences), :count].tolist()

    def _upload(self, cache: PagedCache, sequences: Sequence[SequenceState], size: int, count: int) -> None:
        """Fill the buffers. Filler rows repeat the first sequence, but write nothing, and the kernel skips its keys."""
        real, fillers = len(sequences), size - len(sequences)
        inputs = [
            _Inputs(
                sequence.last_token,
                sequence.rotary_position,
                sequence.position,
                sequence.position,
                0,
                self.table_rows[sequence],
                sequence.state_row,
                sequence.state_row,
            )
            for sequence in sequences
        ]
        inputs += [inputs[0]._replace(cached=0, written_row=self.states.unused_row)] * fillers
        new_slots = [sequence.slots[sequence.position : sequence.position + count] for sequence in sequences]
        uniform = [sequence.uniform(count) for sequence in sequences]
        for buffer, values in (
            (self.inputs[:, :size], np.array(inputs).T),
            (self.new_slots[:size, :count], np.stack(new_slots + [np.full(count, cache.unused_slot)] * fillers)),
            (self.uniform[:size, :count], np.stack(uniform + uniform[:1] * fillers)),
        ):
            buffer.copy_(torch.from_numpy(values))
        own = _Inputs(*self.inputs[:, :real, None])
        self.table[own.table_row, own.position + torch.arange(count, device=self.model.device)] = self.new_slots[
            :real, :count
        ]

    def _step(self, cache: PagedCache, size: int, length: int) -> None:
        inputs, rows = _Inputs(*self.inputs[:, :size]), self.row_numbers[:size]
        new_slots = self.new_slots[rows, inputs.column]
        attention: Any
        if self.kernel:
            attention = KernelAttention(self.addresses, self.table, inputs.table_row, inputs.cached, new_slots)
        else:
            attention = TileAttention(cache, self.table[inputs.table_row, :length], inputs.position)
        mixers = cache.mixers(attention, StepRows(inputs.read_row, inputs.written_row))
        logits = self.model.next_logits(inputs.token, inputs.rotary_position, mixers)
        if isinstance(attention, TileAttention):
            attention.commit(new_slots)
        tokens, logprobs = draw_tokens(logits, self.uniform[rows, inputs.column], self.params)
        self.tokens[rows, inputs.column], self.logprobs[rows, inputs.column] = tokens, logprobs
        if self.model.has_states:  # a row runs on past its stop token, but its next turn needs the state from there
            inputs.written_row.masked_fill_((tokens[:, None] == self.stop_ids).any(1), self.states.unused_row)
        inputs.token.copy_(tokens)
        self.inputs[1:5, :size].add_(1)  # both positions, the cached tokens and the column


class _Inputs(NamedTuple):
    """What a step knows of a sequence: numbers on the host, and on the device a tensor [B] of each."""

    token: Any
    rotary_position: Any
    position: Any
    cached: Any  # the tokens that the kernel reads
    column: Any  # of the buffers, which have one for each step between two syncs
    table_row: Any
    read_row: Any  # of the recurrent states
    written_row: Any


def power_of_two(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())
