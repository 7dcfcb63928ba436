"""Compare one fast path with the simple one, on a short input. A check raises if they differ."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from grpo.model.architecture import attention_chunk
from grpo.model.language_model import LanguageModel
from grpo.model.packed.attention import Attend, ScoreTransform
from grpo.model.packed.flash_attention import FlashAttention, can_serve
from grpo.model.packed.mixers import Mixer
from grpo.model.packed.pack_attention import TiledAttention
from grpo.model.packed.packing import Pack, pack_sequences
from grpo.model.upcast import all_in_fp32
from grpo.runtime.hardware import PRECISIONS, ROUNDING_LIMITS, deterministic_algorithms
from grpo.sampling.builtin.runners import FixedShapeRunner
from grpo.sampling.builtin.sampler import decode
from grpo.sampling.builtin.settings import SamplerSettings
from grpo.sampling.protocol import NonFiniteLogits
from grpo.types import Ids, Images, Request, Sample, SamplingParams

# Ordinary text: on tokens that a model never saw in training, rounding alone moves a log-prob by 0.01.
PROBE_TEXT = "The rain came down all night, and in the morning we walked 12 miles to the sea."
PROBE_TOKENS = 12
PROBE_WINDOW = 4
PLAIN_BATCH_TOKENS = 320  # the plain path holds the full logits
EXACT_TOLERANCE = 2e-3  # the most that any one log-prob may differ in fp32
ROUNDING_MARGIN = 4  # a path may differ by this many times the plain path's own difference from fp32
PLAIN_SAMPLING = SamplingParams(stop_ids=())
SAMPLING_VARIANTS = [PLAIN_SAMPLING, replace(PLAIN_SAMPLING, top_k=50), replace(PLAIN_SAMPLING, top_p=0.9)]
# The largest norm of an error, relative to the result's norm. Half precision rounds each element by under 1%.
FLASH_TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.03}
FLASH_WINDOW = 70


class Mismatch(Exception):
    """A check's failure. Its message is the reason, for the log."""


def probe_ids(tokenizer: Any) -> Ids:
    return tuple(islice(cycle(tokenizer.encode(PROBE_TEXT)), PROBE_TOKENS))


def ruled_out_by_config(model: LanguageModel, max_length: int) -> str | None:
    """Return why packs cannot serve this model, for the reasons that a short input would not show."""
    chunk = attention_chunk(model.config)
    if chunk and chunk < max_length:
        return f"its attention_chunk_size of {chunk} is shorter than the run's {max_length} tokens"
    if not (model.lm._supports_attention_backend or model.has_states):
        return "it does not use transformers' attention interface"
    if type(model.head) is not nn.Linear:
        return "its output layer is not a plain linear one"
    return None


@torch.no_grad()
def check_forward(model: LanguageModel, ids: Ids) -> None:
    """Raise if the stock forward pass fails."""
    model.plain_logprobs([_sample(ids[:1], ids[1:3])], 1.0)


@torch.no_grad()
def check_architecture(model: LanguageModel, ids: Ids, max_length: int) -> None:
    """Raise unless packs compute this model. It runs in fp32, since half precision's noise would hide a difference."""
    reason = ruled_out_by_config(model, max_length)
    if reason:
        raise Mismatch(reason)
    samples = _branching_samples(ids)
    with _short_windows(model):
        with model.using_packs(False), all_in_fp32(model):
            plain = model.plain_logprobs(samples, 1.0)[0]
        with model.using_packs(True), all_in_fp32(model):
            packed = model.packed_logprobs(samples, 1.0)[0]
    compare_exactly(packed, plain)


@torch.no_grad()
def check_causal(model: LanguageModel, ids: Ids) -> None:
    """Raise unless the stock model runs on text alone, and predicts each token from the earlier ones only."""
    samples = [_sample(ids[:2], ids[2:5] + later) for later in (ids[5:], ids[:4:-1], ())]
    limit = EXACT_TOLERANCE / 20 if model.head.weight.dtype == torch.float32 else _rounding_limit(model)

    def looks_ahead() -> bool:
        first, *others = (model.plain_logprobs([sample], 1.0)[0][:3] for sample in samples)
        return any((first - other).abs().mean() > limit for other in others)  # NaN passes: the guard handles overflow

    if looks_ahead():
        with all_in_fp32(model):  # an excerpt's logits can be far larger, and so rounded more coarsely
            if looks_ahead():
                raise Mismatch("a token's log-prob depends on the tokens after it")


