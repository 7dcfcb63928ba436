"""The paged decoder: the scheduler picks the sequences, the KV cache holds their past, and a runner decodes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from grpo.model.forwards import Forwards, replace_forwards
from grpo.model.language_model import LanguageModel
from grpo.model.packed.attention import KEYS_MULTIPLE, round_up
from grpo.model.upcast import is_cast
from grpo.runtime.hardware import release_idle_memory
from grpo.sampling.builtin import layers
from grpo.sampling.builtin.cache import PagedCache
from grpo.sampling.builtin.extend import extend
from grpo.sampling.builtin.projections import joined_projections
from grpo.sampling.builtin.runners import MIN_TABLE_LENGTH, FixedShapeRunner, Runner, SharingRunner, power_of_two
from grpo.sampling.builtin.scheduler import Scheduler
from grpo.sampling.builtin.sequence import SequenceState
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.types import SamplingParams

# The share of `max_tokens` that a GPU reserves for a sequence. A GPU decodes a larger batch for free and prefills
# cheaply, so it admits more sequences than are sure to fit. A CPU reserves all of `max_tokens`.
GPU_RESERVE = 0.25


@dataclass
class KeptRunner:
    """The runner of the last sampling phase, whose CUDA graphs serve the next as long as no weight has moved."""

    runner: FixedShapeRunner | None = None
    params: SamplingParams | None = None  # the parameters that the runner samples with
    addresses: object = None  # where the model's tensors were, and which blocks were upcast

    def get(self, model: LanguageModel, params: SamplingParams, scheduler: Scheduler) -> FixedShapeRunner:
        self.drop_if_stale(model)
        on_device = replace(params, on_tokens=None, stop_strings=None)  # the host handles those two
        if self.runner is None or on_device != self.params or not _has_room(self.runner, scheduler):
            self.runner = None  # free the old runner's memory before the new one takes any
            length = power_of_two(scheduler.max_length, MIN_TABLE_LENGTH)
            self.runner = FixedShapeRunner(model, params, scheduler.max_sequences, length, graphs=True, kernel=True)
            self.params = on_device
        # A kept runner must use the batch sizes that a new one would, since rounding depends on them.
        self.runner.max_sequences = scheduler.max_sequences
        return self.runner

    def drop_if_stale(self, model: LanguageModel) -> None:
        """Drop the runner if a weight has moved, as ZeRO-3's gathered ones do, or if a block has been upcast."""
        pointers = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        addresses = pointers, [*model.upcast_blocks]
        if addresses != self.addresses:
            self.runner = None
            self.addresses = addresses


def _has_room(runner: FixedShapeRunner, scheduler: Scheduler) -> bool:
    rows, length = runner.table.shape
    return scheduler.max_sequences <= rows and scheduler.max_length <= length


class PagedDecoder:
    """A prefill and decode loop, with a KV cache sized for `sequences`. The weights must not change while it lives."""

    def __init__(
        self,
        model: LanguageModel,
        sequences: Sequence[SequenceState],
        params: SamplingParams,
        settings: SamplerSettings,
        kept: KeptRunner | None = None,
        *,
        keeps_finished: bool,
    ) -> None:
        release_idle_memory(model.device)
        self.params = params
        self.prefill_tokens = settings.prefill_tokens
        is_sharing = model.device.type == "cpu" and not (settings.compiled or settings.decode_kernel)
        graphs = settings.cuda_graphs and not model.is_watched
        scheduler = Scheduler(
            sequences,
            settings.cache_tokens,
            reserve=1.0 if is_sharing else GPU_RESERVE,
            max_sequences=settings.max_sequences,
            keeps_finished=keeps_finished,
            has_states=model.has_states,
            gathers_keys=not is_sharing and not settings.decode_kernel,
        )
        self.scheduler = scheduler
        self._choose_forwards(model, settings)  # this may move weights, so it precedes the runner's look at them
        self.runner: Runner
        if is_sharing:
            self.runner = SharingRunner(model, params, scheduler.max_sequences)
        elif kept and graphs and settings.decode_kernel:
            self.runner = kept.get(model, params, scheduler)
        else:
            length = round_up(scheduler.max_length, KEYS_MULTIPLE)
            self.runner = FixedShapeRunner(
                model, params, scheduler.max_sequences, length, graphs=graphs, kernel=settings.decode_kernel
            )
        self.runner.states.uses_kernel = settings.state_kernel
        self.cache = PagedCache(model, scheduler.slots, self.runner.states)
        if model.has_states and params.stop_strings and self.runner.tokens_per_sync > 1:
            # The device cannot see a stop string, so a finished sequence's recurrent state may have run past one.
            scheduler.keeps_finished = False

    def _choose_forwards(self, model: LanguageModel, settings: SamplerSettings) -> None:
        # Upcasting wraps each layer's forward. `watch` needs each layer called, but must not change what is sampled.
        is_stock = not is_cast(model.head)
        self.forwards = layers.prepacked_linears(model) if is_stock and not settings.compiled else {}
        self.is_fused = settings.fused_layers and not settings.compiled  # the compiler fuses a whole block
        self.decode_forwards: Forwards = {}
        self.is_compiled = is_stock and settings.compiled and not model.is_watched
        if self.is_compiled:
            self.decode_forwards = layers.compiled_blocks(model)
        elif is_stock and settings.joined_projections and not settings.compiled:
            self.decode_forwards = joined_projections(model, is_merged=settings.merges_adapter)

    @torch.no_grad()
    def run(self, steps: float = math.inf) -> None:
        """Decode until all sequences are done, or pause after at least `steps` decode steps."""
        scheduler = self.scheduler
        params = self.params
        fusion = self.cache.model.fusion
        fusing = fusion.uninstalled() if self.is_compiled else fusion.sampling(self.is_fused)
        with replace_forwards(self.forwards), fusing:
            while steps > 0 and (scheduler.waiting or scheduler.running):
                admitted = scheduler.admit()
                if admitted:
                    self._prefill(admitted)
                count = min(self.runner.tokens_per_sync, *(sequence.remaining for sequence in scheduler.running))
                scheduler.make_room(count)
                if not scheduler.running:
                    continue  # even the last sequence was preempted, as it held partly used shared pages
                with replace_forwards(self.decode_forwards), layers.decoding_experts(self.cache.model):
                    sampled = self.runner.decode(self.cache, scheduler.running, count)
                for sequence, token_ids, logprobs in zip(scheduler.running, *sampled, strict=True):
                    sequence.extend(token_ids, logprobs, params)
                if params.on_tokens and not scheduler.running[0].is_done:
                    params.on_tokens(scheduler.running[0].completion_ids)
                scheduler.retire()
                steps -= count

    def _prefill(self, admitted: dict[SequenceState, int]) -> None:
        new_sequences = {sequence: stored for sequence, stored in admitted.items() if not sequence.kept_tokens}
        self.cache.prefill(new_sequences, self.prefill_tokens)
        extend(self.cache, [sequence for sequence in admitted if sequence.kept_tokens], self.prefill_tokens)
        self.runner.admit(self.cache, admitted, self.scheduler.running)
