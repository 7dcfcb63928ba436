"""The internals of DeepSpeed that grpo/engine reaches for still exist, and take the same arguments.

Some are used only by rare runs, such as LoRA on experts under ZeRO-3. Others are overwritten, which never raises.
"""

import inspect

import deepspeed
import pytest
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

METHODS = [
    (deepspeed.zero.Init, "_convert_to_zero_parameters", ["param_list"]),
    (parameter_offload.DeepSpeedZeRoOffload, "get_param_coordinator", []),
    (PartitionedParameterCoordinator, "is_invalid_trace", []),
    (PartitionedParameterCoordinator, "_invalidate_trace", []),
    (PartitionedParameterCoordinator, "_clean_inflight_param_registry", []),
    (DeepSpeedZeroOptimizer_Stage3, "override_loss_scale", ["loss_scale"]),
    (DeepSpeedZeroOptimizer, "override_loss_scale", ["loss_scale"]),
    (DeepSpeedZeroOptimizer, "_lazy_init_hp_params_optimizer_state", []),
    (type(deepspeed.get_accelerator()), "is_fp16_supported", []),
]


@pytest.mark.parametrize(("owner", "name", "required"), METHODS)
def test_a_method_keeps_its_name_and_its_required_arguments(owner, name, required):
    parameters = inspect.signature(getattr(owner, name)).parameters.values()
    assert [each.name for each in parameters if each.default is each.empty] == ["self", *required]


def test_zero_3_can_still_partition_all_weights():
    assert callable(DeepSpeedZeroOptimizer_Stage3._partition_all_parameters)  # a decorator hides its signature


def test_the_running_modules_are_in_a_global_list():
    assert isinstance(parameter_offload.FWD_MODULE_STACK, list)
