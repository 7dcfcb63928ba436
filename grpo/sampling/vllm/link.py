"""A process group of one trainer rank and one server's workers, and the buckets of weights that cross it.

It is apart from both sides' own groups. It uses NCCL between GPUs, and gloo otherwise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from grpo.runtime.network import address_towards
from grpo.runtime.process import environment
from grpo.sampling.vllm.meeting import Meeting

# By default, NCCL's watchdog ends the process when a peer is lost. With these, the wait raises.
NCCL_ENVIRONMENT = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


@dataclass(frozen=True)
class Manifest:
    """The tensors in one bucket, in order."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    port: int  # of the link's meeting. A late request must not take a newer link's bucket

    @classmethod
    def of(cls, bucket: dict[str, Tensor], port: int) -> Self:
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()]
        return cls(list(bucket), dtypes, [list(tensor.shape) for tensor in bucket.values()], port)


class Link:
    """All sides create theirs at the same time. Every wait ends at the meeting's timeout, with a RuntimeError."""

    def __init__(self, store: dist.Store, meeting: Meeting, rank: int, device: torch.device) -> None:
        self.meeting, self._timeout = meeting, timedelta(seconds=meeting.timeout)
        self._device = device if meeting.backend == "nccl" else torch.device("cpu")
        if meeting.backend == "nccl":
            options: Any = dist.ProcessGroupNCCL.Options()
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_towards(meeting.address))]
        options._timeout = self._timeout
        with environment(NCCL_ENVIRONMENT):
            kind: Any = dist.ProcessGroupNCCL if meeting.backend == "nccl" else dist.ProcessGroupGloo
            self._group = kind(store, rank, meeting.size, options)
        self._broadcast(torch.zeros(1, device=self._device)).wait(self._timeout)  # NCCL connects on first use

    def start_sending(self, tensors: Sequence[Tensor]) -> dist.Work:
        return self._broadcast(torch.cat([tensor.to(self._device).reshape(-1).view(torch.uint8) for tensor in tensors]))

    def receive(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        dtypes = [getattr(torch, name) for name in manifest.dtypes]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(manifest.shapes, dtypes, strict=True)]
        bucket = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        self._broadcast(bucket).wait(self._timeout)
        parts = zip(manifest.names, bucket.split(sizes), dtypes, manifest.shapes, strict=True)
        # A copy is aligned, and vLLM may keep it without keeping the whole bucket.
        return ((name, part.clone().view(dtype).view(shape)) for name, part, dtype, shape in parts)

    def close(self) -> None:
        self._group.abort()

    def _broadcast(self, tensor: Tensor) -> dist.Work:
        return self._group.broadcast([tensor], dist.BroadcastOptions())
