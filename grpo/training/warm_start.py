"""The samples of the supervised steps before GRPO.

A model that never hits the answer format by chance earns no reward to learn from.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from grpo.config.recipe import Config
from grpo.config.sections import RolloutConfig
from grpo.console import Console
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import Data
from grpo.data.images import images_of
from grpo.data.messages import is_demonstration, last_text
from grpo.data.turns import Turns
from grpo.errors import InputError, StreamError
from grpo.images.files import files_in
from grpo.rollout.environments import Environments
from grpo.runtime.world import World
from grpo.types import WARM_START_STREAM, Cursor, Example, Sample, TrainState


def check_demonstrations(data: Data, prompts: PromptBuilder, config: Config, world: World) -> None:
    """Refuse demonstrations that are longer than a completion: those that will be drawn, or a stream's first rows."""
    examples: Iterable[Example] = map(data.example, range(len(data.train_indices)))
    count = config.warm_start_steps * config.warm_start_rows_per_step
    if data.source.size and count < data.source.size:
        drawn, _ = data.take(Cursor(), count, (config.seed, WARM_START_STREAM), world)
        examples = drawn.values()
    turns = Turns(prompts)

    def check() -> None:
        too_long = []
        for example in examples:
            if config.agent is not None and not last_text(_with_demonstration_prompt(example).row["prompt"]):
                raise InputError(f"{example.location} has no prompt, and the warm start runs no agent. Add the column.")
            token_ids, _ = turns.demonstration(_with_demonstration_prompt(example).row)
            if len(token_ids) > config.max_completion_length:
                too_long.append((len(token_ids), example.location))
        if too_long:
            length, location = max(too_long)
            others = f" It is the longest of {len(too_long)} that are too long." if len(too_long) > 1 else ""
            raise InputError(_too_long(location, length, config) + others)

    world.together(check)


def _with_demonstration_prompt(example: Example) -> Example:
    return example.with_prompt(example.row.get("demonstration_prompt"))


def _too_long(location: str, length: int, config: RolloutConfig) -> str:
    return (
        f"The demonstration of {location} has {length} tokens, and max_completion_length is "
        f"{config.max_completion_length}. The warm start would teach an answer that the model cannot finish. Set "
        f"max_completion_length to {length} or more, or leave the row out."
    )


@dataclass(frozen=True)
class Demonstrations:
    """Draws the warm start's batches from the training rows."""

    data: Data
    prompts: PromptBuilder
    config: Config
    console: Console
    environments: Environments | None
    world: World

    def next_batch(self, state: TrainState) -> tuple[list[Sample], Cursor]:
        seed = (self.config.seed, WARM_START_STREAM)
        examples, cursor = self.data.take(state.warm_cursor, self.config.warm_start_rows_per_step, seed, self.world)
        chosen = [_with_demonstration_prompt(example) for example in examples.values()]
        environments = self.environments
        if environments:  # they start on one rank, since all ranks must train on the same samples
            prompts = self.world.on_rank0(lambda: [seen.row["prompt"] for _, seen in environments.start(chosen)])
            chosen = [example.with_prompt(prompt) for example, prompt in zip(chosen, prompts, strict=True)]
        samples = [self._sample(draw, example) for draw, example in zip(examples, chosen, strict=True)]
        return samples, cursor

    def _sample(self, draw: int, example: Example) -> Sample:
        # The plan has not seen a stream's later rows, so they are checked here.
        if not is_demonstration(example.row.get("demonstration")):
            raise StreamError(f"{example.location} has no 'demonstration' for the warm start. Add one, and resume.")
        completion_ids, loss_mask = Turns(self.prompts).demonstration(example.row)
        prompt_ids = self.prompts.encode_row(example.row)
        images = self.prompts.place_images(prompt_ids, images_of(example.row))
        demonstrated_files = list(files_in(example.row["demonstration"]))
        images += self.prompts.place_images(completion_ids, demonstrated_files, len(prompt_ids))
        sample = Sample(prompt_ids, completion_ids, loss_mask, group=draw, location=example.location, images=images)

        limit = self.config.max_completion_length
        if len(completion_ids) <= limit:
            return sample
        if self.data.rules.refuses_long_demonstrations:
            raise StreamError(_too_long(example.location, len(completion_ids), self.config))
        self.console.warn(
            f"The demonstration of {example.location} has {len(completion_ids)} tokens, and is cut to "
            f"max_completion_length ({limit}). Raise that if many are so long.",
            once="long demonstration",
        )
        return _truncated(sample, limit)


def _truncated(sample: Sample, limit: int) -> Sample:
    """Cut a sample's completion to `limit` tokens, or to fewer if the cut would fall inside an image."""
    end = len(sample.prompt_ids) + limit
    dropped = [image for image in sample.images if image.positions[-1] >= end - 1]  # the last token is no input
    end = min([end, *(image.positions[0] for image in dropped)])
    length = end - len(sample.prompt_ids)
    return replace(
        sample,
        completion_ids=sample.completion_ids[:length],
        loss_mask=sample.loss_mask[:length],
        images=sample.images[: len(sample.images) - len(dropped)],
    )
