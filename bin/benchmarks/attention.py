"""Count attention's work on long sequences in Qwen3-8B's shape, and measure how time and memory grow on this CPU.

The decode kernel runs in Triton's interpreter, so no GPU is needed.
"""

import argparse
import math
import os
import random
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM
from triton.runtime.interpreter import interpreter_builder

from grpo.model.language_model import LanguageModel
from grpo.model.packed.flash_attention import MAX_COPIED_SHARE, branches_of
from grpo.model.packed.packing import pack_sequences, split_packed
from grpo.sampling.builtin.kernel_attention import decode_attention
from grpo.types import Sample

HEADS = 32
KV_HEADS = 8
HEAD_WIDTH = 128
FLASH_BLOCK = 128  # flash attention computes whole blocks of this many queries and keys
RNG = random.Random(0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This benchmark has no flags."""


def main(args: argparse.Namespace) -> None:
    print(f"Decoding reads {decode_traffic():.2f} times the live keys and values.")
    for prompt_tokens in (200, 4000):
        pairs, copies = pack_costs(prompt_tokens)
        print(f"Prompts of {prompt_tokens}: {pairs:.2f} times the visible pairs, and {copies:.2f} copies of a key.")
    print_growth()


def heavy_tailed_length() -> int:
    return min(8192, round(2200 * RNG.lognormvariate(0, 0.8)))


def decode_traffic() -> float:
    """Return the bytes that the kernels load in one layer of a decode step, over those of the live keys and values."""
    lengths = [heavy_tailed_length() for _ in range(13)] + [0] * 3  # filler rows make the batch a power of two
    batch = len(lengths)
    live_tokens = sum(lengths)
    cache = torch.zeros(live_tokens + batch, KV_HEADS, 2 * HEAD_WIDTH, dtype=torch.float16)
    slots = torch.randperm(live_tokens).split(lengths)
    load = interpreter_builder.create_masked_load
    loaded_bytes = 0

    def counting_load(pointers: Any, mask: Any, *arguments: Any) -> Any:
        nonlocal loaded_bytes
        result = load(pointers, mask, *arguments)
        loaded_bytes += int(mask.data.sum()) * result.data.itemsize
        return result

    interpreter_builder.create_masked_load = counting_load
    keys = torch.zeros(batch, KV_HEADS, HEAD_WIDTH, dtype=torch.float16)
    decode_attention(
        queries=torch.zeros(batch, HEADS, HEAD_WIDTH, dtype=torch.float16),
        keys=keys,
        values=keys,
        address=torch.tensor([cache.data_ptr()]),
        table=pad_sequence(list(slots), batch_first=True),
        rows=torch.arange(batch),
        cached=torch.tensor(lengths),
        new_slots=live_tokens + torch.arange(batch),
        sinks=None,
        scale=0.1,
        softcap=0.0,
        window=0,
    )
    return loaded_bytes / (live_tokens * cache[0].nbytes)


def pack_costs(prompt_tokens: int) -> tuple[float, float]:
    """Return two costs, each for the worst of a step's packs of 16k tokens.

    The first is the query-key pairs that are computed, over the visible ones. The second is the copies of each key.
    """
    samples = [random_sample(group, prompt_tokens) for group in range(8) for _ in range(8)]
    pairs = []
    copies = []
    for indices in split_packed(samples, 16384):
        pack = pack_sequences([samples[index].input_ids for index in indices])
        causal, levels = branches_of(pack, None, MAX_COPIED_SHARE)
        full = [branch for level in levels for branch in level]
        blocks = sum(causal_blocks(len(queries), len(keys)) for queries, keys in causal)
        blocks += sum(blocks_of(len(queries)) * blocks_of(len(keys)) for queries, keys in full)
        visible_pairs = sum(position + 1 for position in pack.positions)
        pairs.append(blocks * FLASH_BLOCK**2 / visible_pairs)
        copies.append(sum(len(branch.keys) for branch in causal + full) / len(pack.positions))
    return max(pairs), max(copies)


def random_sample(group: int, prompt_tokens: int) -> Sample:
    opening = RNG.choices(range(2), k=8)  # a group's completions begin alike, and part within a few tokens
    rest = RNG.choices(range(1000), k=heavy_tailed_length() - len(opening))
    completion = (*opening, *rest)
    return Sample((0,) * 20 + (group,) * prompt_tokens, completion, (True,) * len(completion))


def blocks_of(tokens: int) -> int:
    return math.ceil(tokens / FLASH_BLOCK)


def causal_blocks(queries: int, keys: int) -> int:
    """Count the blocks that are computed when each block of queries sees the keys up to its own last position."""
    ends = range(keys - queries + FLASH_BLOCK, keys + FLASH_BLOCK, FLASH_BLOCK)
    return sum(blocks_of(min(end, keys)) for end in ends)


def print_growth() -> None:
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LanguageModel(LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, vocab_size=256, **shape)))
    model.uses_flash = True
    for name, logprobs in {"packs": model.packed_logprobs, "plain flash attention": model.plain_logprobs}.items():
        with model.using_packs(name == "packs"):
            short_seconds, short_bytes = seconds_and_bytes(logprobs, 1600)
            long_seconds, long_bytes = seconds_and_bytes(logprobs, 16000)
        print(
            f"From 1.6k to 16k tokens, {name}: {long_seconds / short_seconds:.1f} times the time "
            f"({long_seconds:.2f} s), and {long_bytes / short_bytes:.2f} times the memory ({long_bytes / 1e6:.0f} MB)."
        )


def seconds_and_bytes(logprobs: Callable[..., Any], length: int) -> tuple[float, int]:
    """Time a forward and backward pass over one sequence, and find the peak of what the pass allocates."""
    sample = Sample((0,), tuple(RNG.choices(range(256), k=length)), (True,) * length)

    def timed_pass() -> float:
        start = time.perf_counter()
        logprobs([sample], 1.0)[0].sum().backward()
        return time.perf_counter() - start

    repeats = 3 if length > 2000 else 15
    seconds = min(timed_pass() for _ in range(repeats))
    with torch.profiler.profile(profile_memory=True) as profile:
        timed_pass()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return seconds, max(accumulate(event.nbytes() for event in events))
