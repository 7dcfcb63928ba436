"""What DeepSpeed does that grpo/engine works around. When one of these fails, its workaround may go."""

from functools import partial

import deepspeed
import pytest
import torch
from deepspeed import utils

from grpo.engine.launch import join_world
from tests.support.launch import Ranks

pytestmark = pytest.mark.launches


def make_engine(stage, **config):
    join_world()
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 3)
    optimizer = torch.optim.AdamW([{"params": [layer.weight]}, {"params": [layer.bias]}])
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}} | config
    return deepspeed.initialize(model=layer, optimizer=optimizer, config=config)[0], layer


def backward(engine, factor=1.0):
    engine.backward(engine(torch.ones(1, 3)).sum() * factor)


def stage_0_lets_nan_reach_the_weights():
    engine, layer = make_engine(0)
    backward(engine, torch.nan)
    engine.step()
    assert layer.weight.isnan().all()


def stage_1_with_fp32_accumulation_has_another_optimizer():
    engine, _ = make_engine(1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    assert not hasattr(engine.optimizer, "has_overflow")


def zero_grad_does_not_discard():
    engine, _ = make_engine(2)
    engine.set_gradient_accumulation_boundary(False)
    backward(engine)
    engine.zero_grad()
    engine.set_gradient_accumulation_boundary(True)
    backward(engine, 0)
    engine.step()
    assert engine.get_global_grad_norm() > 0


def the_second_groups_state_is_not_linked():
    engine, layer = make_engine(1)
    backward(engine)
    engine.step()
    with pytest.raises(ValueError):
        utils.safe_get_full_optimizer_state(layer.bias, "exp_avg")


def an_exception_leaves_the_hooks_off():
    engine, _ = make_engine(3)
    with pytest.raises(KeyError), deepspeed.runtime.zero.unwrap_model_for_generation(engine):
        raise KeyError
    assert not engine.optimizer.parameter_offload.forward_hooks


def setting_an_odd_sized_tensor_fails_on_the_last_rank():
    engine, layer = make_engine(3)
    set_bias = partial(utils.safe_set_full_fp32_param, layer.bias, torch.zeros(3))
    if engine.global_rank == 1:
        pytest.raises(RuntimeError, set_bias)
    torch.distributed.barrier()


@pytest.mark.parametrize(
    ("behaviour", "ranks"),
    [
        (stage_0_lets_nan_reach_the_weights, 1),
        (stage_1_with_fp32_accumulation_has_another_optimizer, 1),
        (zero_grad_does_not_discard, 1),
        (the_second_groups_state_is_not_linked, 1),
        (an_exception_leaves_the_hooks_off, 1),
        (setting_an_odd_sized_tensor_fails_on_the_last_rank, 2),
    ],
)
def test_it_still_holds(tmp_path, behaviour, ranks):
    Ranks(behaviour, tmp_path, ranks).wait(code=0)
