"""The phases of a step: how long each takes, and which one ran out of memory."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from grpo.errors import OutOfMemory
from grpo.runtime.hardware import is_out_of_memory


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Turn running out of memory in this context into `OutOfMemory`, which names the phase."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # the frames hold the tensors that filled the memory
            raise OutOfMemory(name) from None
        raise


class PhaseTimer:
    """Adds up the seconds that are spent in each phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with phase(name):
            yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
