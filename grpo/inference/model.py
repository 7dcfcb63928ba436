"""Load a model for inference from a hub name, a model folder, an adapter, a checkpoint or a run folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from grpo.config.commands import InferenceOptions
from grpo.config.recipe import Config
from grpo.console import Console
from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of
from grpo.errors import ImageError, InputError, OutOfMemory
from grpo.evaluation.evaluator import Evaluator
from grpo.fast_paths.choose import PathChooser
from grpo.model.architecture import attention_chunk
from grpo.model.loading import cast_weights, open_model, read_chat_template, read_task
from grpo.model.survey import Survey, survey
from grpo.numerics.guard import ForwardGuard
from grpo.rollout.environments import Environments
from grpo.rollout.episodes import EpisodeRunner, RolloutSpec, ScoreGroups, in_parts, refuse_only_lost_rollouts
from grpo.rollout.multi_turn import MultiTurn
from grpo.rollout.rewards import Scorer
from grpo.runtime import hardware
from grpo.runtime.hardware import token_budget
from grpo.runtime.phases import PhaseTimer, phase
from grpo.runtime.rendezvous import loopback_variables
from grpo.runtime.triton_support import has_triton
from grpo.runtime.world import World
from grpo.sampling.builtin.cache import bytes_per_token
from grpo.sampling.builtin.sampler import BuiltinSampler
from grpo.sampling.builtin.settings import MAX_SEQUENCES, SamplerSettings
from grpo.types import Example, Group, Rollout, Sample, rollouts_of

MAX_ENVIRONMENTS = 64  # the environments that exist at once on a rank, unless one group needs more


def inference_world() -> World:
    """Return this process's `World`. DeepSpeed is imported only under a launcher."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from grpo.engine.launch import join_world

        os.environ.update(loopback_variables())  # never undone, since the model may make more process groups
        return join_world()
    device = hardware.local_device()
    hardware.prepare_device(device)
    return World(device)


@contextmanager
def sampling_phase() -> Iterator[None]:
    """Turn a lack of memory into advice."""
    try:
        with phase("sampling"):
            yield
    except OutOfMemory:
        raise InputError(
            "Out of memory. Lower --max_completion_length or --num_generations, take a half --precision, or split "
            "the model with --tensor_parallel."
        ) from None


