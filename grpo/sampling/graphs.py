"""CUDA graphs, which launch all of a token step's kernels with one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class Graphs:
    """A graph holds the addresses of the weights and the cache, so these live for one call of `generate`.

    ZeRO-3 gathers the weights to new addresses between two calls, and a block is upcast only there.
    """

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()  # shared: no step leaves a result in it
        self.by_shape: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[..., None], *shape: int) -> None:
        """`step(*shape)`. The first time runs it plainly, which warms its kernels up, and then captures it."""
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
    """A model that reads values on the host cannot be captured. Raise before CUDA notices, while it is still sound."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
