"""The paged decoder. The scheduler says which rows run, the cache holds their past, and a runner draws."""

from collections.abc import Sequence

from grpo.model.language_model import LanguageModel
from grpo.model.upcast import is_cast
from grpo.sampling import layers
from grpo.sampling.cache import PagedCache
from grpo.sampling.rows import Row
from grpo.sampling.runners import FixedShapeRunner, Runner, SharingRunner
from grpo.sampling.scheduler import Scheduler
from grpo.sampling.settings import SamplerSettings
from grpo.types import SamplingParams

# The share of `max_tokens` that is reserved for a row. A GPU decodes more rows for free and prefills cheaply, so it
# admits more than are sure to fit.
CPU_RESERVE, GPU_RESERVE = 1.0, 0.25


def decode_paged(model: LanguageModel, rows: Sequence[Row], params: SamplingParams, settings: SamplerSettings) -> None:
    on_cpu = model.device.type == "cpu"
    scheduler = Scheduler(rows, settings.cache_tokens, CPU_RESERVE if on_cpu else GPU_RESERVE)
    cache = PagedCache(model, scheduler.slots, scheduler.max_rows)
    runner: Runner
    if on_cpu and not settings.compiled:
        runner = SharingRunner(model, cache, params)
    else:
        runner = FixedShapeRunner(model, cache, params, scheduler, graphs=settings.cuda_graphs and not model.is_watched)

    # Upcasting wraps the forward of each layer. Watching needs each to be called, but must not change what is drawn.
    is_stock = not is_cast(model.head)
    forwards = layers.prepacked_linears(model) if is_stock and not settings.compiled else {}
    if settings.fused_norms and is_stock:
        forwards |= layers.fused_norms(model)
    token_step_forwards = (
        layers.compiled_blocks(model) if settings.compiled and is_stock and not model.is_watched else {}
    )

    with layers.replaced(forwards):
        while scheduler.waiting or scheduler.running:
            cache.prefill(scheduler.admit(), settings.prefill_tokens)
            count = min(runner.tokens_per_sync, *(row.remaining for row in scheduler.running))
            scheduler.make_room(count)
            if not scheduler.running:
                continue  # the last row held parts of pages that it had shared. It starts again in an empty cache
            with layers.replaced(token_step_forwards):
                draws = runner.decode(scheduler.running, count)
            for row, token_ids, logprobs in zip(scheduler.running, *draws, strict=True):
                row.extend(token_ids, logprobs, params)
            if params.on_tokens and not scheduler.running[0].is_done:
                params.on_tokens(scheduler.running[0].drawn)
            scheduler.retire()