def check_backward(model: LanguageModel, ids: Ids) -> None:
    """Raise if the stock model has no backward pass in eval mode, in which it is trained."""
    _logprobs_and_gradient(model, _branching_samples(ids), packed=False)


@torch.no_grad()
def check_chunked_head(model: LanguageModel, ids: Ids) -> None:
    """Raise unless the model's logits are its output layer's, with no transform but those that the chunks apply."""
    if type(model.head) is not nn.Linear:
        raise Mismatch("its output layer is not a plain linear one")
    samples = _branching_samples(ids)
    with all_in_fp32(model):
        compare_exactly(model.padded_logprobs(samples, 1.0)[0], model.plain_logprobs(samples, 1.0)[0])


def check_padded_sampler(model: LanguageModel, ids: Ids, settings: SamplerSettings) -> None:
    """Raise if the padded sampler's fp32 log-probs differ. Some models let padding into their state or positions."""
    with _short_windows(model), all_in_fp32(model):
        sampled, plain = sampled_and_plain(model, _short_requests(ids), PLAIN_SAMPLING, settings)
    compare_exactly(sampled, plain)


def check_packs(model: LanguageModel, ids: Ids) -> None:
    """Check packs with the device's kernels, in the model's precision, on enough tokens for several GPU tiles."""
    if model.has_states:
        _check_branches_are_apart(model, ids)
    samples = _branching_samples(ids)
    if model.device.type != "cpu":
        samples += [_sample(ids[:first] + ids[second:], ids) for first in range(1, 5) for second in range(5, 12)]
    plain, plain_gradient = _logprobs_and_gradient(model, samples, packed=False)
    packed, packed_gradient = _logprobs_and_gradient(model, samples, packed=True)
    if not plain.isfinite().all():  # the model overflows fp16 on any path, and the guard will upcast it
        with all_in_fp32(model):
            plain, plain_gradient = _logprobs_and_gradient(model, samples, packed=False)
            packed, packed_gradient = _logprobs_and_gradient(model, samples, packed=True)

    def errors(logprobs: Tensor, gradient: Tensor) -> tuple[float, float]:
        return float((logprobs - plain).abs().mean()), float((gradient - plain_gradient).norm() / plain_gradient.norm())

    logprob_error, gradient_error = errors(packed, packed_gradient)
    logprob_limit = _rounding_limit(model)
    gradient_limit = 2 * logprob_limit
    if logprob_error > logprob_limit or gradient_error > gradient_limit:
        # An excerpt's logits can be far larger, and so rounded more coarsely. Measure the plain path's own rounding.
        with all_in_fp32(model):
            logprob_rounding, gradient_rounding = errors(*_logprobs_and_gradient(model, samples, packed=False))
        logprob_limit = max(logprob_limit, ROUNDING_MARGIN * logprob_rounding)
        gradient_limit = max(gradient_limit, ROUNDING_MARGIN * gradient_rounding)
    if plain.isfinite().all():  # the guard reports broken weights
        _compare("log-probs", logprob_error, logprob_limit)
    if plain_gradient.isfinite().all() and plain_gradient.any():
        _compare("gradients", gradient_error, gradient_limit)


def check_deterministic(model: LanguageModel, ids: Ids) -> None:
    """Run forward and backward, so that torch raises at any operation that has no deterministic kernel."""
    with deterministic_algorithms(True):
        _logprobs_and_gradient(model, _branching_samples(ids), packed=model.packed)


