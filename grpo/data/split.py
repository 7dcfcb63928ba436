"""A seeded split that never puts one text on both sides."""

from collections.abc import Sequence

import numpy as np


def shuffled(count: int, *key: int) -> np.ndarray:
    return np.random.RandomState(list(key)).permutation(count)  # NumPy keeps RandomState's stream fixed


def hold_out(
    key_rows: Sequence[int], key_hashes: Sequence[int], count: int, fraction: float, seed: int
) -> tuple[list[int], list[int]]:
    """Return training indices in file order, and held-out ones shuffled. Rows that share a key stay together."""
    if not fraction:
        return list(range(count)), []
    components = _connected_components(np.asarray(key_rows), np.asarray(key_hashes), count)
    sizes = np.bincount(components, minlength=count)
    wanted = min(max(1, round(fraction * count)), count - 1)
    taken = 0
    chosen = np.zeros(count, dtype=bool)
    order = shuffled(count, seed)
    for component in order[sizes[order] > 0]:
        if taken >= wanted:
            break
        if taken + sizes[component] <= min(2 * wanted, count - 1):
            chosen[component] = True
            taken += sizes[component]
    held = chosen[components]
    return np.flatnonzero(~held).tolist(), order[held[order]].tolist()


def _connected_components(rows: np.ndarray, hashes: np.ndarray, count: int) -> np.ndarray:
    """Label each row with the first row that a chain of shared keys joins it to, by union-find."""
    parent = np.arange(count)

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    order = np.argsort(hashes, kind="stable")
    rows = rows[order]
    hashes = hashes[order]
    for index in np.flatnonzero(hashes[1:] == hashes[:-1]):
        first, second = sorted((root(rows[index]), root(rows[index + 1])))
        parent[second] = first
    while not np.array_equal(grandparent := parent[parent], parent):
        parent = grandparent
    return parent
