"""Fit a run into memory: choose its `auto` settings, and advise what to change if it still needs too much.

Advice is given before the run starts, from the estimate, and again if it runs out of memory.
"""

import json
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import resources
from typing import Any, NamedTuple

from grpo.config.sections import SELF
from grpo.engine.layout import Layout
from grpo.memory.estimate import Estimate
from grpo.memory.model_size import model_size
from grpo.model.loading import ModelFiles
from grpo.runtime.hardware import token_budget
from grpo.sampling.builtin.settings import MAX_SEQUENCES

MODEL_PASSES = ("sampling", "reference", "teacher", "update")
AFTER_LOADING = (*MODEL_PASSES, "rewards", "the optimizer's step", "a check or a save")
ANY_PHASE = (*AFTER_LOADING, "loading the model", "starting vLLM")

Changes = dict[str, Any]  # settings, and `ds` for a shipped DeepSpeed config
EstimateWith = Callable[[Changes], Estimate]

# The `auto` settings are chosen in this order. Until its turn comes, each has the value that is given here.
PROVISIONAL = {
    "gradient_checkpointing": False,
    "micro_batch_tokens": 1,
    "sampler_merges_adapter": False,
    "sampler_cache_tokens": 1,
}
USABLE_SHARE = 0.9  # of the free memory, that an allocator can use for the many tensors of an update
MOST_USABLE_SHARE = 0.95  # of the free memory, that an allocator can use at best
OPTIONAL_SHARE = 0.75  # of the free memory, up to which a run takes more than it needs, to be faster
CRAWLING_ROUNDS = 4  # a GPU whose KV cache holds less than one in so many of its completions is mostly idle

# The seconds that merging an adapter takes for each weight, and that a layer which is not merged adds to a decode step.
# A CPU's are measured. A GPU's are arithmetic: 10 GB/s from the host, and 2 microseconds for a small kernel.
CPU_MERGE_SECONDS = (5e-9, 40e-6)
GPU_MERGE_SECONDS = (0.3e-9, 10e-6)

# What each remedy costs, by its setting, or by the name of its DeepSpeed config.
COSTS = {
    "vllm_gpu_memory_utilization": "vLLM samples fewer completions at once",
    "vllm_enable_sleep_mode": "vLLM is woken for each step",
    "sampler_merges_adapter": "each token takes longer to sample",
    "sampler_cache_tokens": "fewer completions are sampled at once",
    "gradient_checkpointing": "the update does a third more work",
    "micro_batch_tokens": "the update takes more passes",
    "ds_zero2.json": "the gradients are exchanged after every pass",
    "ds_zero3.json": "every pass gathers the weights",
    "ds_zero2_offload.json": "the optimizer steps on the CPU",
    "ds_zero3_offload.json": "every pass gathers the weights, and the optimizer steps on the CPU",
    "use_vllm": "the built-in sampler takes over",
    "lora_rank": "only adapters train",
    "beta": "there is no KL term",
    "load_in_4bit": "the frozen weights are rounded, and every pass is slower",
    "max_completion_length": "longer completions are cut off",
}


def with_choices(asked: Estimate) -> Estimate:
    """Replace each `auto` setting of memory with the fastest value that fits, and return the new estimate."""
    automatic = [key for key in PROVISIONAL if getattr(asked.config, key) == "auto"]
    estimate = changed(asked, **{key: PROVISIONAL[key] for key in automatic})
    for key in automatic:
        estimate = changed(estimate, **{key: _choose(key, estimate)})
    if estimate.layout.stage == 3 and estimate.has_graphs:
        keeping = replace(estimate, keeps_gathered=True)
        if keeping.peak <= OPTIONAL_SHARE * estimate.target.free_bytes:
            estimate = keeping
    if "gradient_checkpointing" in automatic and estimate.config.gradient_checkpointing:
        estimate = _with_fewest_checkpoints(estimate)
    return estimate


def _with_fewest_checkpoints(estimate: Estimate) -> Estimate:
    """Let the update's spare memory hold the activations of as many blocks as it can."""
    blocks = len(estimate.size.activations.blocks)
    spare = _spare_bytes(estimate, OPTIONAL_SHARE)
    for count in range(1, blocks):
        share = math.floor(1000 * count / blocks) / 1000
        fewer = changed(estimate, gradient_checkpointing=share)
        if fewer.phases["the update"] <= spare:
            return fewer
    return estimate


