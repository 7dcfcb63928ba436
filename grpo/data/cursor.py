"""The place in the data. It is saved with each checkpoint, never derived from the step."""

from dataclasses import dataclass
from functools import lru_cache

from grpo.data.split import shuffled

_order = lru_cache(maxsize=1)(shuffled)


@dataclass(frozen=True)
class Cursor:
    epoch: int = 0
    offset: int = 0  # into the epoch's order
    draws: int = 0  # prompts drawn since the start

    def take(self, count: int, rows: int, seed: tuple[int, ...]) -> tuple[dict[int, int], "Cursor"]:
        """The next rows by their draw numbers, fewer at an epoch's end, and the cursor after them."""
        taken = _order(rows, *seed, self.epoch)[self.offset : self.offset + count].tolist()
        finished, offset = divmod(self.offset + len(taken), rows)
        return dict(enumerate(taken, self.draws)), Cursor(self.epoch + finished, offset, self.draws + len(taken))
