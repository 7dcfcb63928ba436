"""The recurrent states of the sequences that are being decoded, which are to hybrids what the KV cache is to attention.

A state stands for all tokens of its sequence except the last. It cannot be shared or cut back as keys can: each
sequence has a row of its own, and one that loses its row is prefilled again from its first token.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.model.packed.recurrences import GatedDeltaRule, Inputs, Mamba2, Recur, Recurrence
from grpo.model.packed.segments import START, Segment, SegmentScan


class StepRows(NamedTuple):
    """The rows of states that a decode step of B sequences reads and writes."""

    reads: Tensor  # [B]
    writes: Tensor  # [N]
    sources: Tensor | None = None  # [N]: whose new state each write gets, if identical sequences ran as one


class StateCache:
    """A tensor [rows, ...] for each recurrence of each layer, made when the first prefill shows its shape."""

    def __init__(self, rows: int, layers: int, device: torch.device) -> None:
        self.unused_row = rows  # one extra row takes the writes that nothing reads
        self.layers = range(layers)
        self.device = device
        self.uses_kernel = False  # whether a decode step updates the large states in place, with a Triton kernel
        self.pools: dict[int, list[Tensor]] = defaultdict(list)  # by layer, in the order of its calls

    @staticmethod
    def parent_in(row: int) -> int:
        """Return the `Segment.parent` of a segment that continues from this row's state."""
        return START - 1 - row

    def prefilling(self, segments: Sequence[Segment], ends: Mapping[int, int]) -> list[Recur]:
        """Return each layer's `Recur` for a prefill, which leaves in each row of `ends` the state after that token."""
        scan = SegmentScan(segments, self.device)
        parents = {segment.parent for segment in segments}
        continued = [row for row in ends if self.parent_in(row) in parents]

        def recur(pools: list[Tensor], calls: "count[int]", recurrence: Recurrence, inputs: Inputs) -> Tensor:
            call = next(calls)
            if call == len(pools):
                zero = recurrence.zero_state(inputs)
                pools.append(zero.new_empty(self.unused_row + 1, *zero.shape))
            states = {self.parent_in(row): pools[call][row] for row in continued}
            output = scan(recurrence, inputs, states)
            torch._foreach_copy_([pools[call][row] for row in ends], [states[end] for end in ends.values()])
            return output

        return [partial(recur, self.pools[layer], count()) for layer in self.layers]

    def stepping(self, rows: StepRows) -> list[Recur]:
        """Return each layer's `Recur` for one decode step."""
        return [partial(_step, list(self.pools[layer]), rows, self.uses_kernel) for layer in self.layers]


def _step(pools: list[Tensor], rows: StepRows, uses_kernel: bool, recurrence: Recurrence, inputs: Inputs) -> Tensor:
    pool = pools.pop(0)
    if uses_kernel and isinstance(recurrence, GatedDeltaRule | Mamba2):
        return step_in_place(pool, rows, recurrence, inputs)
    output, state = recurrence.step(inputs, pool.index_select(0, rows.reads))
    pool.index_copy_(0, rows.writes, state if rows.sources is None else state.index_select(0, rows.sources))
    return output


def step_in_place(pool: Tensor, rows: StepRows, recurrence: GatedDeltaRule | Mamba2, inputs: Inputs) -> Tensor:
    output = inputs[0].new_empty(inputs[0].shape)
    if isinstance(recurrence, GatedDeltaRule):
        value, query, key, log_decay, beta = inputs
        normalises = recurrence.normalises
        advance_states(pool, output, rows.reads, rows.writes, query, key, value, log_decay, beta, True, normalises)
        return output
    x, step_size, B, C = inputs
    advance_states(pool.mT, output, rows.reads, rows.writes, C, B, x, step_size * recurrence.A, step_size, False, False)
    return output.addcmul_(x, recurrence.D[:, None])


@torch.library.custom_op("grpo::advance_states", mutates_args=("pool", "output"))
def advance_states(
    pool: Tensor,
    output: Tensor,
    reads: Tensor,
    writes: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    betas: Tensor,
    is_delta_rule: bool,
    normalises: bool,
) -> None:
    from grpo.sampling.builtin import triton_states

    inputs = [tensor.contiguous() for tensor in (reads, writes, queries, keys, values, log_decays, betas)]
    triton_states.launch(pool, output, inputs, is_delta_rule, normalises)
