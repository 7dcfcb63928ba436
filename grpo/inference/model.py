"""A model loaded for use: from a hub name, a model folder, an adapter, a checkpoint or a run folder."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpo.checkpoint.format import CHECKSUMS, list_checkpoints, newest_whole, verify
from grpo.console import Console
from grpo.data.chat import Prompt, PromptBuilder
from grpo.distributed.hardware import DTYPES, free_bytes, is_out_of_memory, local_device, native_precisions, tune_cpu
from grpo.distributed.world import World
from grpo.errors import InputError
from grpo.model.loading import cast_weights, load_weights, open_model
from grpo.model.probe import choose_path, ruled_out_by_config
from grpo.numerics.guard import ForwardGuard
from grpo.sampling.cache import bytes_per_token
from grpo.sampling.protocol import Request, Rollout, SamplingOptions


def inference_world() -> World:
    """DeepSpeed is imported only under a launcher."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from grpo.engine.launch import join_world

        return join_world()
    if (device := local_device()).type == "cpu":
        tune_cpu()
    return World(device)


def _locate(name: str) -> str:
    """A run folder stands for its final model or, while it has none that is up to date, its newest checkpoint."""
    path = Path(name).expanduser()
    final, checkpoints = path / "final", list_checkpoints(path)
    if final.is_dir() and all(final.stat().st_mtime >= own.stat().st_mtime for own in checkpoints):
        return str(final)
    if found := newest_whole(path)[0]:
        return str(found.path)
    if (path / CHECKSUMS).exists():
        verify(path)
    return str(path) if path.exists() else name


class LoadedModel:
    """The files are opened at once and the weights on first use, so that bad input is found without waiting."""

    def __init__(
        self, name: str, world: World, console: Console, precision: str = "auto", tensor_parallel: int = 1
    ) -> None:
        if tensor_parallel not in (1, world.size):
            raise InputError(
                f"--tensor_parallel {tensor_parallel} needs exactly as many ranks, and there are {world.size}. "
                f"Start it with `deepspeed --num_gpus {tensor_parallel} bin/generate.py ...`."
            )
        self.world, self.console, self.precision, self.is_split = world, console, precision, tensor_parallel > 1
        name = world.on_rank0(lambda: _locate(name))
        self.files = world.together(lambda: open_model(name))
        self.prompts = PromptBuilder(self.files)
        task_file = self.files.folder / "task.json"
        self.task: dict[str, Any] = json.loads(task_file.read_text(encoding="utf-8")) if task_file.exists() else {}
        self._guard: ForwardGuard | None = None

    def complete(self, prompts: dict[int, tuple[str, Prompt]], options: SamplingOptions) -> list[list[Rollout]]:
        """`prompts` holds a location and a prompt for each draw number. Every rank gets all the rollouts."""
        requests = [Request(self.prompts.encode(prompt), draw) for draw, (_, prompt) in prompts.items()]
        locations = [location for location, _ in prompts.values()]
        for location, request in zip(locations, requests, strict=True):
            if not request.prompt_ids:
                raise InputError(f"{location}: the prompt is empty.")
            if (most := self.files.max_positions) and len(request.prompt_ids) + options.max_tokens > most:
                raise InputError(
                    f"{location} and its completion exceed the model's {most} positions. Lower max_completion_length."
                )
        try:
            return self._sample(requests, locations, options)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                "Out of memory. Lower --max_completion_length or --num_generations, take a half --precision, or split "
                "the model with --tensor_parallel."
            ) from None

    def _sample(self, requests: list[Request], locations: list[str], options: SamplingOptions) -> list[list[Rollout]]:
        guard = self._guard = self._guard or self._load()
        free = min(self.world.gather(free_bytes(self.world.device)))
        fitting = free // 3 // bytes_per_token(self.files.config.get_text_config())
        most = options.cache_tokens * (1 if self.world.device.type == "cpu" else 8)
        options = replace(options, cache_tokens=min(most, 1 << max(1, fitting).bit_length() - 1))  # a steady value
        model, longest = guard.models[0], max(len(request.prompt_ids) for request in requests) + options.max_tokens
        if model.packed and ruled_out_by_config(model, longest):
            model.use_packs(False)
        if self.is_split:
            return guard.sample(requests, locations, options)
        return self.world.merge(guard.sample(self.world.shard(requests), self.world.shard(locations), options))

    def _load(self) -> ForwardGuard:
        model = self.world.together(lambda: load_weights(self.files.weights_folder, self.files.adapter))
        choose_path(model, self.files.tokenizer, max_length=0, world=self.world)
        precision, native = self.precision, native_precisions(self.world.device)
        if precision == "auto":
            stored = next((name for name, dtype in DTYPES.items() if dtype == model.head.weight.dtype), None)
            precision = stored if stored in native else native[0]
        if self.is_split:
            from grpo.engine.tensor_parallel import split_over_ranks

            split_over_ranks(model, DTYPES[precision], self.world)
        else:
            cast_weights(model, DTYPES[precision], self.world.device)
        widened = list(self.task.get("widened", []))
        guard = ForwardGuard([], precision == "fp16", widened, self.world, self.console)
        guard.add(model)
        return guard
