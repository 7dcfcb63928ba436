"""A seeded split that never puts one text on both sides."""

from collections.abc import Sequence

import numpy as np


def shuffled(count: int, *key: int) -> np.ndarray:
    return np.random.RandomState(list(key)).permutation(count)  # NumPy keeps RandomState's stream fixed


def hold_out(
    key_rows: Sequence[int], key_hashes: Sequence[int], count: int, fraction: float, seed: int
) -> tuple[list[int], list[int]]:
    """Training rows in file order, and held-out rows in random order. Rows that share a key stay together."""
    if not fraction:
        return list(range(count)), []
    families = _families(np.asarray(key_rows), np.asarray(key_hashes), count)
    sizes = np.bincount(families, minlength=count)
    wanted, taken = min(max(1, round(fraction * count)), count - 1), 0
    chosen = np.zeros(count, dtype=bool)
    order = shuffled(count, seed)
    for family in order[sizes[order] > 0]:
        if taken >= wanted:
            break
        if taken + sizes[family] <= min(2 * wanted, count - 1):
            chosen[family] = True
            taken += sizes[family]
    held = chosen[families]
    return np.flatnonzero(~held).tolist(), order[held[order]].tolist()


def _families(rows: np.ndarray, hashes: np.ndarray, count: int) -> np.ndarray:
    """For each row, the first row that a chain of shared keys joins it to."""
    parent = np.arange(count)

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    order = np.argsort(hashes, kind="stable")
    rows, hashes = rows[order], hashes[order]
    for index in np.flatnonzero(hashes[1:] == hashes[:-1]):
        first, second = sorted((root(rows[index]), root(rows[index + 1])))
        parent[second] = first
    while not np.array_equal(grandparent := parent[parent], parent):
        parent = grandparent
    return parent
