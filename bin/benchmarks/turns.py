"""Time the sampling of episodes with several turns, beside that of one turn in which the model draws as many tokens.

The user's replies come on top of those tokens. The two kinds alternate in one process, on the same weights.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bin.benchmarks.workloads import GENERATIONS, SHAPES, make_rows
from grpo.runtime.process import prepare_process
from grpo.types import Example, SamplingParams

REPLY_TOKENS = 32  # room for one reply, with the chat template's markup


class Listener:
    """An environment whose user always asks for more."""

    def reset(self) -> None:
        pass

    def user_turn(self, messages: Any) -> str:
        return "Go on."


@dataclass(frozen=True)
class FixedTurns(SamplingParams):
    """Ends every turn after exactly `turn_tokens` tokens."""

    turn_tokens: int = 0

    def stops(self, sampled_ids: Sequence[int]) -> bool:
        return len(sampled_ids) == self.turn_tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", choices=["lyric", "long_prompt", "long_completion"], default="lyric")
    parser.add_argument("--model", help="in place of the shape's")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=3)


def main(args: argparse.Namespace) -> None:
    prepare_process()  # before torch is imported
    from grpo.config.recipe import Config
    from grpo.console import Console
    from grpo.inference.model import LoadedModel, inference_world
    from grpo.rollout.environments import Environments
    from grpo.rollout.episodes import RolloutSpec

    shape = SHAPES[args.shape]
    examples = {
        index: Example(f"row {index}", {"prompt": [{"role": "user", "content": row["prompt"]}]})
        for index, row in enumerate(make_rows(shape, shape.prompts))
    }
    config = Config(model=args.model or shape.model, data=None, environment_factory=Listener)
    model = LoadedModel(config.model, inference_world(), Console(sys.stderr), config)
    model.prompt_as(config, Environments(config))

    def sample(turns: int) -> tuple[float, float]:
        """Sample the episodes, and return the seconds taken and the episodes' mean length."""
        assert model.multi_turn
        model.multi_turn.settings = config.replace(max_turns=turns)
        params = FixedTurns(stop_ids=(), turn_tokens=shape.completion_tokens // turns)
        spec = RolloutSpec(GENERATIONS, shape.completion_tokens + REPLY_TOKENS * turns, (0,), params)
        start = time.perf_counter()
        groups = model.complete(examples, spec)
        seconds = time.perf_counter() - start

        rollouts = [rollout for group in groups for rollout in group.rollouts]
        assert {rollout.counts["turns"] for rollout in rollouts} == {turns}
        assert {sum(rollout.loss_mask) for rollout in rollouts} == {params.turn_tokens * turns}
        return seconds, statistics.fmean(len(rollout.completion_ids) for rollout in rollouts)

    sample(args.turns)  # a warm-up, which loads the weights
    ratios = []
    for _ in range(args.pairs):
        single_seconds, single_length = sample(1)
        several_seconds, several_length = sample(args.turns)
        ratios.append(several_seconds / single_seconds)
        print(
            f"1 turn of {single_length:.0f} tokens: {single_seconds:.2f} s. "
            f"{args.turns} turns, {several_length:.0f} with replies: {several_seconds:.2f} s"
        )
    print(f"Ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