def check_sampler(model: LanguageModel, ids: Ids, settings: SamplerSettings) -> None:
    """Raise unless the sampler's log-probs, with these settings, are those of the stock forward pass."""
    crossing_pages = Request(ids * 2 + ids[:7], 3, rng_key=(9,))
    requests = [*_short_requests(ids), crossing_pages] if model.device.type == "cpu" else _long_requests(ids)
    variants = SAMPLING_VARIANTS if settings.cuda_graphs else [PLAIN_SAMPLING]  # a CUDA graph captures sampling too
    for params in variants:
        try:
            sampled, plain = sampled_and_plain(model, requests, params, settings)
        except NonFiniteLogits:
            if _samples_finitely(model, requests, params):
                raise Mismatch("its logits are not finite") from None
            if model.non_finite_weight():
                return  # the guard reports broken weights
            with all_in_fp32(model):  # the model overflows fp16 on any path, and the guard will upcast it
                sampled, plain = sampled_and_plain(model, requests, params, settings)
        _compare("log-probs", float((sampled - plain).abs().mean()), _rounding_limit(model))


def _short_requests(ids: Ids) -> list[Request]:
    """Return requests with shared prefixes. The first one finishes early, and so leaves the batch."""
    prompts = [ids[:7], ids[:7], ids[:3] + ids[7:], ids[:2]]
    return [Request(prompt, 3 if index else 2, rng_key=(index,)) for index, prompt in enumerate(prompts)]


def _long_requests(ids: Ids) -> list[Request]:
    """Return a GPU's requests, with several pages, splits and tiles, early finishes, filler rows and a second graph."""
    prompts = [ids * 12, ids[1:] * 12, *(ids[:length] for length in range(2, 9)), ids[:8]]
    tokens = FixedShapeRunner.tokens_per_sync + 2
    return [Request(prompt, 2 if index % 3 == 2 else tokens, rng_key=(index,)) for index, prompt in enumerate(prompts)]


def _sample(prompt_ids: Ids, completion_ids: Ids, images: Images = ()) -> Sample:
    return Sample(prompt_ids, completion_ids, (True,) * len(completion_ids), images=images)


def _branching_samples(ids: Ids) -> list[Sample]:
    """Return samples with shared prefixes, which expose a model that lets one branch leak into another."""
    return [_sample(ids[:5], ids[5:8]), _sample(ids[:5], ids[8:10]), _sample(ids[:3] + ids[6:8], ids[8:])]


def _logprobs_and_gradient(model: LanguageModel, samples: Sequence[Sample], *, packed: bool) -> tuple[Tensor, Tensor]:
    """Return log-probs and the gradient of a scale on the embeddings, which crosses every layer but sets no `.grad`."""
    embeddings: Any = model.lm.get_input_embeddings()
    scale = torch.ones(embeddings.weight.shape[1], device=model.device, requires_grad=True)
    path = model.packed_logprobs if packed else model.plain_logprobs
    with _scaling_embeddings(model, scale), model.using_packs(packed):
        logprobs = path(samples, 1.0)[0]
        gradient = torch.autograd.grad(logprobs.sum(), scale)[0]
    return logprobs.detach(), gradient


def _check_branches_are_apart(model: LanguageModel, ids: Ids) -> None:
    """Raise if a pack's second sample depends on its first at all. A state that leaks may fade too fast to show."""
    samples = sorted([_sample(ids[:3], ids[3:6]), _sample(ids[6:9], ids[9:])], key=lambda sample: sample.input_ids)
    first, second = pack_sequences([sample.input_ids for sample in samples]).paths
    scale = torch.ones(second[-1] + 1, 1, device=model.device, requires_grad=True)  # one factor for each token
    with _scaling_embeddings(model, scale):
        [gradient] = torch.autograd.grad(model.packed_logprobs(samples, 1.0)[0][-1], scale)
    only_in_first = sorted(set(first) - set(second))
    if gradient.isfinite().all() and gradient[only_in_first].any():
        raise Mismatch("one of its layers lets a sample see the one before it")


