"""Under LongRoPE, the update scores each token with the frequencies that the sampler had for it."""

import pytest
import torch

from tests.model.test_log_probs import random_samples
from tests.support.launch import assert_identical
from tests.support.tiny import make_lm, save_model, token_by_token_logprobs, wrap


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize("runs_both_ropes", [False, True])
def test_a_batch_may_hold_short_long_and_crossing_samples(is_packed, runs_both_ropes):
    model, lm = wrap(make_lm("longrope")), make_lm("longrope")
    model.use_packs(is_packed)
    model.runs_both_ropes = runs_both_ropes
    samples = random_samples(1, holes=True)
    for batch in (samples, [sample for sample in samples if len(sample.input_ids) < 10]):
        expected = [
            token_by_token_logprobs(lm, sample.prompt_ids, sample.completion_ids)[torch.tensor(sample.loss_mask)]
            for sample in batch
        ]
        torch.testing.assert_close(model(batch, 1.0)[0], torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.launches
@pytest.mark.parametrize(("stage", "settings"), [(1, {}), (3, {"gradient_checkpointing": True})])
def test_the_sampler_and_the_update_agree_across_the_limit(toy, tmp_path, stage, settings):
    model = save_model(tmp_path / "phi", make_lm("longrope"))
    runs = [toy(name, model=model, save_steps=2, **settings) for name in ("unbroken", "resumed")]
    runs[0].train(ranks=2, stage=stage)
    assert max(runs[0].column("completion_length")) > 7 and max(runs[0].column("sampler_gap")) < 1e-5
    assert runs[0].column("kl")[0] == 0
    runs[1].train("--resume", runs[0].path / "checkpoint-2", "--output_dir", runs[1].path, ranks=2, stage=stage)
    assert_identical(runs[1].tensors(3), runs[0].tensors(3))
