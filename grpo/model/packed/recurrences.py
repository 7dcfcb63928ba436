"""The recurrences of hybrid models, each as a function from a state and some tokens to outputs and the next state.

The arithmetic is transformers'. `source` is the model's own file, whose functions call flash-linear-attention's,
mamba_ssm's or causal_conv1d's kernels where those are installed, and plain PyTorch elsewhere.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# The chunk size of a scan on a CPU. The work is quadratic within a chunk, and a short input is padded to a whole chunk.
# A GPU's kernels choose their own size.
CPU_CHUNK_TOKENS = 32

Inputs = Sequence[Tensor]  # a recurrence's inputs for the same tokens; its output has the shape of the first


class Recurrence(Protocol):
    def zero_state(self, inputs: Inputs) -> Tensor:
        """Return the state before a sequence's first token, given inputs [T, ...]."""

    def scan(self, inputs: Inputs, lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run inputs [B, L, ...], which are 0 past each row's length. Return the outputs and the states there."""

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run one token of each row, with inputs [B, ...]. This may overwrite `state`."""


# One block's way of running a recurrence over a flat row of tokens: (recurrence, inputs [T, ...]) -> [T, ...]
Recur = Callable[[Recurrence, Inputs], Tensor]


class ShortConvolution(NamedTuple):
    """A causal depthwise convolution of width W. Its state is the last W - 1 inputs."""

    source: Any
    weight: Tensor  # [channels, W]
    bias: Tensor | None
    activation: str | None

    def zero_state(self, inputs: Inputs) -> Tensor:
        return inputs[0].new_zeros(self.weight.shape[1] - 1, len(self.weight))

    def scan(self, inputs: Inputs, lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([state, inputs[0]], dim=1)
        kept = state.shape[1]
        output = self.source.causal_conv1d_fn(joined.mT, self.weight, self.bias, activation=self.activation)
        last = lengths[:, None] + torch.arange(kept, device=lengths.device)
        return output.mT[:, kept:], joined.take_along_dim(last[:, :, None], dim=1)

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        update = self.source.causal_conv1d_update
        return update(inputs[0][:, :, None], state.mT, self.weight, self.bias, self.activation)[:, :, 0], state


class GatedDeltaRule(NamedTuple):
    """Gated DeltaNet (https://arxiv.org/abs/2412.06464), on the inputs value, query, key, log decay and beta."""

    source: Any
    normalises: bool  # whether the kernel normalises the queries and keys

    def zero_state(self, inputs: Inputs) -> Tensor:
        value, _, key, *_ = inputs
        return value.new_zeros(value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)

    def scan(self, inputs: Inputs, lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        rule = self.source.torch_chunk_gated_delta_rule  # zeros neither decay the state nor write to it
        if state.device.type == "cpu":
            rule = partial(rule, chunk_size=CPU_CHUNK_TOKENS)
        return self._run(rule, inputs, state)

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        one_token = [tensor[:, None] for tensor in inputs]
        output, state = self._run(self.source.torch_recurrent_gated_delta_rule, one_token, state)
        return output[:, 0], state

    def _run(self, rule: Callable[..., Any], inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        value, query, key, log_decay, beta = inputs
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": self.normalises}
        return rule(query, key, value, g=log_decay, beta=beta, **options)


class Mamba2(NamedTuple):
    """Mamba-2's state space scan (https://arxiv.org/abs/2405.21060), on the inputs x, step size, B and C."""

    source: Any
    A: Tensor  # [heads]
    D: Tensor  # [heads]
    chunk_size: int

    def zero_state(self, inputs: Inputs) -> Tensor:
        x, _, B, _ = inputs
        return x.new_zeros(*x.shape[1:], B.shape[2], dtype=torch.float32)

    def scan(self, inputs: Inputs, lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x, step_size, B, C = inputs  # a step size of 0 leaves the state as it is
        chunk_size = CPU_CHUNK_TOKENS if x.device.type == "cpu" else self.chunk_size
        return self.source.mamba2_chunk_scan(
            x, step_size, self.A, B, C, chunk_size=chunk_size, D=self.D, initial_states=state, return_final_states=True
        )

    def step(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        x, step_size, B, C = inputs
        A = self.A[:, None, None].expand(state.shape[1:])
        D = self.D[:, None].expand(x.shape[1:])
        step_size = step_size[:, :, None].expand_as(x)
        return self.source.mamba2_selective_state_update(state, x, step_size, A, B, C, D), state
