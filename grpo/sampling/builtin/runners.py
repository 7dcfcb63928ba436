"""Two ways to run a decode step: one saves arithmetic on a CPU, and one saves kernel launches on a GPU."""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from grpo.model.language_model import LanguageModel
from grpo.sampling.builtin.cache import PagedCache
from grpo.sampling.builtin.cpu_attention import CpuAttention, Extent, extents_of
from grpo.sampling.builtin.draw import draw_tokens
from grpo.sampling.builtin.kernel_attention import KernelAttention
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.states import StateCache, StepRows
from grpo.sampling.builtin.tile_attention import TileAttention
from grpo.types import SamplingParams

Sampled = tuple[list[list[int]], list[list[float]]]  # each sequence's tokens, and their log-probs

MIN_BATCH_SIZE = 8
MIN_TABLE_LENGTH = 256


class Runner(Protocol):
    tokens_per_sync: int
    states: StateCache

    def admit(self, cache: PagedCache, admitted: Collection[SequenceState], running: Sequence[SequenceState]) -> None:
        """Take note of sequences that were just prefilled. Only this method's work may grow with their lengths."""

    def decode(self, cache: PagedCache, sequences: Sequence[SequenceState], count: int) -> Sampled:
        """Sample `count` tokens for each sequence, which must already have the slots for them."""


class SharingRunner:
    """A runner that decodes identical sequences once. Each sequence must get all its slots when it is admitted."""

    tokens_per_sync = 1

    def __init__(self, model: LanguageModel, params: SamplingParams, max_sequences: int) -> None:
        self.model = model
        self.params = params
        self.states = StateCache(max_sequences, len(model.blocks), model.device)
        self.histories: dict[SequenceState, Hashable] = {}  # equal for sequences with the same tokens
        self.extents: dict[SequenceState, list[Extent]] = {}

    def admit(self, cache: PagedCache, admitted: Collection[SequenceState], running: Sequence[SequenceState]) -> None:
        self.histories = {sequence: sequence.sharing_key for sequence in running}
        self.extents = {sequence: extents_of(sequence.slots) for sequence in running}

    def decode(self, cache: PagedCache, sequences: Sequence[SequenceState], count: int) -> Sampled:
        # Sequences with the same history get the same number, and the model runs one sequence for each number.
        numbers: dict[Hashable, int] = {}
        numbered = [numbers.setdefault(self.histories[sequence], len(numbers)) for sequence in sequences]
        distinct = list(dict(zip(numbered, sequences, strict=True)).values())
        inputs = [(sequence.last_token, sequence.rotary_position, sequence.state_row) for sequence in distinct]
        token_ids, rotary_positions, read_rows = torch.tensor(inputs).unbind(1)
        outputs = [(sequence.slots[sequence.position], sequence.state_row) for sequence in sequences]
        new_slots, written_rows = torch.tensor(outputs).unbind(1)
        sources = torch.tensor(numbered)

        positions = [sequence.position for sequence in distinct]
        extents = [self.extents[sequence] for sequence in distinct]
        attention = CpuAttention(cache, extents, positions, new_slots, sources)
        rows = StepRows(read_rows, written_rows, sources if len(distinct) < len(sequences) else None)
        logits = self.model.next_logits(token_ids, rotary_positions, cache.mixers(attention, rows))
        uniform = torch.from_numpy(np.concatenate([sequence.uniform(1) for sequence in sequences]))
        tokens, logprobs = draw_tokens(logits if rows.sources is None else logits[sources], uniform, self.params)
        self.histories = dict(zip(sequences, zip(numbered, tokens.tolist(), strict=True), strict=True))
        return tokens[:, None].tolist(), logprobs[:, None].tolist()


class FixedShapeRunner:
    """A runner whose steps use fixed buffers and no host sync, so they can be compiled, captured and run ahead.

    With `kernel`, the runner holds only the address of a KV cache, so it can serve one cache after another.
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
        self.model = model
        self.params = params
        self.max_sequences = max_sequences
        self.kernel = kernel
        self.graphs = Graphs() if graphs else None
        self.states = StateCache(max_sequences, len(model.blocks), model.device)
        self.table_rows: dict[SequenceState, int] = {}
        rows = max_sequences
        columns = self.tokens_per_sync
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
        real = len(sequences)
        fillers = size - real
        inputs = [
            _Inputs(
                sequence.last_token,
                sequence.rotary_position,
                sequence.position,
                sequence.position,  # cached
                0,  # column
                self.table_rows[sequence],
                sequence.state_row,  # read
                sequence.state_row,  # written
            )
            for sequence in sequences
        ]
        inputs += [inputs[0]._replace(cached=0, written_row=self.states.unused_row)] * fillers
        new_slots = [sequence.slots[sequence.position : sequence.position + count] for sequence in sequences]
        new_slots += [np.full(count, cache.unused_slot)] * fillers
        uniform = [sequence.uniform(count) for sequence in sequences]
        uniform += uniform[:1] * fillers
        self.inputs[:, :size].copy_(torch.from_numpy(np.array(inputs).T))
        self.new_slots[:size, :count].copy_(torch.from_numpy(np.stack(new_slots)))
        self.uniform[:size, :count].copy_(torch.from_numpy(np.stack(uniform)))

        own = _Inputs(*self.inputs[:, :real, None])
        positions = own.position + torch.arange(count, device=self.model.device)
        self.table[own.table_row, positions] = self.new_slots[:real, :count]

    def _step(self, cache: PagedCache, size: int, length: int) -> None:
        inputs = _Inputs(*self.inputs[:, :size])
        rows = self.row_numbers[:size]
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
        self.tokens[rows, inputs.column] = tokens
        self.logprobs[rows, inputs.column] = logprobs
        if self.model.has_states:  # a row runs on past its stop token, but its next turn needs the state from there
            inputs.written_row.masked_fill_((tokens[:, None] == self.stop_ids).any(1), self.states.unused_row)
        inputs.token.copy_(tokens)
        self.inputs[1:5, :size].add_(1)  # both positions, the cached tokens and the column


class _Inputs(NamedTuple):
    """What a step knows of a sequence: numbers on the host, and on the device a tensor [B] of each."""

    token: Any
    rotary_position: Any
    position: Any
    cached: Any  # how many tokens the kernel reads from the KV cache
    column: Any  # the buffers have a column for each step between two host syncs
    table_row: Any
    read_row: Any  # this row and the next are those of the recurrent states
    written_row: Any


class Graphs:
    """One CUDA graph for each shape, which launches all of a decode step's kernels with one call.

    A graph holds the address of every tensor that its step touches.
    """

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()  # the graphs can share it, since no step leaves a result there
        self.by_shape: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[..., None], *shape: int) -> None:
        """Replay `step(*shape)`. The first call runs it eagerly, which warms its kernels up, and then captures it."""
        graph = self.by_shape.get(shape)
        if graph:
            graph.replay()
            return
        step(*shape)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may call CUDA meanwhile. A capture that fails would leave its own stream current.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"),
            _raising_on_host_sync(),
        ):
            step(*shape)
        self.by_shape[shape] = graph


@contextmanager
def _raising_on_host_sync() -> Iterator[None]:
    """Raise at a host sync, which cannot be captured, before the sync reaches CUDA and spoils CUDA's state."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def power_of_two(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())
