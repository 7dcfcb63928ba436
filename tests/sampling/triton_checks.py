"""The Triton kernels without a GPU. Triton reads TRITON_INTERPRET when it is imported, so this is a program."""

import random
import sys

import torch
import triton
from torch.utils._pytree import tree_map_only
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from grpo.model.packed.recurrences import GatedDeltaRule, Mamba2
from grpo.sampling.builtin import triton_kernels, triton_states
from grpo.sampling.builtin.kernel_attention import decode_attention
from grpo.sampling.builtin.scheduler import PAGE_TOKENS
from grpo.sampling.builtin.states import StepRows, step_in_place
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
    if seed % 3 == 0:  # values with gaps between their rows, as a joined projection leaves them
        inputs[2] = torch.stack([inputs[2], inputs[2] + 1], dim=1)[:, 0]
    output = decode_attention(*inputs, None if sinks is None else sinks.to(device), 0.3, softcap, window).cpu()
    torch.testing.assert_close(cache.cpu(), expected_cache, atol=0, rtol=0, equal_nan=True)
    for index, slots in enumerate(sequences):
        states = expected_cache[slots[-window:]].split([width, value_width], dim=2)
        visible = torch.ones(1, len(states[0]), dtype=torch.bool)
        expected = plain_attention(queries[index, None], *states, visible, 0.3, softcap, sinks)[0]
        limit = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
        torch.testing.assert_close(output[index].float(), expected, atol=limit, rtol=0)


def compare_states_with_transformers(seed, device="cpu"):
    """One token of the delta rule or of Mamba-2, in place, against transformers' own step on a copy of the states."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    key_heads, group = rng.choice([1, 2]), rng.choice([1, 3])
    key_width, width, heads = rng.choice([4, 24, 64]), rng.choice([8, 40, 64]), key_heads * group
    value = torch.randn(3, heads, 2 * width)[:, :, :width]
    query, key = torch.randn(2, 3, key_heads, key_width)
    if seed % 2:
        recurrence = Mamba2(modeling_mamba2, -torch.rand(heads), torch.randn(heads), 8)
        inputs = [value, torch.rand(3, heads), key, query]
    else:
        recurrence = GatedDeltaRule(modeling_qwen3_5, normalises=seed % 4 == 0)
        query, key = (own.repeat_interleave(group, 1) for own in (query, key))
        inputs = [value, query, key, -torch.rand(3, heads), torch.rand(3, heads)]
    pool = torch.randn(6, *recurrence.zero_state(inputs).shape)
    reads, writes = torch.tensor([[4, 0, 2], [4, 5, 2]])  # the second sequence has finished, and keeps its state
    expected, states = recurrence.step(inputs, pool[reads])
    expected_pool = pool.index_copy(0, writes, states)

    pool, rows, inputs, fields = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(device), (pool, (reads, writes), inputs, tuple(recurrence))
    )
    output = step_in_place(pool, StepRows(*rows), recurrence._make(fields), inputs)
    torch.testing.assert_close(output.cpu(), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(pool.cpu(), expected_pool, atol=1e-4, rtol=1e-4)


def compile_states_for(capability):
    """Qwen3.5's delta rule, and Granite 4's Mamba-2."""
    delta_rule = (32, 16, 128, 128, (2**19, 2**14, 128, 1), True, True)
    mamba = (48, 1, 128, 64, (393216, 8192, 1, 128), False, False)
    for shape in (delta_rule, mamba):
        constants = triton_states.constants(*shape)
        types = {"pool": "*fp32", "reads": "*i64", "writes": "*i64", "log_decays": "*fp32"}
        signature = {name: types.get(name, "*fp16") for name in triton_states.advance.arg_names}
        source = ASTSource(triton_states.advance, signature | dict.fromkeys(constants, "constexpr"), constants)
        assert triton.compile(source, GPUTarget("cuda", capability, 32)).metadata.shared <= SHARED_MEMORY[capability]


def compile_for(capability):
    compile_states_for(capability)
    for index, shape in enumerate(REAL_SHAPES):
        for dtype, itemsize in [("fp16" if capability < 80 else "bf16", 2), ("fp32", 4)][: 1 if index else 2]:
            shared, for_splits = triton_kernels.constants(*shape, itemsize, has_softcap=index == 2)
            types = dict.fromkeys(["address", "table", "rows", "cached", "new_slots"], "*i64")
            types |= {"partials": "*fp32", "log_sums": "*fp32", "table_stride": "i32", "window": "i32"}
            types |= {"value_stride": "i32", "scale": "fp32", "softcap": "fp32"}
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
        if sys.argv[1] == "compile":
            compile_for(number)
        else:
            compare_with_plain_attention(number)
            compare_states_with_transformers(number)
        print("passed", number)
