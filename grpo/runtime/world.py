"""How ranks exchange results and fail together."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from grpo.errors import GrpoError, Interrupted

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. All ranks must call every method but `shard`, in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None  # a gloo group, so that exchanging Python objects never waits for the device

    def gather(self, value: T) -> list[T]:
        """All-gather a Python object: return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, value: Any) -> Any:
        """Return the value of the lowest rank that has one, or None."""
        return next((each for each in self.gather(value) if each), None)

    def together(self, work: Callable[[], T]) -> T:
        """Run work that uses no collective. If it fails on any rank, raise on all, so that none is left waiting."""
        try:
            result = work()
        except (GrpoError, Interrupted) as error:
            raise self.first(error) from None
        except Exception:
            self.gather(RuntimeError(f"Rank {self.rank} failed:\n{traceback.format_exc()}"))
            raise
        failure = self.first(None)
        if failure:
            raise failure
        return result

    def on_rank0(self, work: Callable[[], T]) -> T:
        """Run work on rank 0, and broadcast its result or its error."""
        result: Any = self.together(lambda: work() if self.rank == 0 else None)
        return self.gather(result)[0]

    def shard(self, items: Sequence[T]) -> list[T]:
        """Return this rank's shard of items that every rank has."""
        return list(items[self.rank :: self.size])

    def merge(self, shard: list[T]) -> list[T]:
        """Invert `shard`: all-gather the shards, and return their items in the original order."""
        shards = self.gather(shard)
        total = sum(map(len, shards))
        return [shards[index % self.size][index // self.size] for index in range(total)]
