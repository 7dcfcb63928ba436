"""How many sequences and tokens one rank handles at once, if every completion reaches the length limit."""

import heapq
import math
from typing import NamedTuple, Self

from grpo.config.recipe import Config
from grpo.config.sections import RolloutConfig
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import Data

MEASURED_ROWS = 16


class RankLoad(NamedTuple):
    """The sequences that one rank handles in a step, an update or an evaluation."""

    prompts: int
    group_size: int
    prompt_tokens: int
    completion_tokens: int

    @property
    def sequences(self) -> int:
        return self.prompts * self.group_size

    def tokens(self, *, shares_prompts: bool = True) -> int:
        prompts = self.prompts if shares_prompts else self.sequences
        return prompts * self.prompt_tokens + self.sequences * self.completion_tokens


class Workload(NamedTuple):
    """The sizes of a run's prompts, in tokens, and of its largest image."""

    typical_prompt: int
    longest_prompt: int
    held_out_rows: int = 0
    image_tokens: int = 0  # of the largest image
    image_values: int = 0  # the numbers that the vision tower reads for that image
    growth: int = 0  # the tokens beyond `max_completion_length` by which an agent's calls may outgrow the prompt

    @classmethod
    def of(cls, data: Data, prompts: PromptBuilder, config: Config) -> Self:
        """Tokenize only a few prompts: some that are evenly spaced, and those with the most characters."""
        rows = data.train_indices
        spaced = rows[:: math.ceil(len(rows) / MEASURED_ROWS)]
        long = heapq.nlargest(MEASURED_ROWS, rows, key=data.table.prompt_characters.__getitem__)
        lengths = {index: len(prompts.encode_row(data.table[index].row)) for index in {*spaced, *long}}
        held_out = heapq.nlargest(MEASURED_ROWS, data.held_out, key=lambda example: len(str(example.row["prompt"])))
        longest = max([*lengths.values(), *(len(prompts.encode_row(example.row)) for example in held_out)])
        if config.makes_prompts:  # `reset` or the agent may lengthen any prompt up to the limit
            longest = data.max_prompt_length
        typical = math.ceil(sum(lengths[index] for index in spaced) / len(spaced))
        if config.agent is not None:
            return cls(typical, longest, len(data.held_out), growth=longest - typical)
        image = data.table.largest_image
        if not image:
            return cls(typical, longest, len(data.held_out))
        processor = prompts.image_processor
        image_tokens = processor.expansion(image).placeholders
        image_values = processor([image])["pixel_values"].numel()
        return cls(typical, longest, len(data.held_out), image_tokens, image_values)

    def longest_sequence(self, config: RolloutConfig) -> int:
        return self.longest_prompt + config.max_completion_length

    def step(self, config: RolloutConfig, ranks: int) -> RankLoad:
        return self._load(config, config.prompts_per_step / ranks, config.num_generations)

    def update(self, config: Config, ranks: int) -> RankLoad:
        return self._load(config, config.prompts_per_step / config.num_mini_batches / ranks, config.num_generations)

    def evaluation(self, config: Config, ranks: int) -> RankLoad:
        return self._load(config, self.held_out_rows / ranks, config.num_generations_eval)

    def warm_start(self, config: Config, ranks: int) -> RankLoad:
        rows = config.warm_start_rows_per_step / ranks if config.warm_start_steps else 0
        return self._load(config, rows, 1)

    def _load(self, config: RolloutConfig, prompts: float, group_size: int) -> RankLoad:
        return RankLoad(math.ceil(prompts), group_size, self.typical_prompt, config.max_completion_length + self.growth)
