"""The auxiliary loss that balances a mixture's experts."""

from dataclasses import replace

import pytest
import torch

from grpo.model.experts import aux_loss_coef
from tests.model.test_log_probs import random_samples
from tests.support.families import make_family
from tests.support.launch import slow
from tests.support.tiny import make_lm, save_model
from tests.training.test_learner import PlainEngine, make_learner


@pytest.mark.parametrize(
    ("model_type", "is_packed"),
    [("qwen3_moe", True), ("qwen3_moe", False), slow("gpt_oss", True), slow("granitemoehybrid", True)],
)
def test_it_is_that_of_transformers_on_the_whole_batch(model_type, is_packed):
    samples = [replace(sample, group=index % 3) for index, sample in enumerate(random_samples(0))]
    engine = PlainEngine(make_family(model_type))
    engine.model.use_packs(is_packed)
    stats = make_learner(engine, beta=0, router_aux_loss_coef=0.5).step(samples, learning_rate=0.0)

    lm = make_family(model_type)
    rows = [torch.tensor(sample.input_ids) for sample in samples]
    ids, mask = (torch.nn.utils.rnn.pad_sequence(own, batch_first=True) for own in (rows, [row >= 0 for row in rows]))
    expected = lm(ids, attention_mask=mask.long(), output_router_logits=True, use_cache=False).aux_loss
    (0.5 * expected).backward()
    assert stats.token_metrics["aux_loss"] == pytest.approx(expected.item(), rel=1e-4)
    gradient = {name: weight.grad for name, weight in lm.named_parameters() if weight.grad is not None}
    torch.testing.assert_close({name: engine.gradients[0][name] for name in gradient}, gradient, atol=1e-6, rtol=1e-3)


def test_auto_is_the_models_own_and_a_dense_model_has_none(toy):
    assert aux_loss_coef("auto", make_family("gpt_oss")) == 0.001
    assert aux_loss_coef("auto", make_family("llama")) == 0
    dense_granite = make_lm("granitemoehybrid", layer_types=["attention"] * 2, num_local_experts=0, mamba_n_heads=8)
    assert dense_granite.config.router_aux_loss_coef and aux_loss_coef("auto", dense_granite) == 0
    assert "returns no router logits" in toy().refusal("--router_aux_loss_coef", 0.1)


@pytest.mark.launches
def test_it_does_not_depend_on_the_layout(toy, tmp_path):
    model = save_model(tmp_path / "moe", make_family("qwen3_moe"))
    settings = {"model": model, "router_aux_loss_coef": 0.5, "max_steps": 2, "lora_rank": 2, "prompts_per_step": 1}
    alone = toy("alone", **settings)
    sharded = toy("sharded", **settings, gradient_checkpointing=True, micro_batch_tokens=20)
    alone.train()
    sharded.train(ranks=2, stage=3)
    for key in ("aux_loss", "grad_norm"):
        assert sharded.column(key) == pytest.approx(alone.column(key), rel=1e-3)
