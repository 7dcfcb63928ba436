"""Keys and values for decoding, in three parts: common to all prompts, each prompt's rest, and each row's own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo.model.attention import Attend
from grpo.model.language_model import LanguageModel
from grpo.model.packing import pack_prompts, shared_length
from grpo.sampling.rows import MAX_ROWS
from grpo.types import Ids


def key_width(config: Any) -> int:
    """The numbers in one token's keys, in one layer."""
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (getattr(config, "num_key_value_heads", None) or heads) * head_width


def bytes_per_token(config: Any) -> int:
    return 2 * torch.float32.itemsize * config.num_hidden_layers * key_width(config)


class PrefixCache:
    """`slots` prompts with `group_size` rows each. A row's cell is `slot * group_size + its index in the group`.

    Two slots of two rows, for the prompts ABCD and ABE. Cell 0 has finished, and cell 3 has moved into its row:

        common   A B        rest   slot 0   C D        drawn   row 0   p q      cells            3 1 2
                                   slot 1   E .                row 1   r s      rows_of_cells    0 1 2 0
                                                               row 2   t u      prefix_lengths   3 4 3

    Row 0 scores its query against A B, E . and p q, and a bias of -inf hides the padding (.). To read each slot's keys
    once, `rows_of_cells` orders the queries by slot, and `cells` orders the results by row again.

    It is fp32 whatever the model's precision: scores are computed from it by plain matrix products, and in half
    precision they would overflow or lose their small differences.
    """

    def __init__(
        self, model: LanguageModel, prefixes: list[Ids], group_size: int, max_tokens: int, budget: int
    ) -> None:
        self.model, self.group_size, self.max_tokens = model, group_size, max_tokens
        self.common_length = shared_length(min(prefixes), max(prefixes))
        self.rest_length = max(1, max(map(len, prefixes)) - self.common_length)
        fitting = (budget - self.common_length) // (self.rest_length + group_size * max_tokens)
        self.slots = max(1, min(len(prefixes), fitting, MAX_ROWS // group_size))
        # Keys, then values. Allocated when the first layer shows their shapes.
        self.common: list[Tensor] = []  # [layers, kv_heads, common_length, D]
        self.rest: list[Tensor] = []  # [layers, slots, kv_heads, rest_length, D]
        self.drawn: list[Tensor] = []  # [layers, rows, kv_heads, max_tokens, D]

    def prefill(self, prefixes: dict[int, Ids]) -> None:
        """Run prefixes as one pack, and store each in its slot."""
        pack = pack_prompts(prefixes.values())
        if not pack.token_ids:
            return
        indices = {slot: torch.tensor(pack.indices(ids), dtype=torch.long) for slot, ids in prefixes.items()}
        rests = {slot: whole[self.common_length :].to(self.model.device) for slot, whole in indices.items()}

        def keep(layer: int, keys: Tensor, values: Tensor) -> None:
            self._allocate(keys, values)
            for states, common, rest in zip((keys, values), self.common, self.rest, strict=True):
                common[layer] = states[:, : self.common_length]  # the pack starts with what all share
                for slot, in_pack in rests.items():
                    rest[layer, slot, :, : len(in_pack)] = states[:, in_pack]

        self.model.run_pack(pack, keep)

    def _allocate(self, keys: Tensor, values: Tensor) -> None:
        if self.drawn:
            return
        zeros = partial(torch.zeros, len(self.model.blocks()), device=keys.device, dtype=torch.float32)
        for heads, _, width in (keys.shape, values.shape):
            self.common.append(zeros(heads, self.common_length, width))
            self.rest.append(zeros(self.slots, heads, self.rest_length, width))
            self.drawn.append(zeros(self.slots * self.group_size, heads, self.max_tokens, width))
        self.drawn[0] = (
            self.drawn[0].view(self.drawn[0].mT.shape).mT
        )  # keys lie transposed, as their product reads them

    def move_row(self, source: int, target: int, length: int) -> None:
        for drawn in self.drawn:
            drawn[:, target, :, :length] = drawn[:, source, :, :length]

    def attention(
        self, cells: Tensor, rows_of_cells: Tensor, prefix_lengths: Tensor, ages: Tensor, kv_len: int
    ) -> Attend:
        """Attention for one token of each of the first R rows. `ages` [R] counts their drawn tokens, below `kv_len`."""
        arange = partial(torch.arange, device=cells.device)
        rows, widths = arange(len(cells)), [self.common_length, self.rest_length, kv_len]
        seen = torch.cat([arange(sum(widths[:2])) < prefix_lengths[:, None], arange(kv_len) <= ages[:, None]], dim=1)
        bias = torch.where(seen, 0.0, -torch.inf)[:, None, None]  # [R, 1, 1, all keys]

        def times_rest(per_row: Tensor, per_slot: Tensor) -> Tensor:
            """[R, kv_heads, G, a] by [slots, kv_heads, a, b], reading each prompt once for all its rows."""
            by_slot = per_row.index_select(0, rows_of_cells).unflatten(0, (self.slots, self.group_size))
            return torch.einsum("srhga,shab->srhgb", by_slot, per_slot).flatten(0, 1).index_select(0, cells)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._allocate(key[0], value[0])
            for drawn, states in zip(self.drawn, (key, value), strict=True):
                drawn[layer, rows, :, ages] = states[:, :, 0].float()
            drawn_keys, drawn_values = (drawn[layer, : len(rows), :, :kv_len] for drawn in self.drawn)
            queries = (query.float() * scale).reshape(len(rows), key.shape[1], -1, key.shape[3])  # [R, kv_heads, G, D]
            scores = [
                torch.einsum("rhgd,htd->rhgt", queries, self.common[0][layer]),
                times_rest(queries, self.rest[0][layer].mT),
                queries @ drawn_keys.mT,
            ]
            common_probs, rest_probs, drawn_probs = torch.cat(scores, -1).add_(bias).softmax(-1).split(widths, -1)
            output = drawn_probs @ drawn_values + times_rest(rest_probs, self.rest[1][layer])
            output += torch.einsum("rhgt,htd->rhgd", common_probs, self.common[1][layer])
            return output.flatten(1, 2)[:, None].to(query.dtype)

        return attend
