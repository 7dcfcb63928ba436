"""Qwen3-4B's shape on a 24 GB card: sampling and updating take turns, and each needs most of the spare memory."""

import random

import pytest
import torch
from transformers import Qwen3Config

from grpo.model.language_model import LanguageModel
from grpo.model.pretrained import skeleton
from grpo.runtime import hardware
from grpo.sampling.builtin import cache
from grpo.sampling.builtin.paged import PagedDecoder
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import Request, Sample, SamplingParams
from tests.support.caching_allocator import CachingAllocator

pytestmark = pytest.mark.slow

SPARE_BYTES = 15e9
SETTINGS = SamplerSettings(cache_tokens=65536, prefill_tokens=8192, paged=True, decode_kernel=True)


def take_steps(monkeypatch, count):
    config = Qwen3Config(
        hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_key_value_heads=8, tie_word_embeddings=True
    )
    model = LanguageModel(skeleton("qwen3", config, trust_remote_code=False))
    model.use_packs(True)
    model.checkpoint_blocks()
    model.uses_flash = True
    for weight in model.parameters():  # as under LoRA, a weight's gradient takes no memory
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    sampler = BuiltinSampler(model, SETTINGS)
    rng = random.Random(0)

    def ids(length):
        return tuple(rng.choices(range(1000), k=length))

    @torch.no_grad()
    def prefill(prompts):
        sequences = [SequenceState(n, Request(prompts[n // 8], 2048, rng_key=(n,))) for n in range(64)]
        decoder = PagedDecoder(model, sequences, SamplingParams(stop_ids=()), SETTINGS, keeps_finished=False)
        decoder._prefill(decoder.scheduler.admit())
        torch.accelerator.empty_cache()  # as the capture of a CUDA graph does
        return sum(pool.nbytes for pool in decoder.cache.pools)

    with CachingAllocator(SPARE_BYTES, [*model.parameters(), *model.buffers()]).install(monkeypatch):
        for step in range(count):
            prompts = [ids(105) for _ in range(8)]
            with sampler.sync_weights(step):
                assert prefill(prompts) > SPARE_BYTES / 2
            if step < count - 1:
                model([Sample(prompts[0], ids(2000), (True,) * 2000) for _ in range(3)], 1.0)[0].sum().backward()


def test_a_cache_in_small_tensors_can_be_allocated_again(monkeypatch):
    monkeypatch.setattr(hardware, "KEPT_IDLE_SHARE", 1)
    take_steps(monkeypatch, 3)


def test_a_cache_in_one_tensor_can_be_allocated_again_once_idle_memory_is_released(monkeypatch):
    monkeypatch.setattr(cache, "POOL_BYTES", 2**60)
    take_steps(monkeypatch, 3)


def test_with_neither_the_second_step_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr(hardware, "KEPT_IDLE_SHARE", 1)
    monkeypatch.setattr(cache, "POOL_BYTES", 2**60)
    with pytest.raises(torch.OutOfMemoryError, match=r"0\.\d GB in use pin"):
        take_steps(monkeypatch, 2)