@contextmanager
def _scaling_embeddings(model: LanguageModel, scale: Tensor) -> Iterator[None]:
    """Multiply the embeddings by `scale`, with gradients enabled."""

    def multiply(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return (output * scale).to(output.dtype)

    with model.lm.get_input_embeddings().register_forward_hook(multiply), torch.enable_grad():
        yield


@torch.no_grad()
def sampled_and_plain(
    model: LanguageModel, requests: Sequence[Request], params: SamplingParams, settings: SamplerSettings
) -> tuple[Tensor, Tensor]:
    """Sample completions, and return the sampler's log-probs of them and those of the stock forward pass."""
    sequences = decode(model, requests, params, settings)
    logprobs = {
        _sample(sequence.request.prompt_ids, sequence.completion_ids, sequence.request.images): sequence.logprobs
        for sequence in sequences
    }
    with model.using_packs(False):
        batches = model.split(list(logprobs), PLAIN_BATCH_TOKENS)
        plain = torch.cat([model.plain_logprobs(batch, 1.0)[0] for batch in batches])
    sampled = torch.tensor([value for batch in batches for sample in batch for value in logprobs[sample]])
    return sampled, plain.cpu()


def _samples_finitely(model: LanguageModel, requests: Sequence[Request], params: SamplingParams) -> bool:
    try:
        decode(model, requests, params, SamplerSettings(stock_cache=False))
    except NonFiniteLogits:
        return False
    return True


@contextmanager
def _short_windows(model: LanguageModel) -> Iterator[None]:
    """Shrink a sliding window until the probe reaches past it. Both paths read it from the config."""
    window = getattr(model.config, "sliding_window", None)
    if window:
        model.config.sliding_window = PROBE_WINDOW
    try:
        yield
    finally:
        if window:
            model.config.sliding_window = window


def _rounding_limit(model: LanguageModel) -> float:
    return ROUNDING_LIMITS[PRECISIONS[model.head.weight.dtype]]


def compare_exactly(fast: Tensor, plain: Tensor) -> None:
    if not torch.allclose(fast, plain, rtol=1e-5, atol=EXACT_TOLERANCE, equal_nan=True):
        raise Mismatch(f"its log-probs differ by {(fast - plain).abs().max():.2g} on a short input")


def _compare(what: str, error: float, limit: float) -> None:
    if not error <= limit:  # NaN too
        raise Mismatch(f"its {what} differ from the plain path's by {error:.2g}, where rounding explains {limit:g}")


def check_flash(model: LanguageModel, ids: Ids) -> None:
    """Compare flash attention with tiles, on random inputs in the shape of each kind of layer that the model has."""
    # This pack has a cut, a copied run and several blocks of keys.
    prompt = (0,) * 150
    pack = pack_sequences([prompt + (1,) * 40, prompt + (2, 2) + (3,) * 35, prompt + (2, 2) + (4,) * 9, (5,) * 20])
    checked = set()

    def compare(window: int | None, queries: Tensor, keys: Tensor, values: Tensor, transform: ScoreTransform) -> Tensor:
        shapes = tuple(tensor.shape[1:] for tensor in (queries, keys, values))
        if (window, shapes) not in checked and can_serve(model.device, queries, values, transform, window):
            checked.add((window, shapes))
            generator = torch.Generator().manual_seed(0)
            inputs = [torch.randn(len(pack.token_ids), *shape, generator=generator) for shape in shapes]
            if transform.sinks is not None:
                inputs.append(torch.randn(queries.shape[1], generator=generator))
            inputs = [tensor.to(model.device, queries.dtype).requires_grad_() for tensor in inputs]
            _compare_flash_with_tiles(pack, window, model.device, inputs)
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    mixers = [Mixer(partial(compare, window and FLASH_WINDOW), lambda _, inputs: inputs[0]) for window in model.windows]
    with torch.no_grad():
        model.run_pack(pack_sequences([ids[:1]]), mixers)


def _compare_flash_with_tiles(pack: Pack, window: int | None, device: torch.device, inputs: list[Tensor]) -> None:
    tiled = _output_and_gradients(TiledAttention(pack, window, device, recompute=False), inputs)
    flash = _output_and_gradients(FlashAttention(pack, window, device), inputs)
    for fast, simple in zip(flash, tiled, strict=True):
        error = float((fast - simple).norm() / simple.norm())
        if not error <= FLASH_TOLERANCES[inputs[0].dtype]:  # NaN too
            raise Mismatch(f"its results differ from the tiles' by {error:.2g} of their norm")


@torch.enable_grad()
def _output_and_gradients(attend: Attend, inputs: list[Tensor]) -> list[Tensor]:
    queries, keys, values, *sinks = inputs
    output = attend(queries, keys, values, ScoreTransform(queries.shape[2] ** -0.5, None, *sinks)).float()
    gradients = torch.autograd.grad(output.square().sum(), inputs)
    return [output.detach(), *(gradient.float() for gradient in gradients)]
