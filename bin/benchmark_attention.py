"""What attention costs for long sequences: counts for Qwen3-8B's shape, and how time and memory grow on this CPU.

Run it as `python -m bin.benchmark_attention`. The decode kernel runs in Triton's interpreter, so no GPU is needed.
"""

import os
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ["TRITON_INTERPRET"] = "1"

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from triton.runtime.interpreter import interpreter_builder

from grpo.model.language_model import LanguageModel
from grpo.model.packed.flash_attention import MAX_COPIED_SHARE, branches_of
from grpo.model.packed.packing import pack_sequences, split_packed
from grpo.sampling.builtin.kernel_attention import decode_attention
from grpo.types import Sample

HEADS, KV_HEADS, WIDTH = 32, 8, 128
FLASH_BLOCK = 128  # the kernel computes whole blocks of this many queries and keys
rng = random.Random(0)


def heavy_tailed_length() -> int:
    return min(8192, round(2200 * rng.lognormvariate(0, 0.8)))


def decode_traffic() -> float:
    """Return all bytes that the kernels load in one layer of a step, over those of the live keys and values."""
    lengths = [heavy_tailed_length() for _ in range(13)]
    cached = torch.tensor(lengths + [0] * 3)  # filler rows make it a power of two
    cache, loaded = torch.zeros(sum(lengths) + 16, KV_HEADS, 2 * WIDTH, dtype=torch.float16), [0]
    table = torch.nn.utils.rnn.pad_sequence(list(torch.randperm(sum(lengths)).split(cached.tolist())), batch_first=True)
    load = interpreter_builder.create_masked_load

    def counting(pointers: Any, mask: Any, *arguments: Any) -> Any:
        result = load(pointers, mask, *arguments)
        loaded[0] += int(mask.data.sum()) * result.data.itemsize
        return result

    interpreter_builder.create_masked_load = counting
    queries, keys = (torch.zeros(16, heads, WIDTH, dtype=torch.float16) for heads in (HEADS, KV_HEADS))
    step = torch.tensor([cache.data_ptr()]), table, torch.arange(16), cached, sum(lengths) + torch.arange(16)
    decode_attention(queries, keys, keys, *step, None, 0.1, 0.0, 0)
    return loaded[0] / (sum(lengths) * cache[0].nbytes)


def pack_costs(prompt_tokens: int) -> tuple[float, float]:
    """Return the worst of a step's 16k packs: computed over visible pairs, and copies of keys over keys."""
    samples = []
    for group in range(8):
        for _ in range(8):  # completions begin alike, and part within a few tokens
            ids = (*rng.choices(range(2), k=8), *rng.choices(range(1000), k=heavy_tailed_length() - 8))
            samples.append(Sample((0,) * 20 + (group,) * prompt_tokens, ids, (True,) * len(ids)))
    pairs, copies = [], []
    for indices in split_packed(samples, 16384):
        pack = pack_sequences([samples[index].input_ids for index in indices])
        causal, levels = branches_of(pack, None, MAX_COPIED_SHARE)
        full, blocks = [branch for level in levels for branch in level], 0
        for queries, keys in causal:
            ends = range(len(keys) - len(queries) + FLASH_BLOCK, len(keys) + FLASH_BLOCK, FLASH_BLOCK)
            blocks += sum(-(-min(end, len(keys)) // FLASH_BLOCK) for end in ends)
        blocks += sum(-(-len(queries) // FLASH_BLOCK) * -(-len(keys) // FLASH_BLOCK) for queries, keys in full)
        pairs.append(blocks * FLASH_BLOCK**2 / sum(position + 1 for position in pack.positions))
        copies.append(sum(len(branch.keys) for branch in causal + full) / len(pack.positions))
    return max(pairs), max(copies)


def seconds_and_bytes(logprobs: Callable[..., Any], length: int) -> tuple[float, int]:
    """Time a forward and backward pass over one sequence, and find the peak of what it allocates."""
    sample = Sample((0,), tuple(rng.choices(range(256), k=length)), (True,) * length)

    def run() -> float:
        start = time.perf_counter()
        logprobs([sample], 1.0)[0].sum().backward()
        return time.perf_counter() - start

    seconds = min(run() for _ in range(3 if length > 2000 else 15))
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return seconds, int(torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


def print_growth() -> None:
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LanguageModel(LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, vocab_size=256, **shape)))
    model.uses_flash = True
    for name, logprobs in {"packs": model.packed_logprobs, "plain flash attention": model.plain_logprobs}.items():
        with model.using_packs(name == "packs"):
            short, long = map(partial(seconds_and_bytes, logprobs), (1600, 16000))
        print(
            f"From 1.6k to 16k tokens, {name}: {long[0] / short[0]:.1f} times the time ({long[0]:.2f} s), and "
            f"{long[1] / short[1]:.2f} times the memory ({long[1] / 1e6:.0f} MB)."
        )


if __name__ == "__main__":
    print(f"Decoding reads {decode_traffic():.2f} times the live keys and values.")
    for prompt_tokens in (200, 4000):
        pairs, copies = pack_costs(prompt_tokens)
        print(f"Prompts of {prompt_tokens}: {pairs:.2f} times the visible pairs, and {copies:.2f} copies of a key.")
    print_growth()
