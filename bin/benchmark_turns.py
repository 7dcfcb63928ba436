"""The time to sample episodes of several turns, over that of one turn in which the model draws as many tokens.

The user's replies come on top of those tokens. Both sides take turns in one process, on the same weights. Run it
as `python -m bin.benchmark_turns`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bin.benchmark import GENERATIONS, SHAPES, make_rows
from grpo.runtime.process import prepare_process
from grpo.types import Example, SamplingParams


class Listener:
    def reset(self) -> None:
        pass

    def user_turn(self, messages: Any) -> str:
        return "Go on."


@dataclass(frozen=True)
class FixedTurns(SamplingParams):
    turn_tokens: int = 0

    def stops(self, sampled_ids: Sequence[int]) -> bool:
        return len(sampled_ids) == self.turn_tokens


def main(args: argparse.Namespace) -> None:
    prepare_process()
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
    settings = Config(model=args.model or shape.model, data=None, environment_factory=Listener)
    model = LoadedModel(settings.model, inference_world(), Console(sys.stderr), settings)
    model.prompt_as(settings, Environments(settings))

    def sample(turns: int) -> tuple[float, float]:
        """Sample the episodes, and return the seconds taken and their mean length."""
        assert model.multi_turn
        model.multi_turn.settings = settings.replace(max_turns=turns)
        params = FixedTurns(stop_ids=(), turn_tokens=shape.completion_tokens // turns)
        start = time.perf_counter()
        groups = model.complete(examples, RolloutSpec(GENERATIONS, shape.completion_tokens + 32 * turns, (0,), params))
        seconds, rollouts = time.perf_counter() - start, [rollout for group in groups for rollout in group.rollouts]
        assert {(rollout.counts["turns"], sum(rollout.loss_mask)) for rollout in rollouts} == {
            (turns, shape.completion_tokens // turns * turns)
        }
        return seconds, statistics.fmean(len(rollout.completion_ids) for rollout in rollouts)

    sample(args.turns)  # a warm-up, which loads the weights
    ratios = []
    for _ in range(args.pairs):
        (one, count), (several, length) = sample(1), sample(args.turns)
        ratios.append(several / one)
        print(
            f"1 turn of {count:.0f} tokens: {one:.2f} s. {args.turns} turns, {length:.0f} with replies: {several:.2f} s"
        )
    print(f"Ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["lyric", "long_prompt", "long_completion"], default="lyric")
    parser.add_argument("--model", help="in place of the shape's")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=3)
    main(parser.parse_args())
