import pytest
import torch

from grpo.fast_paths.choose import PathChooser
from grpo.model.excerpt import Excerpt
from grpo.model.language_model import LanguageModel
from grpo.runtime.world import World
from tests.support.families import MATRIX, make_family
from tests.support.tiny import make_lm, make_sample, make_tokenizer


def blocks_that_compute(model):
    """Choose the model's paths, and return the indices of the blocks in which a layer ran."""
    seen = set()
    for index, block in enumerate(model.blocks.values()):
        for child in block.children():
            child.register_forward_hook(lambda *_, index=index: seen.add(index))
    paths = PathChooser(model, make_tokenizer(), World(torch.device("cpu")))
    paths.on_host(max_length=128)
    paths.for_forward_passes(trains=True)
    return seen


def test_the_checks_run_two_blocks_of_a_deep_model_and_leave_it_as_it_was():
    model, samples = LanguageModel(make_lm(num_hidden_layers=12)), [make_sample((5, 6), (7, 8))]
    before = model(samples, 1.0)[0]
    assert blocks_that_compute(model) == {0, 11} and model.packed
    torch.testing.assert_close(model(samples, 1.0)[0], before)


def test_each_kind_of_block_is_checked():
    kinds = ["sliding_attention"] * 4 + ["full_attention"] * 3
    model = LanguageModel(make_lm("mixed windows", num_hidden_layers=7, layer_types=kinds))
    assert blocks_that_compute(model) == {0, 4} and model.packed


def test_a_model_whose_blocks_need_each_other_is_checked_whole():
    model, made = LanguageModel(make_lm(num_hidden_layers=4)), []
    model.lm.model.layers[1].mlp.register_forward_hook(lambda *_: made.append(None))
    model.lm.model.layers[3].mlp.register_forward_hook(lambda *_: made.pop())
    assert blocks_that_compute(model) == {0, 1, 2, 3} and model.packed


@pytest.mark.parametrize("model_type", MATRIX)
def test_an_excerpt_needs_no_weight_but_its_own(model_type):
    model = LanguageModel(make_family(model_type))
    excerpt = Excerpt.of(model)
    for weight in set(model.parameters()) - set(excerpt.weights):
        weight.data = weight.new_empty(0)  # as ZeRO-3 leaves it
    with excerpt.alone():
        assert model([make_sample([5, 6], [7, 8])], 1.0)[0].isfinite().all()


def test_large_logits_in_half_precision_do_not_cost_a_model_its_packs():
    """With most blocks left out, a trained model's logits are as large as these."""
    model = LanguageModel(make_lm(num_hidden_layers=4))
    model.head.weight.data *= 100
    paths = PathChooser(model, make_tokenizer(), World(torch.device("cpu")))
    model.to(torch.bfloat16).use_packs(True)
    paths.for_forward_passes(trains=True)
    assert model.packed, paths.failures