def _spare_bytes(estimate: Estimate, share: float) -> float:
    return share * estimate.target.free_bytes - sum(estimate.states.values()) - estimate.libraries


def changed(estimate: Estimate, **settings: Any) -> Estimate:
    return replace(estimate, config=estimate.config.replace(**settings))


def _choose(key: str, estimate: Estimate) -> int | bool:
    target = estimate.target
    share = MOST_USABLE_SHARE if key == "sampler_cache_tokens" else USABLE_SHARE
    spare = _spare_bytes(estimate, share)
    if key == "gradient_checkpointing":
        return estimate.phases["the update"] > spare
    if key == "micro_batch_tokens":
        return token_budget(key, estimate.activations, spare - estimate.gradients_in_update, target.device)
    spare -= estimate.phases["sampling"]
    if key == "sampler_merges_adapter":
        return _merging_pays(estimate) and _has_room_to_merge(estimate, spare)
    spare += estimate.workload.longest_sequence(estimate.config) * estimate.cache_bytes_per_token  # counted already
    bytes_for = partial(operator.mul, estimate.cache_bytes_per_token)
    return token_budget(key, bytes_for, spare, target.device, has_agent=estimate.config.agent is not None)


def _merging_pays(estimate: Estimate) -> bool:
    """Return whether merging the adapter takes less time than running it beside the weights, for the longest reply."""
    size = estimate.size
    if not size.adapted or estimate.config.load_in_4bit:
        return False
    if size.has_adapted_experts:  # they would be merged again for every token
        return True
    per_weight, per_layer = GPU_MERGE_SECONDS if estimate.target.is_gpu else CPU_MERGE_SECONDS
    return per_weight * sum(size.adapted) < per_layer * len(size.adapted) * estimate.config.max_completion_length


def _has_room_to_merge(estimate: Estimate, spare: float) -> bool:
    target = estimate.target
    if not target.is_gpu:
        return estimate.merge_bytes <= spare / 2
    on_host = (estimate.host + estimate.original_bytes) * target.host_ranks
    fits_host = not estimate.original_bytes or on_host <= OPTIONAL_SHARE * (target.free_host_bytes or math.inf)
    return fits_host and estimate.merge_bytes <= spare


class Remedy(NamedTuple):
    """A flag that saves memory, with the values to try, the mildest first."""

    key: str
    values: Sequence[Any]
    phases: Collection[str]  # the flag is advised after the run has run out of memory in one of these


