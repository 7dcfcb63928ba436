"""Short runs of the whole trainer on ZeRO-3: an fp16 replay, a resume, and on a GPU a very large KV cache."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from grpo.checkpoint.shards import read_shards
from grpo.config.arguments import Arguments
from grpo.errors import RankLost, first_line
from grpo.fast_paths.checks import Mismatch
from grpo.files import read_log
from grpo.model.loading import open_model
from grpo.model.survey import survey
from grpo.runtime.hardware import DTYPES, free_bytes
from grpo.runtime.triton_support import has_triton
from grpo.runtime.world import World
from grpo.sampling.builtin.cache import bytes_per_token
from grpo.selftest import Result
from grpo.selftest.random_model import SHAPES, save_random_model

STEPS = 3
GENERATIONS = 4
PROMPTS = [f"Count from {start} to {3 * start}:" for start in range(1, 9)]
CACHE_SHARE = 0.6  # of a GPU's free memory
ZERO_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}


def scatter(completion_ids: list[list[int]]) -> list[float]:
    """Return a reward that differs between almost any two completions."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


@dataclass(frozen=True)
class Runs:
    train: Callable[[Arguments], Path]
    model: Path
    folder: Path
    world: World

    def check(self, precision: str) -> Iterator[Result]:
        checks = [("replay", self._replay, "fp16"), ("resume", self._resume, precision)]
        if self.world.device.type != "cpu":
            checks.append(("large cache", self._large_cache, precision))
        for name, check, dtype in checks:
            try:
                steps = check(dtype)
            except RankLost:
                raise
            except Exception as error:  # the table is for a bug report, so continue
                yield Result(f"training: {name}", dtype, "FAILED", note=first_line(error))
            else:
                speed = steps[-1]["completion_tokens"] / steps[-1]["seconds"]
                yield Result(f"training: {name}", dtype, "passed", speed)

    def _replay(self, precision: str) -> list[dict[str, Any]]:
        """Train from a loss scale so high that the first gradient must overflow, and check that it is replayed."""
        steps = self._run("replay", precision, ZERO_3 | {"fp16": {"initial_scale_power": 30}})
        if not steps[0]["replays"]:
            raise Mismatch("the overflow was not noticed")
        if not all(step["applied"] and not step["set_aside"] for step in steps):
            raise Mismatch("an update was lost")
        return steps

    def _resume(self, precision: str) -> list[dict[str, Any]]:
        steps = self._run("unbroken", precision, ZERO_3)
        self._run("resumed", precision, ZERO_3, resume=str(self.folder / "unbroken" / "checkpoint-1"))
        name = self.world.on_rank0(self._first_differing_weight)
        if name:
            raise Mismatch(f"{name} differs from the unbroken run's")
        return steps

    def _large_cache(self, precision: str) -> list[dict[str, Any]]:
        """Train with a KV cache that takes over half the card, and so must reuse its memory in every step."""
        world = self.world
        model = self.folder / "many-heads"
        world.on_rank0(lambda: save_random_model(model, SHAPES["many heads"]))
        layers = survey(open_model(str(model)).skeleton())
        per_token = bytes_per_token(layers, DTYPES[precision], gathers_keys=not has_triton())
        cache_tokens = int(CACHE_SHARE * min(world.gather(free_bytes(world.device))) / per_token)
        prompts_per_rank = len(PROMPTS)
        changes = {
            "model": str(model),
            "data": [{"prompt": f"{rank}. {prompt}"} for rank in range(world.size) for prompt in PROMPTS],
            "prompts_per_step": prompts_per_rank * world.size,
            "max_completion_length": math.ceil(cache_tokens / prompts_per_rank / GENERATIONS),
            "sampler_cache_tokens": cache_tokens,
            "eval_data": [{"prompt": "Count down:"}],
        }
        return self._run("large-cache", precision, ZERO_3, changes=changes)

    def _first_differing_weight(self) -> str | None:
        unbroken = dict(read_shards(self.folder / "unbroken" / f"checkpoint-{STEPS}", "model"))
        resumed = dict(read_shards(self.folder / "resumed" / f"checkpoint-{STEPS}", "model"))
        return next((name for name in unbroken if not torch.equal(unbroken[name], resumed[name])), None)

    def _run(
        self,
        name: str,
        precision: str,
        ds: dict[str, Any],
        resume: str | None = None,
        changes: dict[str, Any] | None = None,
    ) -> list[dict[str, Any]]:
        settings = {
            "model": str(self.model),
            "output_dir": str(self.folder / name),
            "precision": precision,
            "data": [{"prompt": prompt} for prompt in PROMPTS],
            "rewards": [scatter],
            "prompts_per_step": 4,
            "num_generations": GENERATIONS,
            "max_completion_length": 24,
            "max_steps": STEPS,
            "learning_rate": 1e-4,
            "save_steps": 1,
            "gradient_checkpointing": True,
        }
        with redirect_stdout(io.StringIO()):
            self.train(Arguments.read(settings | (changes or {}), ds=ds, resume=resume))
        return self.world.on_rank0(lambda: list(read_log(self.folder / name / "metrics.jsonl")))
