import atexit
import os
import sys
from functools import partial
from unittest.mock import Mock

import psutil
import pytest
import torch
import torch.distributed as dist

from grpo.engine.engine import Engine
from grpo.engine.launch import joined_world
from grpo.errors import InputError
from grpo.runtime import hardware, triton_support
from grpo.sampling.builtin.sampler import BuiltinSampler
from tests.support import pretend_gpu
from tests.support.launch import Ranks, grpo
from tests.support.vllm_servers import StandIn

CPU = torch.device("cpu")


def plug_in(bus, vendor, kind):
    (card := bus / f"{vendor}-{kind}").mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    (card / "class").write_text(f"{kind}\n")


def test_only_an_nvidia_gpu_that_is_not_hidden_gives_the_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "PCI_BUS", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    plug_in(tmp_path, "0x1a03", "0x030000"), plug_in(tmp_path, "0x10de", "0x040300")  # a console's chip; audio
    assert hardware.unused_gpu_warning(CPU) is None
    plug_in(tmp_path, "0x10de", "0x030200")
    assert "GPU THAT TORCH CANNOT USE" in hardware.unused_gpu_warning(CPU)
    assert hardware.unused_gpu_warning(torch.device("cuda")) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.unused_gpu_warning(CPU) is None


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040).", "Install a build"),
        ("CUDA error: CUDA driver version is insufficient for CUDA runtime version", "Install a build"),
        ("CUDA error: no kernel image is available for execution on the device", "Install a build"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "nvidia-smi"),
    ],
)
def test_a_card_that_torch_lists_and_cannot_use_gets_the_right_advice(monkeypatch, message, advice):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.accelerator, "set_device_index", Mock(side_effect=RuntimeError(message)))
    with pytest.raises(InputError, match=advice):
        hardware.prepare_device(torch.device("cuda", 0))


def test_without_pythons_headers_triton_is_not_counted_on_even_by_torch(monkeypatch, tmp_path):
    overrides = Mock()
    monkeypatch.setitem(sys.modules, "torch._native.triton_utils", overrides)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("sysconfig.get_path", lambda *_: tmp_path)
    for has_headers in (False, True):
        triton_support.avoid_unusable_triton()
        assert triton_support.has_triton() == has_headers
        assert has_headers or "Python.h" in triton_support.triton_problem()
        overrides.deregister_op_overrides.assert_called_once()
        (tmp_path / "Python.h").touch()


def test_torch_still_has_the_switch_for_its_triton_operators():
    assert torch.__version__ < "2.13" or callable(sys.modules["torch._native.triton_utils"].deregister_op_overrides)


def use_bus(path):
    hardware.PCI_BUS = path
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)


@pytest.mark.launches
def test_the_commands_show_the_warning(toy, tiny_model, tmp_path):
    plug_in(tmp_path / "bus", "0x10de", "0x030200")
    run, faults = toy(max_steps=1), [partial(use_bus, tmp_path / "bus")]
    assert "CANNOT USE" in run.train(faults=faults).out
    assert "CANNOT USE" in grpo(tmp_path, "generate", "--model", tiny_model, "--prompt", "a", faults=faults).err


def test_an_operation_with_no_deterministic_kernel_names_the_setting():
    message = "no deterministic put_.*\nSet deterministic to false"
    with pytest.raises(InputError, match=message), hardware.deterministic_algorithms(True):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert not torch.are_deterministic_algorithms_enabled()


def report_switches():
    def reporting(name, method):
        def call(*args):
            print(name, torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.cudnn_sdp_enabled())
            return method(*args)

        return call

    pretend_gpu.install()
    Engine.backward = reporting("backward:", Engine.backward)
    BuiltinSampler.generate = reporting("sampler:", BuiltinSampler.generate)


@pytest.mark.launches
@pytest.mark.parametrize("deterministic", [True, False])
def test_only_the_update_is_deterministic_and_cudnn_attention_is_off(toy, deterministic):
    lines = toy(max_steps=2, deterministic=deterministic).train(faults=[report_switches]).out.splitlines()
    reports = {line for line in lines if line.startswith(("backward:", "sampler:"))}
    assert reports == {f"backward: {deterministic} False", "sampler: False False"}


@pytest.mark.launches
def test_the_switch_stays_off_while_rewards_run_beside_the_update(toy, tiny_model):
    with StandIn(tiny_model) as server:
        output = toy(max_steps=1, max_staleness=1).train(*server.flags, faults=[report_the_backward_pass]).out
    assert "backward: False" in output and "backward: True" not in output


def report_the_backward_pass():
    backward = Engine.backward
    Engine.backward = lambda *args: print("backward:", torch.are_deterministic_algorithms_enabled()) or backward(*args)


def join_and_exit():
    with joined_world():
        pass
    assert dist.is_initialized(), "a script may train again"
    atexit._run_exitfuncs()
    assert not dist.is_initialized()


@pytest.mark.launches
def test_the_process_group_is_destroyed_at_exit(tmp_path):
    Ranks(join_and_exit, tmp_path, size=2).wait()


def print_what_stays_after_a_free():
    def kept_megabytes():
        before = psutil.Process().memory_info().rss
        torch.ones(2**28, dtype=torch.uint8)
        return (psutil.Process().memory_info().rss - before) // 2**20

    hardware.prepare_device(torch.device("cpu"))
    print(kept_megabytes() > 128)
    with hardware.keeping_all_freed_memory():
        print(kept_megabytes() > 128)


@pytest.mark.launches
def test_the_largest_tensors_memory_is_kept_only_on_request(tmp_path):
    assert Ranks(print_what_stays_after_a_free, tmp_path).wait().out.split() == ["False", "True"]
