"""The KV cache's page allocator. A slot holds one token, and page p is the PAGE_TOKENS slots from p * PAGE_TOKENS."""

import numpy as np

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return max(0, -(-tokens // PAGE_TOKENS))


class Pages:
    """Reference counts of the pages. A page is free once no sequence holds a slot in it."""

    def __init__(self, count: int) -> None:
        self.holders = np.zeros(count, dtype=np.int64)
        self.free = list(reversed(range(count)))  # the lowest go first, so pages that are taken together are adjacent

    def take(self, count: int) -> np.ndarray:
        """Allocate `count` free pages, and return their slots."""
        pages = np.array([self.free.pop() for _ in range(count)], dtype=np.int64)
        self.holders[pages] = 1
        return (pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()

    def share(self, slots: np.ndarray) -> None:
        self.holders[np.unique(slots // PAGE_TOKENS)] += 1

    def release(self, slots: np.ndarray) -> None:
        pages = np.unique(slots // PAGE_TOKENS)
        self.holders[pages] -= 1
        self.free += pages[self.holders[pages] == 0].tolist()
        self.free.sort(reverse=True)
