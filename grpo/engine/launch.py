"""Join the other ranks, under DeepSpeed's launcher, torchrun, Accelerate's launcher, srun or plain Python."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache

import deepspeed
import torch.distributed as dist

from grpo.runtime.hardware import local_device, prepare_device
from grpo.runtime.process import environment, leave_alone, on_leaving
from grpo.runtime.rendezvous import loopback_variables, make_store, port_in_use
from grpo.runtime.world import World

# Ranks sample and score on their own, so one may wait long for another.
TIMEOUT = timedelta(hours=2)


@contextmanager
def joined_world() -> Iterator[World]:
    """Join the ranks. Without a launcher, set a launcher's variables meanwhile, since DeepSpeed and vLLM read them."""
    alone = {} if "RANK" in os.environ else {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    with environment(alone), environment(loopback_variables()):
        try:
            yield join_world()
        except BaseException:
            leave_alone()
            raise


@cache
def join_world() -> World:
    """Join the process group until the process ends. A launcher's variables must be set."""
    # DeepSpeed calls collectives by names that torch has deprecated, and every rank would say so.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    device = local_device()
    prepare_device(device)
    if device.type == "cpu":
        # DeepSpeed would compile a shared-memory op: a minute, a compiler, and a stale lock if it is killed.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed refuses fp16 on most CPUs and on cards such as the P100, though torch runs fp16 there.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    backend = "gloo" if device.type == "cpu" else deepspeed.get_accelerator().communication_backend_name()
    if not dist.is_initialized():  # a script may have done so
        _start_process_group(backend)
    deepspeed.init_distributed(dist_backend=backend, timeout=TIMEOUT)
    on_leaving(_leave_world)
    return with_new_group(World(device, dist.get_rank(), dist.get_world_size()))


def _start_process_group(backend: str) -> None:
    """Start the default group. It is bound to no device, so NCCL chooses its interface only at the first collective."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    try:
        store = make_store(rank, size, TIMEOUT)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise port_in_use() from None


def with_new_group(world: World) -> World:
    """Return the same ranks in a new process group, for collectives that run concurrently with those of `world`."""
    return replace(world, group=dist.new_group(backend="gloo", timeout=TIMEOUT)) if world.size > 1 else world


def _leave_world() -> None:
    """Destroy the process group. NCCL warns if one still exists when the process ends."""
    if dist.is_initialized():
        dist.destroy_process_group()
