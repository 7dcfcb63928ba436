"""Count the decode steps that `max_staleness` saves the built-in sampler, in the job of reasoning-8b.yaml.

The backlog and each rank's scheduler are the real ones. No model runs: a completion's length is drawn from a log-normal
distribution. A round takes as many decode steps as its slowest rank does.
"""

import argparse
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from grpo.config.sections import RolloutConfig
from grpo.rollout.episodes import RolloutSpec
from grpo.rollout.partial import PartialRollouts
from grpo.runtime.world import World
from grpo.sampling.builtin.paged import GPU_RESERVE
from grpo.sampling.builtin.runners import FixedShapeRunner
from grpo.sampling.builtin.scheduler import Scheduler
from grpo.sampling.builtin.sequence import SequenceState
from grpo.types import Completion, Cursor, Example, Request, SamplingParams

RANKS = 8
PROMPTS_PER_STEP = 64
GENERATIONS = 8
PROMPT_TOKENS = 200
MAX_TOKENS = 8192
MEDIAN_TOKENS = 2200
SPEC = RolloutSpec(GENERATIONS, MAX_TOKENS, (), SamplingParams(()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=36)
    parser.add_argument("--stalenesses", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--sigma", type=float, default=0.8, help="of the lengths' logarithms")
    parser.add_argument("--cache_tokens", type=int, default=245_760, help="on each rank, as `grpo check` chooses it")


def main(args: argparse.Namespace) -> None:
    print("| `max_staleness` | Decode steps in a step | Over on-policy | Prefilled tokens for each trained one |")
    print("|---" * 4 + "|")
    totals = {}
    for staleness in (0, *args.stalenesses):
        counts = totals[staleness] = count_run(staleness, args)
        assert counts["trained"] == totals[0]["trained"], "every run trains on the same completions"
        steps = counts["decode steps"]
        ratio = steps / totals[0]["decode steps"]
        prefilled = counts["prefilled"] / counts["trained"]
        print(f"| {staleness} | {steps / args.steps:.0f} | {ratio:.2f} | {prefilled:.2f} |", flush=True)


def count_run(staleness: int, args: argparse.Namespace) -> Counter[str]:
    counts = Counter[str]()
    sampler: Any = SimpleNamespace(
        sync_weights=lambda _: nullcontext(),
        go_on=lambda requests, begun, _params, _rows: CountedDecoding(requests, begun, args, counts),
    )
    episodes: Any = SimpleNamespace(
        world=World(torch.device("cpu")),
        requests=requests_for,
        guarded=lambda advance, _: advance(),
        group_of=lambda _draw, _example, completions, _spec: sum(len(each.token_ids) for each in completions),
    )
    config = RolloutConfig(prompts_per_step=PROMPTS_PER_STEP, max_staleness=staleness)
    rollouts: Any = PartialRollouts(sampler, episodes, SPEC, take_one, config, args.steps)
    for version in range(args.steps):
        entries, _ = rollouts.next_entries(PROMPTS_PER_STEP, version)
        counts["trained"] += sum(rollouts.take_own_groups(entries))
    return counts


def take_one(cursor: Cursor) -> tuple[dict[int, Example], Cursor]:
    return {cursor.draws: Example("", {})}, Cursor(offset=cursor.offset + 1, draws=cursor.draws + 1)


def requests_for(examples: list[tuple[int, Example]], _spec: RolloutSpec) -> list[Request]:
    keys = [(draw, index) for draw, _ in examples for index in range(GENERATIONS)]
    return [Request((draw,) * PROMPT_TOKENS, MAX_TOKENS, (draw, index)) for draw, index in keys]


class CountedDecoding:
    """A `Decoding` that stands for all ranks, each with a scheduler for its shard of the groups."""

    def __init__(
        self, requests: Sequence[Request], begun: Sequence[Completion], args: argparse.Namespace, counts: Counter[str]
    ) -> None:
        self.counts = counts
        self.sequences = [SequenceState(index, request) for index, request in enumerate(requests)]
        self.lengths = {}
        shards: list[list[SequenceState]] = [[] for _ in range(RANKS)]
        for sequence, completion in zip(self.sequences, begun, strict=True):
            sequence.go_on_from(completion)
            rng = random.Random(str(sequence.request.rng_key))
            self.lengths[sequence] = 1 + int(MEDIAN_TOKENS * rng.lognormvariate(0, args.sigma))
            if not sequence.is_done:
                shards[sequence.index // GENERATIONS % RANKS].append(sequence)
        rows = PROMPTS_PER_STEP // RANKS * GENERATIONS
        self.schedulers = [
            Scheduler(shard, args.cache_tokens, GPU_RESERVE, max_sequences=rows) for shard in shards if shard
        ]

    def advance(self, steps: int) -> list[bool]:
        self.counts["decode steps"] += max(self._run(scheduler, steps) for scheduler in self.schedulers)
        return [sequence.is_done for sequence in self.sequences]

    def completions(self) -> list[Completion]:
        return [sequence.completion(0) for sequence in self.sequences]

    def _run(self, scheduler: Scheduler, steps: int) -> int:
        """Follow `PagedDecoder.run`, and return the decode steps that it would take."""
        taken = 0
        while taken < steps and (scheduler.waiting or scheduler.running):
            for sequence, cached in scheduler.admit().items():
                self.counts["prefilled"] += sequence.position - cached
            count = min(FixedShapeRunner.tokens_per_sync, *(sequence.remaining for sequence in scheduler.running))
            scheduler.make_room(count)
            for sequence in scheduler.running:
                drawn = min(count, self.lengths[sequence] - len(sequence.sampled))
                sequence.sampled += [sequence.request.rng_key[1]] * drawn  # so that no two completions share tokens
                sequence.logprobs += [0.0] * drawn
                sequence.has_stopped = len(sequence.sampled) == self.lengths[sequence]
            scheduler.retire()
            taken += count
        return taken
