"""A transformers model behind the one call that training needs: samples in, log-probs out."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from grpo.errors import InputError
from grpo.model.architecture import layer_windows, logit_transform, short_rope_length
from grpo.model.divergence import Logits
from grpo.model.experts import Routing
from grpo.model.forwards import replace_forwards
from grpo.model.fused_layers import Fusion, install_fused_forwards
from grpo.model.head import Targets, chunked_logprobs, head_forward
from grpo.model.longrope import split_at_limit
from grpo.model.packed.attention import Attend
from grpo.model.packed.mixers import ATTENTION_NAME, Mixer, install_delegates
from grpo.model.packed.pack_attention import PackAttention
from grpo.model.packed.packing import Pack, logit_indices, pack_samples, split_packed, split_padded
from grpo.model.packed.segments import SegmentScan, pack_segments
from grpo.model.vision.features import Features, Vision
from grpo.model.vision.towers import tower_blocks, tower_modules
from grpo.types import Sample

ReadLogits = Callable[[Logits, Tensor], Any]
Pass = Callable[[Sequence[Sample]], Sequence[Tensor]]


class LanguageModel(nn.Module):
    """The module that the engine wraps. It stays in eval mode: dropout would move the importance ratio off 1."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__()
        if lm.get_output_embeddings() is None:
            raise InputError(f"{type(lm).__name__} is no causal language model: it names no output layer for tokens.")
        self.lm = lm
        self.config = lm.config.get_text_config()
        if getattr(self.config, "attn_logit_softcapping", None):  # older transformers take SDPA, which drops the cap
            lm.config._attn_implementation = "eager"
        self.stock_attention = lm.config._attn_implementation

        # The fast paths, which grpo/fast_paths turns on.
        self.packed = False  # whether samples run as packs, and not as padded batches
        self.chunks_head = False  # whether the padded path, too, computes the output layer in chunks
        self.uses_flash = False  # whether packs use flash attention
        self.fusion = Fusion()  # whether packs and decode steps fuse their norms, RoPE and SwiGLU
        self.vision: Vision | None = None  # set if the run may show the model an image

        # How a pass runs.
        self.checkpointed_share = 0.0  # of the blocks, which the backward pass recomputes
        self.trains_entropy = False  # whether the entropy that `forward` returns has a gradient
        self.is_watched = False  # hooks are looking for an overflow, so every module must really be called
        self.upcast_blocks: list[str] = []
        self.runs_both_ropes = False  # every `forward` makes both of LongRoPE's passes, as ZeRO-3's ranks must
        self._routing: Routing | None = None

        # What is known about the weights.
        self.frozen: set[str] = set()  # the weights that `freeze` has taken out of training
        self.saved: dict[str, str] = {}  # the names of an adapter's weights other than its factors, by peft's keys
        self.saved_settings: dict[str, Any] = {}  # the part of peft's config that asks for the `saved` weights
        self.has_new_embeddings = False  # an adapter has resized or untied the embeddings
        self.is_trained = False  # a run wrote these weights, so their low bits hold what that run has learned

        for layer, block in enumerate(self.blocks.values()):
            block.register_forward_pre_hook(partial(_select_mixer, layer), with_kwargs=True)
        self.recurrences = install_delegates(lm)
        if type(self.head) is nn.Linear:
            replace_forwards({self.head: partial(head_forward, self.head)})
        self.eval()

    @property
    def head(self) -> nn.Linear:
        return self.lm.get_output_embeddings()

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def has_states(self) -> bool:
        return bool(self.recurrences)

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", None) or self.head.in_features

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        return text_blocks(self.lm)

    @property
    def windows(self) -> list[int | None]:
        return layer_windows(self.config, len(self.blocks))

    def text_modules(self) -> list[nn.Module]:
        in_towers = {module for name in tower_modules(self.lm) for module in self.lm.get_submodule(name).modules()}
        return [module for module in self.modules() if module not in in_towers]

    def forget_images(self) -> None:
        """Drop the cached image features. Call this whenever the vision tower would compute other ones."""
        if self.vision:
            self.vision.cache.clear()

    def use_packs(self, packed: bool) -> None:
        """Switch between the shared-prefix path, which has its own token mixers, and the padded one."""
        self.packed = packed
        parts = [part for part in ("", *self.lm.config.sub_configs) if part != "vision_config"]
        self.lm.config._attn_implementation = dict.fromkeys(parts, ATTENTION_NAME if packed else self.stock_attention)

    def fuse_layers(self, *, is_on: bool) -> None:
        """Install the fused forwards, and say whether packs take them. The sampler has a setting of its own."""
        install_fused_forwards(self.text_modules(), self.fusion, lambda: self.packed)
        self.fusion.is_on = is_on

    def take_paths_of(self, other: "LanguageModel") -> None:
        self.use_packs(other.packed)
        self.chunks_head = other.chunks_head
        self.uses_flash = other.uses_flash
        if other.fusion.is_on:
            self.fuse_layers(is_on=True)
        self.vision = other.vision.for_reference(self.lm) if other.vision else None

    @contextmanager
    def using_packs(self, packed: bool) -> Iterator[None]:
        was_packed = self.packed
        self.use_packs(packed)
        try:
            yield
        finally:
            self.use_packs(was_packed)

    def non_finite_weight(self) -> str | None:
        """Return the name of the first weight that is not finite on this rank. ZeRO-3's shard is `ds_tensor`."""
        for name, weight in self.lm.named_parameters():
            if not is_finite(getattr(weight, "ds_tensor", weight)):
                return name
        return None

    def checkpoint_blocks(self, share: float = 1.0) -> None:
        """Turn on gradient checkpointing. transformers' own needs train mode, and with it dropout.

        It takes the first blocks. What the last ones save is freed before most gradients exist.
        """
        self.checkpointed_share = share
        blocks = list(self.blocks.values())[: checkpointed_count(share, len(self.blocks))]
        replace_forwards({block: partial(_checkpointed, block.forward) for block in blocks})

    def checkpoint_tower(self) -> None:
        replace_forwards({block: partial(_checkpointed, block.forward) for block in tower_blocks(self.lm)})

    def wrap_blocks(self, wrapper: Callable[..., Any]) -> None:
        """Run each block as `wrapper(block, *args, **kwargs)`, also when the backward pass recomputes it."""
        replace_forwards({block: partial(wrapper, block) for block in self.blocks.values()})
        self.checkpoint_blocks(self.checkpointed_share)

    def split(self, samples: Sequence[Sample], max_tokens: int) -> list[list[Sample]]:
        """Split the samples into batches for `forward`, in which no sample changes another's result."""
        split = split_packed if self.packed else split_padded
        parts = [(list(samples), max_tokens)]
        limit = short_rope_length(self.config)
        if limit:
            short = [sample for sample in samples if len(sample.input_ids) <= limit]
            long = [sample for sample in samples if len(sample.input_ids) > limit]
            parts = [(short, max_tokens), (long, max(1, max_tokens // 2))]  # a long sample's start runs twice
        return [[part[index] for index in indices] for part, budget in parts for indices in split(part, budget)]

    @contextmanager
    def recording_routing(self) -> Iterator[Routing]:
        """Yield sums of what the routers do in each `forward` inside this context."""
        self._routing = Routing(self.config.num_experts_per_tok)
        try:
            yield self._routing
        finally:
            self._routing = None

    def forward(self, samples: Sequence[Sample], temperature: float, read: ReadLogits | None = None) -> Any:
        """Return the fp32 log-prob and entropy of each token that the loss masks keep, one sample after another.

        With `read`, return what that makes of those tokens' logits and ids. It needs packs or the chunked head.
        """
        features = self.vision.trained_features(samples) if self.vision and self.vision.trains else None
        if read is None:
            path = self.padded_logprobs if self.chunks_head else self.plain_logprobs
            path = self.packed_logprobs if self.packed else path
            return self._in_passes(lambda part: path(part, temperature, features), samples)
        [hidden] = self._in_passes(lambda part: [self._states_in_loss(part, features)], samples)
        transform = logit_transform(self.config).at_temperature(temperature)
        token_ids = self._target_ids(samples)
        return self.head(hidden, lambda states, weight, bias: read(Logits(states, weight, bias, transform), token_ids))

    def _in_passes(self, run: Pass, samples: Sequence[Sample]) -> tuple[Tensor, ...]:
        """Return `run`'s values for each token in the loss. Under LongRoPE, they come from up to two passes."""
        limit = short_rope_length(self.config)
        if not limit:
            return self._one_pass(run, samples)
        parts = split_at_limit(samples, limit)
        results = [self._one_pass(run, part) for part in (parts.short, parts.long) if part or self.runs_both_ropes]
        order = torch.tensor(parts.order, device=self.device)
        return tuple(torch.cat(values)[order] for values in zip(*results, strict=True))

    def _one_pass(self, run: Pass, samples: Sequence[Sample]) -> tuple[Tensor, ...]:
        """Run the samples. Without any, run a filler, and return empty slices of its results."""
        if not samples:
            return tuple(values[:0] for values in run([Sample((0,), (0,), (True,))]))
        recording = self._routing.recording(self.lm, self._token_paths(samples)) if self._routing else nullcontext()
        with recording:
            return tuple(run(samples))

    def _states_in_loss(self, samples: Sequence[Sample], features: Features | None) -> Tensor:
        hidden, paths = (self._packed_states if self.packed else self._padded_states)(samples, features)
        return hidden.index_select(0, torch.tensor(_all_logit_indices(samples, paths), device=self.device))

    def _token_paths(self, samples: Sequence[Sample]) -> Sequence[Sequence[int]]:
        """Return the indices of each sample's tokens in the pack, or in the flattened padded batch."""
        if self.packed:
            return pack_samples(samples).paths
        lengths = [len(sample.input_ids) for sample in samples]
        width = max(lengths)
        return [range(row * width, row * width + length) for row, length in enumerate(lengths)]

    def packed_logprobs(
        self, samples: Sequence[Sample], temperature: float, features: Features | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._chunked_head(*self._packed_states(samples, features), samples, temperature)

    def padded_logprobs(
        self, samples: Sequence[Sample], temperature: float, features: Features | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._chunked_head(*self._padded_states(samples, features), samples, temperature)

    def _packed_states(self, samples: Sequence[Sample], features: Features | None) -> tuple[Tensor, list[list[int]]]:
        """Return the last hidden states [N, hidden], and the indices of each sample's tokens among them."""
        pack = pack_samples(samples)
        scan = SegmentScan(pack_segments(pack), self.device)
        mixers = [Mixer(attend, scan) for attend in self.pack_attention(pack)]
        return self.run_pack(pack, mixers, samples, features), pack.paths

    def _padded_states(self, samples: Sequence[Sample], features: Features | None) -> tuple[Tensor, list[list[int]]]:
        inputs, paths = self._padded(samples, features)
        return self.lm.base_model(**inputs, use_cache=False)[0].flatten(0, 1), paths

    def plain_logprobs(
        self, samples: Sequence[Sample], temperature: float, features: Features | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the stock forward pass, which holds whole logits. The fast paths are checked against it."""
        inputs, paths = self._padded(samples, features)
        logits = self.lm(**inputs, use_cache=False).logits.flatten(0, 1)
        kept = logits.index_select(0, torch.tensor(_all_logit_indices(samples, paths), device=self.device))
        logprobs = (kept.float() / temperature).log_softmax(-1)
        with torch.set_grad_enabled(self.trains_entropy and torch.is_grad_enabled()):
            entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)  # a masked token's log-prob is -inf
        return logprobs.gather(1, self._target_ids(samples)[:, None])[:, 0], entropy

    def pack_attention(self, pack: Pack) -> list[Attend]:
        """Return each layer's attention over this pack. Layers of one kind share theirs, and with it the masks."""
        two_way_layers = self.vision.two_way_layers if self.vision and min(pack.token_ids) < 0 else ()
        checkpointed = checkpointed_count(self.checkpointed_share, len(self.blocks))
        kinds = [(window, layer in two_way_layers, layer >= checkpointed) for layer, window in enumerate(self.windows)]
        by_kind = {
            (window, two_way, recompute): PackAttention(
                pack, window, self.device, recompute=recompute, flash=self.uses_flash, two_way=two_way
            )
            for window, two_way, recompute in set(kinds)
        }
        return [by_kind[kind] for kind in kinds]

    def run_pack(
        self, pack: Pack, mixers: Sequence[Mixer], samples: Sequence[Sample] = (), features: Features | None = None
    ) -> Tensor:
        """Return the last hidden states [T, hidden] of a pack. If it has images, `samples` must be its own."""
        token_ids = pack.token_ids
        images = {}
        if self.vision:
            token_ids = [self.vision.processor.placeholder_id if token < 0 else token for token in token_ids]
            images = self.vision.inputs(samples, pack.paths, torch.Size([1, len(token_ids)]), features)
        row, positions = torch.tensor([[token_ids], [pack.positions]], device=self.device)
        positions = images.pop("position_ids", positions)
        return self.hidden_states(row, positions, mixers, **images)[0]

    def next_logits(self, token_ids: Tensor, positions: Tensor, mixers: Sequence[Mixer]) -> Tensor:
        """Run one decode step of B sequences, and return the fp32 logits [B, vocabulary]."""
        hidden = self.hidden_states(token_ids[:, None], positions[:, None], mixers)
        return logit_transform(self.config).apply_(self.head(hidden)[:, 0].float())

    def hidden_states(self, token_ids: Tensor, positions: Tensor, mixers: Sequence[Mixer], **images: Any) -> Tensor:
        inputs = {"input_ids": token_ids, "position_ids": positions, "mixer": mixers, **images}
        return self.lm.base_model(**inputs, use_cache=False)[0]

    def _padded(self, samples: Sequence[Sample], features: Features | None) -> tuple[dict[str, Any], list[list[int]]]:
        """Return the model's inputs with a row for each sample, and its tokens' indices in the flattened rows."""
        # Padding on the right needs no mask, and is exact for any causal model, recurrent ones included.
        rows = nn.utils.rnn.pad_sequence([torch.tensor(sample.input_ids) for sample in samples], batch_first=True)
        paths = torch.arange(rows.numel()).view(rows.shape).tolist()
        images = self.vision.padded_inputs(samples, paths, rows.shape, features) if self.vision else {}
        return {"input_ids": rows.to(self.device)} | images, paths

    def _chunked_head(
        self, hidden: Tensor, paths: list[list[int]], samples: Sequence[Sample], temperature: float
    ) -> tuple[Tensor, Tensor]:
        distinct, rows = torch.tensor(_all_logit_indices(samples, paths)).unique(return_inverse=True)
        distinct = distinct.to(self.device)
        rows = rows.to(self.device)
        transform = logit_transform(self.config).at_temperature(temperature)
        targets = Targets(rows, self._target_ids(samples), transform, self.trains_entropy)
        return self.head(hidden.index_select(0, distinct), partial(chunked_logprobs, targets))

    def _target_ids(self, samples: Sequence[Sample]) -> Tensor:
        token_ids = [token for sample in samples for token in compress(sample.completion_ids, sample.loss_mask)]
        return torch.tensor(token_ids, device=self.device)


def text_blocks(lm: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the transformer blocks that read text, by name. They are the decoder's list with the most weights."""
    text_modules = set(lm.get_decoder().modules())
    stacks = [(name, stack) for name, stack in lm.named_modules() if isinstance(stack, nn.ModuleList)]
    stacks = [(name, stack) for name, stack in stacks if stack in text_modules] or stacks
    name, stack = max(stacks, key=lambda entry: len(list(entry[1].parameters())), default=("", nn.ModuleList()))
    return {f"{name}.{index}": block for index, block in enumerate(stack)}


def checkpointed_count(share: float, blocks: int) -> int:
    return math.ceil(round(share * blocks, 6))


def is_finite(tensor: Tensor) -> bool:
    """Return whether every element is finite, without `isfinite`'s temporaries: an embedding's take gigabytes."""
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.detach().aminmax())


def _all_logit_indices(samples: Sequence[Sample], paths: Sequence[Sequence[int]]) -> list[int]:
    return [index for sample, path in zip(samples, paths, strict=False) for index in logit_indices(sample, path)]


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _select_mixer(layer: int, _block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Pick this block's entry from all blocks' mixers. Picking here lets one compiled block serve every layer."""
    if "mixer" in kwargs:
        kwargs = kwargs | {"mixer": kwargs["mixer"][layer]}
    return args, kwargs
