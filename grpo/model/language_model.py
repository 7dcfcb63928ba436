"""A transformers model behind the one call that training needs: samples in, log-probs out."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel

from grpo.model.attention import Attend, delegated_attention, pack_attention
from grpo.model.head import head_forward
from grpo.model.packing import Pack, pack_samples
from grpo.types import Sample

ATTENTION_NAME = "grpo_shared_prefix"


class LanguageModel(nn.Module):
    """The module that the engine wraps. It stays in eval mode: dropout would move the ratio off 1."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__()
        self.lm = lm
        self.packed = False
        self.stock_attention = lm.config._attn_implementation
        self.upcast_blocks: list[str] = []
        self.eval()

    @property
    def head(self) -> nn.Linear:
        return self.lm.get_output_embeddings()

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def use_packs(self, packed: bool) -> None:
        """Switch between the shared-prefix path and the plain one."""
        self.packed = packed
        AttentionInterface.register(ATTENTION_NAME, delegated_attention)
        self.lm.config._attn_implementation = ATTENTION_NAME if packed else self.stock_attention
        if packed:
            self.head.forward = partial(head_forward, self.head)  # type: ignore[method-assign, assignment]

    def blocks(self) -> dict[str, nn.Module]:
        """The transformer blocks, by name."""
        stacks = [(name, stack) for name, stack in self.lm.named_modules() if isinstance(stack, nn.ModuleList)]
        name, stack = max(stacks, key=lambda entry: len(list(entry[1].parameters())), default=("", nn.ModuleList()))
        return {f"{name}.{index}": block for index, block in enumerate(stack)}

    def non_finite_weight(self) -> str | None:
        """The first weight of which this rank's part is not finite. Under ZeRO-3, that part is `ds_tensor`."""
        parts = ((name, getattr(weight, "ds_tensor", weight)) for name, weight in self.lm.named_parameters())
        return next((name for name, part in parts if not is_finite(part)), None)

    def checkpoint_blocks(self) -> None:
        """Gradient checkpointing. transformers' own needs train mode, and with it dropout."""
        for block in self.blocks().values():
            block.forward = partial(_recomputed, block.forward)

    def hidden_states(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.lm.base_model(input_ids=token_ids, position_ids=positions, use_cache=False, attend=attend)[0]

    def run_pack(self, pack: Pack, keep: Callable[[int, Tensor, Tensor], None] | None = None) -> Tensor:
        token_ids, positions = torch.tensor([[pack.token_ids], [pack.positions]], device=self.device)
        return self.hidden_states(token_ids, positions, pack_attention(pack, keep))[0]  # [T, hidden]

    def forward(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        """The fp32 log-prob and entropy of each token that the loss masks keep, one sample after another."""
        target_ids = [token for sample in samples for token in compress(sample.completion_ids, sample.loss_mask)]
        targets = torch.tensor(target_ids, device=self.device)
        if self.packed:
            pack = pack_samples(samples)
            logit_indices = torch.tensor(pack.logit_indices, device=self.device)
            return self.head(self.run_pack(pack).index_select(0, logit_indices), targets, temperature)

        # Padding on the right needs no mask, and is exact for any causal model, recurrent ones included.
        rows = [torch.tensor(sample.prompt_ids + sample.completion_ids[:-1], device=self.device) for sample in samples]
        logits = self.lm(input_ids=nn.utils.rnn.pad_sequence(rows, batch_first=True), use_cache=False).logits
        kept = []
        for row_logits, sample, row in zip(logits, samples, rows, strict=True):
            logit_indices_of_row = compress(range(len(sample.prompt_ids) - 1, len(row)), sample.loss_mask)
            kept.append(row_logits[list(logit_indices_of_row)])
        logprobs = (torch.cat(kept).float() / temperature).log_softmax(-1)
        entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
        return logprobs.gather(1, targets[:, None])[:, 0], entropy


def is_finite(tensor: Tensor) -> bool:
    """Without the temporaries of `isfinite`, which for an embedding take gigabytes."""
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.detach().aminmax())


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
