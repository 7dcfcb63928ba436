"""Estimate one rank's peak memory, in bytes: what it holds all the time, plus the largest phase of a step.

`bin/benchmark.py memory` sets the estimate beside measured peaks. Run it after a change to either side.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from grpo.config.recipe import Config
from grpo.config.sections import SELF
from grpo.engine.layout import Layout
from grpo.memory.activations import mask_pairs
from grpo.memory.model_size import ModelSize
from grpo.memory.target import Target
from grpo.memory.workload import RankLoad, Workload
from grpo.model.head import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS
from grpo.model.language_model import checkpointed_count
from grpo.model.rounding import GPU_CHUNK_WEIGHTS, ROUNDING_BYTES
from grpo.runtime.hardware import DTYPES
from grpo.sampling.backend import Backend, SamplerMemory
from grpo.sampling.builtin.cache import bytes_per_token
from grpo.sampling.builtin.layers import MAX_PREPACKED_BYTES
from grpo.sampling.builtin.settings import MAX_SEQUENCES
from grpo.sampling.choose import backend_for

CPU_LIBRARY_BYTES = 0.7e9  # Python's modules
GPU_LIBRARY_BYTES = 1e9  # the CUDA context
NF4_BYTES = 0.5625  # half a byte for each weight, plus its share of its block's scale
BACKWARD_SHARE = 0.5  # the gradients inside a block, as a share of what it has saved
CPU_HEAP_WASTE = 1.7  # the heap's size over that of its live activations, since freed ones leave holes
CHECKED_TOKENS = 700  # the tokens that a GPU's start-up check runs on the plain path


class TeacherSize(NamedTuple):
    size: ModelSize
    longest_prompt: int  # of the column `teacher_prompt`


@dataclass(frozen=True)
class Estimate:
    """One rank's memory for a run. `config` must have no `auto` left by the time `parts` or `peak` is read."""

    config: Config
    size: ModelSize
    layout: Layout
    target: Target
    workload: Workload
    reward_model_bytes: int = 0
    teacher: TeacherSize | None = None
    keeps_gathered: bool = False  # whether ZeRO-3's gathered weights keep their memory, so that CUDA graphs last

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def is_roomy(self) -> bool:
        """Whether the run could take half as much memory again."""
        return 1.5 * self.peak <= self.target.free_bytes

    @cached_property
    def parts(self) -> dict[str, float]:
        largest = max(self.phases, key=self.phases.__getitem__)
        return self.states | {f"{largest}, the largest phase": self.phases[largest], "libraries": self.libraries}

    @cached_property
    def phases(self) -> dict[str, float]:
        """The bytes that each phase adds to the states."""
        config = self.config
        ranks = self.target.ranks
        # In fp16, the built-in sampler may have to take over from another.
        built_in = self.backend.runs_the_policy or (config.precision == "fp16" and self.has_room_to_fall_back)
        loads = [self.sampled_load, self.workload.evaluation(config, ranks)] if built_in else []
        checks = self.activations(CHECKED_TOKENS, is_check=True) if self.target.is_gpu else 0
        return {
            "sampling": max([self._sampling_elsewhere, *map(self._sampling, loads)]),
            "the teacher's pass": self._teachers_pass,
            "the update": self._update,
            "the optimizer's step": self._optimizer_step,
            "the start-up checks": checks + (self.gathered if built_in else self._if_sharded(self.size.excerpt)),
        }

    @property
    def peak_after_falling_back(self) -> float:
        """The least that the built-in sampler needs beside the states: all weights, and one sequence's KV cache."""
        cache = self.workload.longest_sequence(self.config) * self.cache_bytes_per_token
        decode = self._decode_step(self.step_load)
        return sum(self.states.values()) + self.libraries + self.gathered + cache + decode

    @property
    def has_room_to_fall_back(self) -> bool:
        return self.peak_after_falling_back <= self.target.free_bytes

    # What is held all the time.

    @cached_property
    def states(self) -> dict[str, float]:
        config = self.config
        layout = self.layout
        ranks = self.target.ranks
        states = {}
        if not (layout.offloads_weights and self.target.is_gpu):
            states["weights"] = self.weight_bytes
            states["reference"] = self.weight_bytes if config.needs_reference and not config.lora_rank else 0
            states["teacher"] = self._teacher_weight_bytes
        if not self.offloads_optimizer:
            states["master weights and AdamW"] = 12 * self.trained / ranks
            states["gradients"] = self.itemsize * self.trained / ranks if layout.stage == 3 else 0
        states["reward models"] = self.reward_model_bytes
        states[self.backend.name] = self._sampler_memory.held
        prepacked = self.size.linear_weights * self.itemsize
        if not self.target.is_gpu and prepacked < MAX_PREPACKED_BYTES:
            # The copy is freed after sampling, but the heap seldom finds another use for its room.
            states["the sampler's copy of the weights"] = prepacked
        if self.keeps_gathered:
            states["the sampler's whole copy of the weights"] = self.gathered
        if self._keeps_graphs:
            states["the sampler's CUDA graphs"] = self._decode_step(self.step_load)
        return {name: size for name, size in states.items() if size}

    @property
    def itemsize(self) -> int:
        return DTYPES[self.config.precision].itemsize

    @property
    def trained(self) -> int:
        return sum(self.size.trained)

    @property
    def weight_bytes(self) -> float:
        packed = sum(self.size.quantizable) if self.config.load_in_4bit else 0
        whole = (self.size.weights - packed) * self.itemsize + packed * NF4_BYTES
        return whole / self.target.ranks if self.layout.stage == 3 else whole

    @property
    def libraries(self) -> float:
        return GPU_LIBRARY_BYTES if self.target.is_gpu else CPU_LIBRARY_BYTES

    @property
    def offloads_optimizer(self) -> bool:
        return self.layout.offloads_optimizer and self.target.is_gpu

    @cached_property
    def backend(self) -> Backend:
        return backend_for(self.config)

    @property
    def _sampler_memory(self) -> SamplerMemory:
        block_bytes = self.size.largest_block * self.itemsize
        largest_bytes = self.size.largest_weight * self.itemsize
        return self.backend.memory(self.target.total_bytes, block_bytes, largest_bytes, is_gpu=self.target.is_gpu)

    # The teacher.

    @property
    def _teacher_weight_bytes(self) -> float:
        if self.teacher is None or self.config.teacher_model == SELF:
            return 0
        return self.teacher.size.weights * self.itemsize / (self.target.ranks if self.layout.stage == 3 else 1)

    @property
    def _teacher_logits(self) -> float:
        """The teacher's states of a step's tokens, and for each mini-batch its output layer, if that is sharded."""
        if self.teacher is None:
            return 0
        size = self.teacher.size
        states = self.step_load.sequences * self.step_load.completion_tokens * size.width * self.itemsize
        return states + self.config.num_mini_batches * self._if_sharded(size.vocabulary * size.width)

    @property
    def _teachers_pass(self) -> float:
        """A pass without a gradient holds one block's activations at a time, and no logits."""
        if self.teacher is None:
            return 0
        size = self.teacher.size
        longest = max(self.workload.longest_prompt, self.teacher.longest_prompt) + self.config.max_completion_length
        tokens = max(longest, self.micro_batch_tokens)
        in_a_block = max(block.of(tokens, longest) for block in size.activations.blocks)
        gathered = self._if_sharded(2 * size.largest_block + size.largest_weight)
        return self._teacher_logits + in_a_block + gathered

    # The update.

    @property
    def _update(self) -> float:
        return self.gradients_in_update + self._teacher_logits + self.activations(self.micro_batch_tokens)

    @property
    def micro_batch_tokens(self) -> int:
        """The tokens of the largest micro-batch. A sequence is never split, so it may exceed the budget."""
        most = max(load.tokens(shares_prompts=self.size.activations.is_packed) for load in self._trained_loads)
        return max(self.workload.longest_sequence(self.config), min(int(self.config.micro_batch_tokens), most))

    @property
    def _trained_loads(self) -> tuple[RankLoad, RankLoad]:
        config = self.config
        ranks = self.target.ranks
        return self.workload.update(config, ranks), self.workload.warm_start(config, ranks)

    @property
    def checkpointed_blocks(self) -> int:
        return checkpointed_count(float(self.config.gradient_checkpointing), len(self.size.activations.blocks))

    def activations(self, tokens: int, *, is_check: bool = False) -> float:
        """Return what a pass over this many tokens holds. A check runs only the excerpt, and has whole logits."""
        size = self.size
        target = self.target
        longest = min(tokens, self.workload.longest_sequence(self.config))
        blocks = [block.of(tokens, longest) for block in size.activations.blocks]
        if is_check:
            blocks = [blocks[index] for index in size.excerpt_blocks]
        pairs = mask_pairs(target, tokens, longest)
        in_a_block = BACKWARD_SHARE * max(blocks) + size.activations.per_pair * pairs
        checkpointed = min(self.checkpointed_blocks, len(blocks))
        recomputed = max(blocks[:checkpointed], default=0)
        saved = checkpointed * tokens * size.width * self.itemsize + sum(blocks[checkpointed:])
        in_a_block += max(0, recomputed - sum(blocks[checkpointed:]))  # the later blocks are freed by then
        if self.config.load_in_4bit:  # the backward pass unpacks one weight at a time
            in_a_block += (4 + self.itemsize) * max(size.quantizable, default=0)
        scored = tokens
        logits = tokens * size.vocabulary
        if size.has_plain_head and not is_check:  # the chunked head takes only the completions' tokens
            scored = min(tokens, max(load.sequences * load.completion_tokens for load in self._trained_loads))
            logits = min(scored * size.vocabulary, GPU_CHUNK_LOGITS if target.is_gpu else CPU_CHUNK_LOGITS)
        in_the_head = 16 * logits + scored * size.width * (8 + 4 * self.itemsize)  # logits have four fp32 copies
        live = saved + max(in_a_block, in_the_head) + (0 if is_check else self._trained_tower(tokens))
        # A tensor whose size does not depend on the tokens fits the hole that it left in the last pass.
        fixed = sum(block.fixed for block in size.activations.blocks[self.checkpointed_blocks :])
        return live if target.is_gpu else fixed + (live - fixed) * CPU_HEAP_WASTE

    def _trained_tower(self, tokens: int) -> float:
        """Return what a tower that trains holds for a micro-batch, whose prompts are as full of images as can be."""
        workload = self.workload
        tower = self.size.tower
        if not (self.config.train_vision and workload.image_tokens and tower.blocks):
            return 0
        prompts = min(tokens // workload.longest_prompt, max(load.prompts for load in self._trained_loads))
        values = prompts * (workload.longest_prompt // workload.image_tokens) * workload.image_values
        recomputed = len(tower.blocks) * tower.block_input + max(tower.blocks)
        saved = recomputed if self.config.gradient_checkpointing else sum(tower.blocks)
        return values * (saved + BACKWARD_SHARE * max(tower.blocks))

    @property
    def gradients_in_update(self) -> float:
        """The bytes of the accumulated gradients, and of the new ones that are not yet added to them."""
        layout = self.layout
        ranks = self.target.ranks
        # The gradient of a tied output layer is held until that of the embeddings arrives.
        in_transit = self.size.trained_head + 2 * max(self.size.trained)
        if layout.stage == 1:
            return self.itemsize * (self.trained + in_transit)
        accumulated = 0 if layout.stage == 3 or self.offloads_optimizer else self.trained / ranks
        gathered = 2 * self.size.largest_weight if layout.stage == 3 else 0
        prefetched = self._if_sharded(min(layout.live_weights, self.size.weights))
        return self.itemsize * (accumulated + in_transit + gathered) + prefetched

    @property
    def _optimizer_step(self) -> float:
        if self.offloads_optimizer:
            return 0
        stage = self.layout.stage
        shard = self.trained / self.target.ranks
        if stage == 3:
            return 4 * shard + self._left_by_the_update(0)
        gradients = self.itemsize * (self.trained if stage == 1 else shard)
        flattened = self.itemsize * shard + (4 * shard if self.itemsize < 4 else 0)  # and then cast to fp32
        return flattened + self._left_by_the_update(gradients)

    def _left_by_the_update(self, gradients: float) -> float:
        """A CPU's heap keeps all that the update has freed, and the step's buffers are too large to reuse it."""
        return gradients if self.target.is_gpu else self._update

    # Sampling.

    @property
    def step_load(self) -> RankLoad:
        return self.workload.step(self.config, self.target.ranks)

    @property
    def sampled_load(self) -> RankLoad:
        """The sequences that the built-in sampler is given at once: a step's, or the backlog's."""
        load = self.step_load
        return load._replace(prompts=load.prompts * self.config.steps_in_backlog) if self.backend.pauses else load

    @property
    def completions_at_once(self) -> int:
        """How many of a step's completions the KV cache holds, if each reaches its limit. A group shares its prompt."""
        load = self.step_load
        group = load._replace(prompts=1).tokens(shares_prompts=self.size.activations.is_packed)
        groups, rest = divmod(int(self.config.sampler_cache_tokens), group)
        prompt_in_rest = load.prompt_tokens if self.size.activations.is_packed else 0
        per_completion = (group - prompt_in_rest) // load.group_size
        held = groups * load.group_size + max(0, rest - prompt_in_rest) // per_completion
        return max(1, min(held, load.sequences, MAX_SEQUENCES))

    @property
    def gathered(self) -> float:
        return self._if_sharded(self.size.weights)

    def _if_sharded(self, weights: int) -> float:
        is_elsewhere = self.target.ranks > 1 or (self.layout.offloads_weights and self.target.is_gpu)
        return weights * self.itemsize if self.layout.stage == 3 and is_elsewhere else 0

    @property
    def _sampling_elsewhere(self) -> float:
        """What a sampler with its own weights adds. To send those, an adapter is merged in fp32, a weight at a time."""
        if self.backend.runs_the_policy:
            return 0
        largest = max(self.size.adapted, default=0)
        merging = 12 * largest + ROUNDING_BYTES * min(largest, GPU_CHUNK_WEIGHTS)
        return self._sampler_memory.sampling + merging

    @property
    def merge_bytes(self) -> float:
        """The bytes of the largest change that a merge makes, and of its rounding. A CPU also holds the originals."""
        largest = max(self.size.adapted, default=0)
        merging = 4 * largest + max(4 * largest, ROUNDING_BYTES * min(largest, GPU_CHUNK_WEIGHTS))
        return merging if self.target.is_gpu else merging + self.original_bytes

    @property
    def original_bytes(self) -> float:
        """The host memory from which merged weights are put back. ZeRO-3 discards the weights that it has gathered."""
        return 0 if self.gathered else self.itemsize * sum(self.size.adapted)

    @property
    def cache_bytes_per_token(self) -> int:
        gathers_keys = self.target.is_gpu and not self.target.has_triton
        return bytes_per_token(self.size.layers, DTYPES[self.config.precision], gathers_keys=gathers_keys)

    def _sampling(self, load: RankLoad) -> float:
        """Return what the built-in sampler adds. Its KV cache always has room for one whole sequence."""
        config = self.config
        size = self.size
        longest = self.workload.longest_sequence(config)
        wanted = load.tokens(shares_prompts=size.activations.is_packed)
        cached = max(longest, min(int(config.sampler_cache_tokens), wanted))
        merging = self.merge_bytes if config.sampler_merges_adapter else 0
        # A preempted or paused sequence is prefilled again, with all that it has drawn.
        prefills_again = wanted > cached or self.backend.pauses
        prefilled = min(self.micro_batch_tokens, wanted if prefills_again else load.prompts * load.prompt_tokens)
        per_token = max(block.per_token for block in size.activations.blocks) / 2
        prefill = max(prefilled, self.workload.longest_prompt) * (per_token + 1.5 * self.cache_bytes_per_token)
        decode = 0 if self._keeps_graphs and load.group_size == config.num_generations else self._decode_step(load)
        encoding = self.workload.image_values * max(size.tower.blocks, default=0)  # one image at a time
        decoding = cached * self.cache_bytes_per_token + max(prefill, encoding) + decode
        # A GPU has finished merging before its KV cache exists.
        return self.gathered + (max(merging, decoding) if self.target.is_gpu else merging + decoding)

    def _decode_step(self, load: RankLoad) -> float:
        """Return the bytes of the recurrent states, and of the logits with sampling's copies of them."""
        copies = 36 if self.config.top_p < 1 and not self.config.top_k else 20
        return min(load.sequences, MAX_SEQUENCES) * (copies * self.size.vocabulary + self.size.layers.state_bytes)

    @property
    def has_graphs(self) -> bool:
        target = self.target
        can_capture = target.is_gpu and target.has_triton and self.size.activations.is_packed
        return can_capture and self.config.cuda_graphs and self.backend.runs_the_policy

    @property
    def _keeps_graphs(self) -> bool:
        return self.has_graphs and (self.layout.stage < 3 or self.keeps_gathered)

    # The host.

    @cached_property
    def host(self) -> float:
        """The bytes that a GPU keeps in host memory. torch rounds each pinned buffer up to a power of two."""
        total = self._offloaded_optimizer if self.offloads_optimizer else 0.0
        if self.layout.offloads_weights and self.target.is_gpu:
            copies = 2 if self.config.needs_reference and not self.config.lora_rank else 1
            total += copies * _pinned(self.weight_bytes) + _pinned(self._teacher_weight_bytes)
        if self.target.is_gpu and self.config.sampler_merges_adapter and self.backend.runs_the_policy:
            total += self.original_bytes
        return total

    @property
    def _offloaded_optimizer(self) -> float:
        layout = self.layout
        ranks = self.target.ranks
        shard = self.trained / ranks
        rounded = _pinned if layout.pins_optimizer else float
        if layout.stage == 3:
            sub_groups, rest = divmod(shard, layout.sub_group_size)
            buffers = [*[4 * layout.sub_group_size] * 2 * int(sub_groups), 4 * rest, 4 * rest, self.itemsize * shard]
            total = sum(map(rounded, buffers))
        else:  # the master weights, their gradient, the stepped weights, and each weight's gradient as it comes
            total = 2 * rounded(4 * shard) + rounded(self.itemsize * shard)
            total += sum(rounded(self.itemsize * size) for size in self.size.trained) / ranks
        return total + 8 * shard  # AdamW's moments


def _pinned(size: float) -> float:
    return 2 ** math.ceil(math.log2(size)) if size else 0
