"""The Triton kernels without a GPU. Triton reads TRITON_INTERPRET when it is imported, so this is a program."""

import random
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from grpo.sampling.builtin import triton_kernels
from grpo.sampling.builtin.kernel_attention import decode_attention
from grpo.sampling.builtin.scheduler import PAGE_TOKENS
from tests.support.stand_in_kernels import plain_attention

SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # of one program; 99 KB on the RTX cards of Ampere
# Heads, KV heads, and the widths of a key and a value: Qwen3, gpt-oss, Gemma 4's full layers and DeepSeek V3.
REAL_SHAPES = [(32, 8, 128, 128), (64, 8, 64, 64), (8, 1, 512, 512), (16, 16, 192, 128)]


def random_tree(rng, count):
    """Returns the slots of sequences that each share a prefix with an earlier one, and go on in scattered pages."""
    pages, sequences = rng.sample(range(400), 400), [[]]
    for _ in range(count):
        donor = rng.choice(sequences)
        slots, length = donor[: rng.randint(0, max(0, len(donor) - 1))], rng.choice([0, 1, 17, 64, 129, 300, 700])
        own = [
            page * PAGE_TOKENS + offset for page in pages[: length // PAGE_TOKENS + 1] for offset in range(PAGE_TOKENS)
        ]
        del pages[: length // PAGE_TOKENS + 1]
        sequences.append(slots + own[: length + 1])  # the last slot is for the new token
    return sequences[1:]


def compare_with_plain_attention(seed, device="cpu", dtypes=(torch.float32, torch.float16)):
    rng, dtype = random.Random(seed), dtypes[seed % len(dtypes)]
    torch.manual_seed(seed)
    kv_heads, group, width = rng.choice([1, 2]), rng.choice([1, 3, 7, 20]), rng.choice([8, 24, 64, 80, 192])
    value_width, heads = rng.choice([width, width, 40]), kv_heads * group
    window, softcap = rng.choice([0, 0, 1, 5, 200]), rng.choice([0.0, 2.0])
    sinks, sequences = rng.choice([None, torch.randn(heads).to(dtype)]), random_tree(rng, 4)

    cache = torch.full((400 * PAGE_TOKENS, kv_heads, width + value_width), torch.nan, dtype=dtype)
    written = sorted({slot for slots in sequences for slot in slots[:-1]})
    cache[written] = torch.randn(len(written), *cache.shape[1:]).to(dtype)
    queries, new = torch.randn(4, heads, width).to(dtype), torch.randn(4, *cache.shape[1:]).to(dtype)
    rows, table = rng.sample(range(6), 4), torch.zeros(6, max(map(len, sequences)), dtype=torch.long)
    for row, slots in zip(rows, sequences, strict=True):
        table[row, : len(slots)] = torch.tensor(slots)
    new_slots, expected_cache = [slots[-1] for slots in sequences], cache.clone()
    expected_cache[new_slots] = new

    cache = cache.to(device)
    step = [cache.data_ptr()], table, rows, [len(slots) - 1 for slots in sequences], new_slots
    inputs = [torch.as_tensor(part).to(device) for part in (queries, *new.split([width, value_width], dim=2), *step)]
    output = decode_attention(*inputs, None if sinks is None else sinks.to(device), 0.3, softcap, window).cpu()
    torch.testing.assert_close(cache.cpu(), expected_cache, atol=0, rtol=0, equal_nan=True)
    for index, slots in enumerate(sequences):
        states = expected_cache[slots[-window:]].split([width, value_width], dim=2)
        visible = torch.ones(1, len(states[0]), dtype=torch.bool)
        expected = plain_attention(queries[index, None], *states, visible, 0.3, softcap, sinks)[0]
        limit = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
        torch.testing.assert_close(output[index].float(), expected, atol=limit, rtol=0)


def compile_for(capability):
    for index, shape in enumerate(REAL_SHAPES):
        for dtype, itemsize in [("fp16" if capability < 80 else "bf16", 2), ("fp32", 4)][: 1 if index else 2]:
            shared, for_splits = triton_kernels.constants(*shape, itemsize, has_softcap=index == 2)
            types = dict.fromkeys(["address", "table", "rows", "cached", "new_slots"], "*i64")
            types |= {"partials": "*fp32", "log_sums": "*fp32", "table_stride": "i32", "window": "i32"}
            types |= {"scale": "fp32", "softcap": "fp32"}
            for kernel, constants in (
                (triton_kernels.attend_split, shared | for_splits),
                (triton_kernels.merge_splits, shared | ({} if index == 1 else {"sinks": None})),
            ):
                signature = {name: types.get(name, f"*{dtype}") for name in kernel.arg_names}
                source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
                options = {"num_stages": triton_kernels.STAGES}
                compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
                assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY[capability], (shape, dtype)


if __name__ == "__main__":
    for number in map(int, sys.argv[2:]):
        {"interpret": compare_with_plain_attention, "compile": compile_for}[sys.argv[1]](number)
        print("passed", number)
