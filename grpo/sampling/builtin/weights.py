"""The form that the policy's weights take while it samples: whole, perhaps at fixed addresses, and merged."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from grpo.model.adapters.lora import merged_in_place
from grpo.model.forwards import is_gathered_copy
from grpo.model.language_model import LanguageModel
from grpo.sampling.builtin.projections import move_into, weights_to_join
from grpo.sampling.builtin.settings import SamplerSettings


@dataclass
class SamplingWeights:
    """What is kept of the weights from one sampling phase to the next."""

    homes: list[tuple[Tensor, list[nn.Parameter]]] = field(default_factory=list)  # each buffer, with its weights
    originals: dict[nn.Parameter, Tensor] = field(default_factory=dict)  # of the adapted weights, in host memory

    @contextmanager
    def prepared(self, model: LanguageModel, settings: SamplerSettings) -> Iterator[None]:
        """Prepare a model whose weights are gathered."""
        if settings.keeps_addresses:
            self._move_home(model, settings)
        else:
            self.homes = []
        with merged_in_place(model, self.originals) if settings.merges_adapter else nullcontext():
            yield

    def _move_home(self, model: LanguageModel, settings: SamplerSettings) -> None:
        """Move the weights that ZeRO-3 has gathered to where they were last time, which CUDA graphs rely on."""
        if not self.homes:
            groups = weights_to_join(model) if settings.joined_projections else []
            joined = {weight for group in groups for weight in group}
            groups += [[weight] for weight in model.parameters() if weight not in joined]
            copies = [group for group in groups if all(map(is_gathered_copy, group))]
            self.homes = [(group[0].new_empty(sum(map(torch.numel, group))), group) for group in copies]
        for buffer, weights in self.homes:
            move_into(buffer, weights)
