"""The three ways in which a decode step attends over the KV cache."""

import os
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.model.packed.attention import ScoreTransform
from grpo.sampling.builtin.cpu_attention import CpuAttention, extents_of
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Request
from tests.sampling.test_sampler import generate, run_as_on_a_gpu
from tests.support.launch import ROOT
from tests.support.stand_in_kernels import plain_attention
from tests.support.tiny import make_lm, wrap


def triton_checks(tmp_path, mode, numbers):
    variables = {"TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.sampling.triton_checks", mode, *map(str, numbers)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.stdout.count("passed") == len(numbers), done.stdout + done.stderr[-3000:]


@pytest.mark.launches
def test_the_kernels_equal_plain_pytorch_in_tritons_interpreter(tmp_path):
    triton_checks(tmp_path, "interpret", range(24))


@pytest.mark.launches
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_kernels_compile_within_the_cards_shared_memory(tmp_path, capability):
    triton_checks(tmp_path, "compile", [capability])


@pytest.mark.parametrize("seed", range(40))
def test_a_cpus_attention_equals_plain_attention_on_any_extents(seed):
    rng, count = random.Random(seed), 6
    torch.manual_seed(seed)
    width, value_width, window = 8, rng.choice([8, 8, 4, 12]), rng.choice([None, None, 1, 7])
    transform = ScoreTransform(0.4, rng.choice([None, 2.0]), rng.choice([None, torch.randn(6)]))
    prompts = [list(range(start, start + rng.randint(0, 9))) for start in (0, 10)]
    starts, lengths = sorted(rng.sample(range(20, 200, 20), count)), rng.choices([1, 5, 5, 5, 12], k=count)
    own = [list(range(start, start + length)) for start, length in zip(starts, lengths, strict=True)]
    sequences = [rng.choice(prompts) + slots for slots in rng.sample(own, count)]
    states = torch.full((200, 2, width + value_width), torch.nan)
    written = [slot for slots in sequences for slot in slots[:-1]]
    states[written] = torch.randn(len(written), 2, width + value_width)
    queries, new = torch.randn(count, 6, width), torch.randn(count, 2, width + value_width)

    extents = [extents_of(np.array([*slots, slots[-1] + 1])) for slots in sequences]  # with a slot to spare
    positions, new_slots = [len(slots) - 1 for slots in sequences], torch.tensor([slots[-1] for slots in sequences])
    attention = CpuAttention(SimpleNamespace(layers=[states]), extents, positions, new_slots, torch.arange(count))
    output = attention(0, window)(queries, *new.split([width, value_width], dim=2), transform)
    assert torch.equal(states[new_slots], new)
    for index, slots in enumerate(sequences):
        seen = states[slots[-(window or 0) :]].split([width, value_width], dim=2)
        visible = torch.ones(1, len(seen[0]), dtype=torch.bool)
        torch.testing.assert_close(output[index], plain_attention(queries[index, None], *seen, visible, *transform)[0])


class WrittenBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable or "empty" in str(func)):
            self.total += result.nbytes
        return result


def test_a_cpu_copies_no_more_for_a_token_of_a_long_sequence():
    model = wrap(make_lm(max_position_embeddings=2048))

    def for_ten_tokens(prompt_length):
        totals = []
        for tokens in (10, 20):
            with WrittenBytes() as written:
                generate(model, [Request((5, 6) * prompt_length, tokens, (seed,)) for seed in range(4)], stop_ids=())
            totals.append(written.total)
        return totals[1] - totals[0]

    assert 0 < for_ten_tokens(500) <= 1.1 * for_ten_tokens(5)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_host_walks_a_sequence_only_when_it_is_admitted(monkeypatch, as_on_a_gpu):
    model, walks = wrap(make_lm()), []
    settings = run_as_on_a_gpu(monkeypatch) if as_on_a_gpu else SamplerSettings(paged=True)
    walk = SequenceState.completion_ids.fget
    monkeypatch.setattr(SequenceState, "completion_ids", property(lambda self: walks.append(1) or walk(self)))

    def count(tokens):
        walks.clear()
        generate(model, [Request((5, 6), tokens, (seed,)) for seed in range(3)], settings, stop_ids=())
        return len(walks)

    assert count(60) == count(10)
