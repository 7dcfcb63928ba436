"""The devices that a run is planned for, which this machine may lack."""

from dataclasses import dataclass
from typing import Self

import torch

from grpo.model.packed import flash_attention
from grpo.runtime.hardware import free_bytes, free_host_bytes, local_ranks, total_bytes
from grpo.runtime.triton_support import has_triton
from grpo.runtime.world import World


@dataclass(frozen=True)
class Target:
    device: torch.device
    ranks: int
    free_bytes: float  # on the rank that has the least
    total_bytes: float
    has_flash: bool = True
    has_triton: bool = True
    host_ranks: int = 1  # the ranks on one machine
    free_host_bytes: float | None = None  # of a whole machine, if that is known

    @classmethod
    def here(cls, world: World, ranks: int) -> Self:
        """Describe this machine's device. `grpo check --ranks N` is one process, and stands for N on this machine."""
        device = world.device
        return cls(
            device,
            ranks,
            free_bytes=min(world.gather(free_bytes(device))),
            has_flash=flash_attention.has_flash(device),
            has_triton=has_triton(),
            host_ranks=local_ranks() if ranks == world.size else ranks,
            free_host_bytes=min(world.gather(free_host_bytes() * local_ranks())),
            total_bytes=total_bytes(device),
        )

    @classmethod
    def of_cards(cls, ranks: int, gigabytes: float, has_flash: bool = True) -> Self:
        """Describe NVIDIA cards. Those before the Ampere generation lack flash attention."""
        return cls(torch.device("cuda"), ranks, gigabytes * 1e9, gigabytes * 1e9, has_flash)

    @property
    def is_gpu(self) -> bool:
        return self.device.type != "cpu"