class LoadedModel:
    """A model for inference. Its files are opened at once and its weights loaded lazily, so bad input fails fast."""

    def __init__(
        self,
        name: str,
        world: World,
        console: Console,
        options: InferenceOptions | Config,
        tensor_parallel: int = 1,
        revision: str | None = None,
    ) -> None:
        if tensor_parallel not in (1, world.size):
            raise InputError(
                f"--tensor_parallel {tensor_parallel} needs exactly as many ranks, and there are {world.size}. "
                f"Start it with `deepspeed --num_gpus {tensor_parallel} bin/generate.py ...`."
            )
        self.world = world
        self.console = console
        self.is_split = tensor_parallel > 1
        self.cuda_graphs = options.cuda_graphs
        self._has_checked_images = False
        warning = hardware.unused_gpu_warning(world.device)
        if warning:
            console.warn(warning, once="unused GPU")
        self.files = world.together(lambda: open_model(name, revision, trust_remote_code=options.trust_remote_code))
        self.precision = self._stored_or_native_precision() if options.precision == "auto" else options.precision
        self.task = read_task(self.files.folder)
        date = self.task.get("date") or world.gather(datetime.now().isoformat())[0]
        self.date = datetime.fromisoformat(date)

    def _stored_or_native_precision(self) -> str:
        native = hardware.native_precisions(self.world.device)
        stored = hardware.PRECISIONS.get(self.files.dtype)
        return stored if stored and stored in native else native[0]

    def prompt_as(self, config: Config, environments: Environments | None = None) -> None:
        """Set how the model is prompted. Call it before `complete`."""
        if config.chat_template:
            self.files.tokenizer.chat_template = read_chat_template(config.chat_template)
        if environments and self.is_split:
            raise InputError(
                "Tools, environments and agents would run on every rank of a split model. Drop --tensor_parallel."
            )
        schemas = environments.schemas if environments else None
        self.prompts = PromptBuilder(self.files, self.date, config, schemas)
        if self.is_split and self.prompts.has_tower:
            self.prompts.image_refusal = "A split model cannot be shown images. Drop --tensor_parallel."
        self.multi_turn = MultiTurn(environments, self.prompts, self.files.max_positions) if environments else None

    def evaluator(self, examples: list[Example], rewards: Scorer, config: Config, **options: Any) -> Evaluator:
        def collect(examples: dict[int, Example], spec: RolloutSpec, step: int) -> list[Group]:
            return self.complete(examples, spec, partial(rewards.score, step=step))

        return Evaluator(examples, collect, self.prompts, config, **options)

    def complete(self, examples: dict[int, Example], spec: RolloutSpec, score: ScoreGroups = list) -> list[Group]:
        """Sample and score a group for each example, as `EpisodeRunner.collect` does."""
        size = len(examples)
        if self.multi_turn:
            self.multi_turn.check(next(iter(examples.values())))
            if self.multi_turn.settings.environment_factory is not None:
                size = max(1, MAX_ENVIRONMENTS // spec.num_generations) * self.world.size
        groups = [group for part in in_parts(examples, size) for group in self._complete(part, spec, score)]
        refuse_only_lost_rollouts(groups)
        self._warn_of_failures(rollouts_of(groups))
        return groups

    def _warn_of_failures(self, rollouts: list[Rollout]) -> None:
        reasons = {name: reason for rollout in rollouts for name, reason in rollout.failures.items()}
        for name, reason in reasons.items():
            count = sum(name in rollout.failures for rollout in rollouts)
            kind = "agent" if any(rollout.why_lost and name in rollout.failures for rollout in rollouts) else "reward"
            self.console.warn(
                f"The {kind} '{name}' failed on {count} of {len(rollouts)} completions, left unscored: {reason}."
            )

    def _complete(self, examples: dict[int, Example], spec: RolloutSpec, score: ScoreGroups) -> list[Group]:
        longest = max(self.checked_length(example, spec.max_tokens) for example in examples.values())
        with sampling_phase():
            self._check_images(is_needed=any(images_of(example.row) for example in examples.values()))
            chunk = attention_chunk(self.sampler.model.config)
            if chunk and (chunk < longest or self.multi_turn):
                self.sampler.settings = replace(self.sampler.settings, paged=False)
            return self.episodes.collect(examples, spec, score, PhaseTimer(), policy_version=0)

    def _check_images(self, *, is_needed: bool) -> None:
        """Let the model see images, once the first prompt has one or a tool may bring one."""
        if self._has_checked_images or not (is_needed or (self.multi_turn and self.prompts.has_tower)):
            return
        sampler = self.sampler
        self._has_checked_images = True
        self._paths.for_images(self.prompts, is_needed=is_needed)
        sampler.settings = replace(sampler.settings, paged=sampler.settings.paged and sampler.model.packed)
        self._paths.check_sampled_images(sampler.settings)
        for line in self._paths.fallbacks():
            self.console.say_once(line)

    @cached_property
    def _paths(self) -> PathChooser:
        model = self.world.together(lambda: self.files.load(hardware.DTYPES[self.precision]))
        return PathChooser(model, self.files.tokenizer, self.world)

    @cached_property
    def sampler(self) -> BuiltinSampler:
        paths = self._paths
        model = paths.model
        paths.on_host(max_length=0)  # `_complete` checks the lengths of each batch
        layers = survey(model)
        if self.is_split:
            from grpo.engine.tensor_parallel import split_over_ranks

            probe = Sample(paths.ids[:1], paths.ids[1:], (True,) * len(paths.ids[1:]))
            split_over_ranks(model, hardware.DTYPES[self.precision], self.world, probe)
        else:
            cast_weights(model, hardware.DTYPES[self.precision], self.world.device)
        cuda_graphs = self.cuda_graphs and not self.is_split  # tensor-parallel layers run collectives
        budgets = SamplerSettings(self._cache_tokens(layers))
        settings = paths.on_device(budgets, compiled=False, cuda_graphs=cuda_graphs, trains=False)
        for line in paths.fallbacks():
            self.console.say_once(line)
        return BuiltinSampler(model, settings)

    @cached_property
    def episodes(self) -> EpisodeRunner:
        model = self.sampler.model
        upcast_blocks = self.task.get("widened", [])
        guard = ForwardGuard(model, upcast_blocks, self.world, self.console, is_fp16=self.precision == "fp16")
        return EpisodeRunner(self.sampler, self.prompts, guard, self.world, self.multi_turn, is_split=self.is_split)

    def _cache_tokens(self, layers: Survey) -> int:
        gathers_keys = self.world.device.type != "cpu" and not has_triton()
        per_token = bytes_per_token(layers, hardware.DTYPES[self.precision], gathers_keys=gathers_keys)
        free = min(self.world.gather(hardware.free_bytes(self.world.device))) - MAX_SEQUENCES * layers.state_bytes
        has_agent = self.multi_turn is not None and self.multi_turn.environments.agent is not None
        return token_budget(
            "sampler_cache_tokens", lambda tokens: tokens * per_token, free, self.world.device, has_agent=has_agent
        )

    def checked_length(self, example: Example, max_tokens: int) -> int:
        """Return the prompt's length plus `max_tokens`. Raise if the prompt is empty or the sum exceeds the context."""
        try:
            prompt_tokens = len(self.prompts.encode_row(example.row))
        except ImageError as error:
            raise ImageError(f"{example.location}: {error}") from None
        if not prompt_tokens:
            raise InputError(f"{example.location}: the prompt is empty.")
        positions = self.files.max_positions
        if positions and prompt_tokens + max_tokens > positions:
            raise InputError(
                f"{example.location} and its completion exceed the model's {positions} positions. "
                "Lower max_completion_length."
            )
        return prompt_tokens + max_tokens
