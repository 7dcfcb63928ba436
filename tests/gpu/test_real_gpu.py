"""What a pretend GPU cannot show: real kernels, graphs and NCCL."""

import pytest
import torch

from grpo.model.loading import cast_weights
from grpo.model.packed.flash_attention import has_flash
from grpo.runtime.hardware import DTYPES, native_precisions, prepare_device
from tests.model.test_flash_attention import compare_with_plain_attention
from tests.sampling.test_sampler import generate, make_requests, token_ids
from tests.support.launch import GPUS, Command, Ranks
from tests.support.tiny import FAMILIES, choose_paths, make_lm, wrap

pytestmark = [pytest.mark.gpu, pytest.mark.launches]


def compare_families():
    prepare_device(device := torch.device("cuda", 0))
    for family, (_, _, is_packed) in FAMILIES.items():
        if family == "longrope":  # the checks would pass this tiny model's original length, as with no real one
            continue
        model = wrap(make_lm(family))
        expected = token_ids(generate(model, make_requests()))
        for precision in reversed(native_precisions(device)):  # fp32 first, while the weights are not yet rounded
            cast_weights(model, DTYPES[precision], device)
            settings, fallbacks = choose_paths(model)
            assert settings.cuda_graphs == is_packed, (family, precision, fallbacks)
            assert settings.fused_layers == model.fusion.is_on == is_packed, (family, precision, fallbacks)
            if precision == "fp32":
                assert token_ids(generate(model, make_requests(), settings)) == expected, family


def test_every_family_takes_its_fast_paths_and_gives_the_cpus_tokens(tmp_path):
    Ranks(compare_families, tmp_path, on_gpu=True).wait(timeout=300)


def compare_kernels():
    from tests.sampling import triton_checks

    prepare_device(device := torch.device("cuda", 0))
    dtypes = [DTYPES[precision] for precision in native_precisions(device)]
    for seed in range(24):
        triton_checks.compare_with_plain_attention(seed, device, dtypes)
        triton_checks.compare_states_with_transformers(seed, device)
        if has_flash(device):
            compare_with_plain_attention(seed, device, dtypes[seed % 2], [None, None, 2, 6])


def test_the_attention_kernels_equal_plain_attention(tmp_path):
    Ranks(compare_kernels, tmp_path, on_gpu=True).wait(timeout=300)


def test_selftest_passes_on_up_to_two_gpus(tmp_path):
    ranks = min(2, len(GPUS))
    output = Ranks(Command(["selftest"]), tmp_path, ranks, on_gpu=True).wait(timeout=900).out
    assert "CUDA" in output and "skipped" not in output
