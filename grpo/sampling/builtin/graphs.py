"""CUDA graphs, which launch all of a decode step's kernels with one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class Graphs:
    """One CUDA graph for each shape. A graph holds the address of every tensor that its step touches."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()  # shared: no step leaves a result in it
        self.by_shape: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[..., None], *shape: int) -> None:
        """Replay `step(*shape)`. The first call runs it eagerly, which warms its kernels up, and then captures it."""
        if graph := self.by_shape.get(shape):
            graph.replay()
            return
        step(*shape)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may call CUDA meanwhile. A capture that fails would leave its own stream current.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"),
            _raising_on_host_sync(),
        ):
            step(*shape)
        self.by_shape[shape] = graph


@contextmanager
def _raising_on_host_sync() -> Iterator[None]:
    """Raise at a host sync, which cannot be captured, before CUDA notices it and while its state is still sound."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
