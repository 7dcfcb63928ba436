import pytest
import torch

from grpo.model.loading import cast_weights
from grpo.model.upcast import block_of, upcast, watch
from tests.sampling.test_sampler import generate, make_requests
from tests.support.families import make_family
from tests.support.faults import overflowing_lm
from tests.support.tiny import make_lm, make_sample, plain_logprobs, wrap

SAMPLE = make_sample(tuple(range(5, 15)), tuple(range(20, 30)))


def in_fp16(lm):
    model = wrap(lm)
    cast_weights(model, torch.float16, torch.device("cpu"))
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2", "learned positions", "sliding window"])
def test_an_overflowing_block_is_found_and_computed_in_fp32(family):
    model = in_fp16(overflowing_lm(family))
    with watch(model) as found:
        assert not model([SAMPLE], 1.0)[0].isfinite().all()
    assert ".0.mlp" in found[0]
    upcast(model, [block_of(model, found[0])])
    logprobs = model([SAMPLE], 1.0)[0]
    torch.testing.assert_close(
        logprobs, plain_logprobs(overflowing_lm(family), SAMPLE.prompt_ids, SAMPLE.completion_ids), atol=0.02, rtol=0
    )
    logprobs.mean().backward()
    assert all(weight.grad.isfinite().all() and weight.dtype == torch.float16 for weight in model.parameters())


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_promoted_residual_stream_survives_a_block_that_casts_it_to_its_norms_dtype(is_checkpointed):
    lms = [make_family("nemotron_h") for _ in range(2)]
    for lm in lms:
        weight = lm.model.layers[0].mixer.out_proj.weight.data
        weight *= 6e4 / weight.abs().max()
    model = in_fp16(lms[0])
    if is_checkpointed:
        model.checkpoint_blocks()
    assert not model([SAMPLE], 1.0)[0].isfinite().all()
    upcast(model, [next(iter(model.blocks))])
    logprobs = model([SAMPLE], 1.0)[0]
    expected = plain_logprobs(lms[1], SAMPLE.prompt_ids, SAMPLE.completion_ids)
    torch.testing.assert_close(logprobs, expected, atol=0.05, rtol=0)
    logprobs.mean().backward()
    assert model.head.weight.grad.isfinite().all()


def test_query_and_key_biases_near_300_do_not_overflow_attention_scores():
    lm = make_lm("qwen2")
    for layer in lm.model.layers:
        layer.self_attn.q_proj.bias.data.fill_(300)
        layer.self_attn.k_proj.bias.data.fill_(300)
    model = in_fp16(lm)
    assert model.packed
    assert model([SAMPLE], 1.0)[0].isfinite().all()
    [completion] = generate(model, make_requests([SAMPLE.prompt_ids], 1, 8), stop_ids=())
    assert len(completion.token_ids) == 8
