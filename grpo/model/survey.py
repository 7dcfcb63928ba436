"""Find out what a model keeps of the tokens that it has read, by running one token through it."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from grpo.model.language_model import LanguageModel
from grpo.model.packed.attention import ScoreTransform, key_owner
from grpo.model.packed.mixers import Mixer
from grpo.model.packed.recurrences import Inputs, Recurrence


class Survey(NamedTuple):
    kv_widths: list[int]  # for each layer that has keys of its own, the elements in one token's keys and values
    state_bytes: int = 0  # the size of one sequence's recurrent states, over all layers


@torch.no_grad()
def survey(model: LanguageModel) -> Survey:
    """Survey a model on any device, the meta one included. One that cannot take mixers is judged by its config."""
    keys_by_layer: dict[int, Tensor] = {}
    kv_widths: list[int] = []
    states: list[Tensor] = []

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, _: ScoreTransform) -> Tensor:
        if key_owner(keys_by_layer, layer, keys) == layer:
            kv_widths.append(keys.numel() + values.numel())
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    def recur(recurrence: Recurrence, inputs: Inputs) -> Tensor:
        states.append(recurrence.zero_state(inputs))
        return inputs[0]

    zero = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    try:
        with model.using_packs(True):
            mixers = [Mixer(partial(attend, layer), recur) for layer in range(len(model.blocks))]
            model.hidden_states(zero, zero, mixers)
    except Exception:  # model code may fail in any way, above all on the meta device, which has no values
        return _from_config(model)
    if not kv_widths and not states:
        return _from_config(model)
    return Survey(kv_widths, sum(state.nbytes for state in states))


def _from_config(model: LanguageModel) -> Survey:
    config = model.config.to_dict()  # reading an attribute raises if its value differs between layers
    heads = config.get("num_attention_heads")
    kv_heads = config.get("num_key_value_heads")
    share = kv_heads / heads if isinstance(heads, int) and isinstance(kv_heads, int) else 1
    return Survey([int(2 * model.width * share)] * len(model.blocks))
