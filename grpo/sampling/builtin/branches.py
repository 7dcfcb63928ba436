"""Decode sequences that fork, as a beam search needs. Each prompt is the root of a tree, whose branches grow in step.

A branch names its parent among the branches of the step before. The prompt ABC has one branch at first, which reads C:

    step   parents   tokens   branches            keys     each branch sees
    0      0         C        ABC                 ABC      1 1 1
    1      0 0       x y      ABCx ABCy           ABCxy    1 1 1 1 .    1 1 1 . 1
    2      1 1       u v      ABCyu ABCyv         ABCyuv   1 1 1 1 1 .  1 1 1 1 . 1      No branch sees x any more.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from grpo.model.language_model import LanguageModel
from grpo.model.packed.attention import KEYS_MULTIPLE, round_up
from grpo.sampling.builtin.cache import PagedCache
from grpo.sampling.builtin.gathered_attention import GatheredAttention
from grpo.sampling.builtin.padded import cache_name
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.sampling.builtin.states import StateCache, StepRows
from grpo.types import Ids, Request


class Growth(NamedTuple):
    """One tree's branches for the next step. A tree that is finished has none."""

    parents: list[int]
    tokens: list[int]


class Branches(Protocol):
    def step(self, growths: Sequence[Growth]) -> Tensor:
        """Run each tree's new branches, and return the next token's logits [branches, vocabulary], tree after tree."""


def trees_at_once(model: LanguageModel, settings: SamplerSettings, width: int, slots: int) -> int:
    """Return how many trees to decode together, if each has up to `width` branches and fills `slots` of the cache."""
    if not settings.paged or model.has_states:  # a hybrid's states are large, and each branch has its own
        return 1
    return max(1, min(settings.max_sequences // width, settings.cache_tokens // slots))


def open_branches(
    model: LanguageModel, settings: SamplerSettings, prompts: Sequence[Ids], width: int, steps: int
) -> Branches:
    """Prefill the prompts, for at most this many steps of `width` branches each."""
    if settings.paged:
        return PagedBranches(model, prompts, width, steps, settings.prefill_tokens)
    [prompt] = prompts
    return PaddedBranches(model, prompt, use_cache=settings.stock_cache)


class _Tree:
    """The keys that a tree's branches see. Its slots and its rows of recurrent states are consecutive."""

    def __init__(self, cached_tokens: int, first_slot: int, first_row: int) -> None:
        self.first_row = first_row
        self.slots = np.arange(first_slot, first_slot + cached_tokens)
        self.next_slot = first_slot + cached_tokens
        self.position = cached_tokens - 1  # of the newest tokens
        self.key_positions = np.arange(cached_tokens)
        self.visible = np.ones((1, cached_tokens), dtype=bool)  # [branches, keys]

    def grow(self, parents: list[int]) -> np.ndarray:
        """Replace the branches by children of these parents, and return the children's slots."""
        count = len(parents)
        inherited = self.visible[parents]
        is_seen = inherited.any(axis=0)
        new_slots = np.arange(self.next_slot, self.next_slot + count)
        self.next_slot += count
        self.position += 1
        self.slots = np.concatenate([self.slots[is_seen], new_slots])
        self.key_positions = np.concatenate([self.key_positions[is_seen], np.full(count, self.position)])
        self.visible = np.hstack([inherited[:, is_seen], np.eye(count, dtype=bool)])
        return new_slots

    def distances(self) -> np.ndarray:
        return np.where(self.visible, self.position - self.key_positions, -1)


class PagedBranches:
    """Trees in the paged KV cache, where a branch shares its ancestors' keys. Each tree is one tile of attention."""

    def __init__(
        self, model: LanguageModel, prompts: Sequence[Ids], width: int, steps: int, prefill_tokens: int
    ) -> None:
        self.model = model
        self.trees = []
        roots = []
        slots = 0
        for index, prompt in enumerate(prompts):
            tree = _Tree(len(prompt) - 1, first_slot=slots, first_row=index * width)
            root = SequenceState(index, Request(prompt, steps, rng_key=()))
            root.add_slots(tree.slots)
            root.state_row = tree.first_row
            self.trees.append(tree)
            roots.append(root)
            slots += len(prompt) + width * steps
        self.cache = PagedCache(model, slots, StateCache(len(prompts) * width, len(model.blocks), model.device))
        self.cache.prefill(dict.fromkeys(roots, 0), prefill_tokens)

    def step(self, growths: Sequence[Growth]) -> Tensor:
        growing = []
        columns = []
        for tree, (parents, tokens) in zip(self.trees, growths, strict=True):
            if parents:
                new_slots = tree.grow(parents)
                depths = np.full(len(parents), tree.position)
                read_rows = tree.first_row + np.array(parents)
                written_rows = tree.first_row + np.arange(len(parents))
                columns.append(np.stack([tokens, depths, new_slots, read_rows, written_rows]))
                growing.append(tree)
        token_ids, positions, slots, reads, writes = self._on_device(np.hstack(columns))
        mixers = self.cache.mixers(self._attention(growing, slots), StepRows(reads, writes))
        return self.model.next_logits(token_ids, positions, mixers)

    def _attention(self, trees: Sequence[_Tree], new_slots: Tensor) -> GatheredAttention:
        """Pad the trees to tiles of one size. Padding repeats a tree's last branch, and masks its added keys."""
        queries = max(len(tree.visible) for tree in trees)
        keys = round_up(max(len(tree.slots) for tree in trees), KEYS_MULTIPLE)
        slots = []
        distances = []
        to_tiles = []
        from_tiles: list[int] = []
        for tile, tree in enumerate(trees):
            count, own_keys = tree.visible.shape
            padded = np.arange(queries).clip(max=count - 1)
            slots.append(np.pad(tree.slots, (0, keys - own_keys), mode="edge"))
            distances.append(np.pad(tree.distances()[padded], ((0, 0), (0, keys - own_keys)), constant_values=-1))
            to_tiles.append(len(from_tiles) + padded)
            from_tiles += range(tile * queries, tile * queries + count)
        return GatheredAttention(
            self.cache,
            slots=self._on_device(np.stack(slots)),
            distances=self._on_device(np.stack(distances)),
            to_tiles=self._on_device(np.concatenate(to_tiles)),
            from_tiles=self._on_device(np.array(from_tiles)),
            new_slots=new_slots,
            sources=self._on_device(np.arange(len(from_tiles))),
        )

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)


class PaddedBranches:
    """One tree on the stock forward pass, for a model that the paged cache cannot serve. A branch is a whole row."""

    def __init__(self, model: LanguageModel, prompt: Ids, *, use_cache: bool) -> None:
        self.model = model
        self.use_cache = use_cache
        self.rows = torch.tensor([prompt[:-1]], dtype=torch.long, device=model.device)
        self.cache: dict[str, Cache] = {}

    def step(self, growths: Sequence[Growth]) -> Tensor:
        [growth] = growths
        parents, tokens = torch.tensor(growth, device=self.model.device)
        self.rows = torch.cat([self.rows[parents], tokens[:, None]], dim=1)
        for cache in self.cache.values():
            cache.reorder_cache(parents)
        input_ids = self.rows[:, -1:] if self.cache else self.rows
        with self.model.using_packs(False):
            output = self.model.lm(input_ids=input_ids, use_cache=self.use_cache, logits_to_keep=1, **self.cache)
        name = cache_name(output) if self.use_cache else None
        if name:
            self.cache = {name: output[name]}
        return output.logits[:, -1].float()