def remedies(estimate: Estimate, *, has_begun: bool = False) -> list[Remedy]:
    """List the remedies that this run has not taken yet, the cheapest first. The last few change the result."""
    config = estimate.config
    layout = estimate.layout
    on_gpu = estimate.target.is_gpu
    longest = estimate.workload.longest_sequence(config)
    step_tokens = estimate.workload.step(config, estimate.target.ranks).tokens()
    most_tokens = {"micro_batch_tokens": step_tokens, "sampler_cache_tokens": step_tokens * config.steps_in_backlog}

    def halvings(most: int, least: int) -> list[int]:
        return [max(least, most // 2), *halvings(most // 2, least)] if most > least else []

    def budgets(key: str) -> list[int]:
        """Go from half of what a step can use down to one sequence, which is always held."""
        return halvings(min(getattr(config, key), most_tokens[key]), longest)

    vllm_on_gpu = config.colocates_vllm and on_gpu
    trains_all = not config.lora_rank
    vllm_share = float(f"{0.8 * config.vllm_gpu_memory_utilization:.2g}")
    lengths = halvings(config.max_completion_length, max(1, config.max_completion_length // 8))
    can_offload = trains_all and on_gpu and not layout.offloads_optimizer
    can_offload_weights = can_offload or (trains_all and on_gpu and layout.stage < 3)
    can_adapt = not has_begun and not config.sync_ref_model
    can_drop_reference = config.beta > 0 and not config.sync_ref_model and config.teacher_model != SELF
    table = [
        (vllm_on_gpu, Remedy("vllm_gpu_memory_utilization", [vllm_share], ["starting vLLM", "sampling"])),
        (vllm_on_gpu and not config.vllm_enable_sleep_mode, Remedy("vllm_enable_sleep_mode", [True], AFTER_LOADING)),
        (config.sampler_merges_adapter, Remedy("sampler_merges_adapter", [False], ["sampling"])),
        (True, Remedy("sampler_cache_tokens", budgets("sampler_cache_tokens"), ["sampling"])),
        (float(config.gradient_checkpointing) < 1, Remedy("gradient_checkpointing", [True], ["update"])),
        (True, Remedy("micro_batch_tokens", budgets("micro_batch_tokens"), MODEL_PASSES[1:])),
        (layout.stage < 2, Remedy("ds", ["ds_zero2.json"], [])),
        (layout.stage < 3 and not config.load_in_4bit, Remedy("ds", ["ds_zero3.json"], [])),
        (can_offload and layout.stage < 3, Remedy("ds", ["ds_zero2_offload.json"], ANY_PHASE)),
        (can_offload_weights, Remedy("ds", ["ds_zero3_offload.json"], ANY_PHASE if can_offload else [])),
        (config.use_vllm, Remedy("use_vllm", [False], [])),
        (trains_all and can_adapt, Remedy("lora_rank", [16], ANY_PHASE)),
        (trains_all and can_drop_reference, Remedy("beta", [0], ANY_PHASE)),
        (can_adapt and on_gpu and not config.load_in_4bit, Remedy("load_in_4bit", [True], [])),
        (True, Remedy("max_completion_length", lengths, MODEL_PASSES)),
    ]
    return [remedy for applies, remedy in table if applies and remedy.values]


def first_remedy(phase: str, candidates: list[Remedy]) -> str:
    """Return the flag to add after running out of memory in this phase, or "" if none helps."""
    for remedy in candidates:
        if phase in remedy.phases:
            return as_flags({remedy.key: remedy.values[0]})
    return ""


def as_flags(changes: Changes) -> str:
    return " ".join(f"--{key} {str(value).lower()}" for key, value in changes.items())


def memory_warnings(asked: Estimate, files: ModelFiles, *, has_begun: bool) -> list[str]:
    """Say what will not fit and what would help. This precedes loading, since the OOM killer gives no message."""
    estimate = with_choices(asked)
    config = estimate.config
    target = estimate.target
    size = estimate.size
    warnings = []
    candidates = remedies(estimate, has_begun=has_begun)
    if estimate.peak > target.free_bytes:
        warnings.append(
            f"This will not fit: each rank needs about {estimate.peak / 1e9:.1f} GB, and "
            f"{target.free_bytes / 1e9:.1f} GB is free. {_advice(candidates, _estimate_with(asked, files))}"
        )
    elif _crawls(estimate):
        warnings.append(
            f"Sampling will crawl: the KV cache holds {estimate.completions_at_once} of a rank's "
            f"{estimate.step_load.sequences} completions, if all reach max_completion_length. "
            f"{_advice_against_crawling(candidates, _estimate_with(asked, files), asked)}"
        )
    weight_bytes = (size.weights + size.largest_weight) * estimate.itemsize  # vLLM unties the output layer
    vllm_bytes = config.vllm_gpu_memory_utilization * target.total_bytes
    if config.colocates_vllm and vllm_bytes < weight_bytes:
        warnings.append(
            f"vLLM will not start: vllm_gpu_memory_utilization gives it {vllm_bytes / 1e9:.1f} GB, and it "
            f"needs {weight_bytes / 1e9:.1f} GB for its weights before any cache. Raise it, or use a server."
        )
    on_host = estimate.host * target.host_ranks
    if target.free_host_bytes is not None and on_host > max(0, target.free_host_bytes):
        keeps_originals = config.sampler_merges_adapter and estimate.original_bytes
        user = "the merged adapter" if keeps_originals else "offload"
        remedy = "--sampler_merges_adapter false" if keeps_originals else "--lora_rank 16 without offload"
        warnings.append(
            f"This will not fit in host memory: {user} needs about {on_host / 1e9:.1f} GB of it, and "
            f"{target.free_host_bytes / 1e9:.1f} GB is free. Take a machine with more, or {remedy}."
        )
    return warnings


def _crawls(estimate: Estimate) -> bool:
    is_cramped = CRAWLING_ROUNDS * estimate.completions_at_once < min(estimate.step_load.sequences, MAX_SEQUENCES)
    return estimate.target.is_gpu and estimate.backend.runs_the_policy and is_cramped


def _advice(candidates: list[Remedy], estimate_with: EstimateWith) -> str:
    """Name the cheapest settings that leave the allocator some room, or else those that fit in all free memory."""
    for share in (MOST_USABLE_SHARE, 1):
        fits = partial(_fits, estimate_with, share)
        cheapest = _cheapest(candidates, fits)
        if cheapest is not None:
            break
    if cheapest is None:
        return "No settings make it fit. Take more or larger devices, or a smaller model."

    def with_costs(changes: Changes) -> str:
        return f"{as_flags(changes)} {_costs(changes, estimate_with(changes))}"

    advice = f"The cheapest settings that fit are: {with_costs(cheapest)}."
    alone = [_cheapest([remedy], fits) for remedy in candidates]
    others = [with_costs(changes) for changes in alone if changes and changes != cheapest]
    if others:
        advice += " Any one of these fits too:" + "".join(f"\n  {other}" for other in others)
    return advice


def _advice_against_crawling(candidates: list[Remedy], estimate_with: EstimateWith, asked: Estimate) -> str:
    """Name the cheapest settings that leave room for a larger KV cache. A fixed size of it is replaced by a number."""
    key = "sampler_cache_tokens"

    def helps(changes: Changes) -> bool:
        with_auto = changes | {key: "auto"}
        return _fits(estimate_with, 1, with_auto) and not _crawls(estimate_with(with_auto))

    cheapest = _cheapest([remedy for remedy in candidates if remedy.key != key], helps)
    if cheapest is None:
        return "Take more or larger devices, or a smaller model."
    estimate = estimate_with(cheapest | {key: "auto"})
    larger_cache = {} if asked.config.sampler_cache_tokens == "auto" else {key: estimate.config.sampler_cache_tokens}
    return f"The cheapest settings that help are: {as_flags(cheapest | larger_cache)} {_costs(cheapest, estimate)}."


def _fits(estimate_with: EstimateWith, share: float, changes: Changes) -> bool:
    estimate = estimate_with(changes)
    return estimate.peak <= share * estimate.target.free_bytes


def _costs(changes: Changes, estimate: Estimate) -> str:
    """Return, in brackets, the peak after these changes and what they cost."""
    costs = [f"{estimate.peak / 1e9:.1f} GB"]
    costs += [COSTS[value if key == "ds" else key] for key, value in changes.items()]
    if estimate.host:
        costs.append(f"each rank takes {estimate.host / 1e9:.0f} GB of host memory")
    if _crawls(estimate):
        costs.append(f"sampling crawls, with {estimate.completions_at_once} at once")
    return f"({'; '.join(costs)})"


def _cheapest(candidates: list[Remedy], fits: Callable[[Changes], bool]) -> Changes | None:
    """Return changes that fit, whose dearest remedy is as cheap as can be, then the next dearest, and so on."""

    def search(chosen: Changes, cheaper: list[Remedy]) -> Changes | None:
        if fits(chosen):
            return chosen
        for count, remedy in enumerate(cheaper):
            if remedy.key in chosen:
                continue
            # The cheaper remedies help all they can, except that only one DeepSpeed config can be taken.
            helpers = {other.key: other.values[-1] for other in cheaper[:count] if other.key != "ds"}
            layouts = [{}, *({"ds": other.values[0]} for other in cheaper[:count] if other.key == "ds")]
            for value in remedy.values:
                tried = {remedy.key: value} | chosen
                if any(fits(helpers | layout | tried) for layout in layouts):
                    return search(tried, cheaper[:count])
        return None

    return search({}, candidates)


def _estimate_with(asked: Estimate, files: ModelFiles) -> EstimateWith:
    """Return a function that gives the estimate after some changes, with each `auto` setting chosen again."""

    @cache
    def with_lora(rank: int) -> Estimate:
        estimate = changed(asked, lora_rank=rank)
        return replace(estimate, size=model_size(files, estimate.config, asked.target))

    def estimate_with(changes: Changes) -> Estimate:
        settings = dict(changes)
        estimate = with_lora(settings.pop("lora_rank")) if "lora_rank" in settings else asked
        ds = settings.pop("ds", None)
        if ds:
            shipped = json.loads((resources.files("grpo_configs") / ds).read_bytes())
            estimate = replace(estimate, layout=Layout(shipped, []))
        if estimate.layout.stage == 3 or not estimate.config.lora_rank:  # then 4 bits are refused, and so save nothing
            settings.pop("load_in_4bit", None)
        return with_choices(changed(estimate, **settings))

    return estimate_with
