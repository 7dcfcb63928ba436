"""A model of torch's CUDA caching allocator, with its default settings, for the large tensors of the meta device.

It takes the smallest free block that fits, splits it, and can release a segment only when all of it is free.
"""

import weakref
from dataclasses import dataclass
from itertools import groupby

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20


@dataclass(eq=False)
class Block:
    size: int
    is_used: bool = False


class CachingAllocator(TorchDispatchMode):
    """`resident` tensors, such as the weights, lie outside `capacity`."""

    def __init__(self, capacity, resident):
        super().__init__()
        self.capacity = capacity
        self.peak = 0  # of the bytes in use
        self.segments = []  # each is a list of blocks
        for tensor in resident:
            tensor.untyped_storage().is_counted = True

    def install(self, monkeypatch):
        monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda device: self.reserved())
        monkeypatch.setattr(torch.accelerator, "memory_allocated", lambda device: self.allocated())
        monkeypatch.setattr(torch.accelerator, "empty_cache", self.empty_cache)
        monkeypatch.setattr(
            torch.accelerator, "get_memory_info", lambda device: (self.capacity - self.reserved(), self.capacity)
        )
        return self

    def reserved(self):
        return sum(block.size for segment in self.segments for block in segment)

    def allocated(self):
        return sum(block.size for segment in self.segments for block in segment if block.is_used)

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if any(block.is_used for block in segment)]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage.nbytes() > MIB and not hasattr(storage, "is_counted"):  # smaller tensors have segments of their own
            storage.is_counted = True
            weakref.finalize(storage, _free, *self._allocate(storage.nbytes()))

    def _allocate(self, size):
        fits = [(own, block) for own in self.segments for block in own if not block.is_used and block.size >= size]
        segment, block = min(fits, key=lambda fit: fit[1].size) if fits else self._new_segment(size)
        if block.size - size > MIB:
            segment.insert(segment.index(block) + 1, Block(block.size - size))
            block.size = size
        block.is_used = True
        self.peak = max(self.peak, self.allocated())
        return segment, block

    def _new_segment(self, size):
        block = Block(20 * MIB if size < 10 * MIB else size + -size % (2 * MIB))
        if self.reserved() + block.size > self.capacity:
            self.empty_cache()
        if self.reserved() + block.size > self.capacity:
            raise torch.OutOfMemoryError(f"{self.allocated() / 1e9:.1f} GB in use pin {self.reserved() / 1e9:.1f} GB")
        self.segments.append([block])
        return self.segments[-1], block


def _free(segment, block):
    block.is_used = False
    runs = [list(run) for _, run in groupby(segment, key=lambda block: block.is_used)]
    segment[:] = [own for run in runs for own in (run if run[0].is_used else [Block(sum(free.size for free in run))])]
