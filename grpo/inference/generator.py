"""Sample completions for rows, and turn them into the records that `grpo generate` outputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any

from grpo.checkpoint.format import locate
from grpo.config.commands import GenerateOptions
from grpo.config.shared import EpisodeConfig
from grpo.console import Console
from grpo.data.images import images_of
from grpo.data.responses import ResponseParser
from grpo.data.task import Choose, with_stop_strings
from grpo.errors import InputError
from grpo.images.files import map_files
from grpo.inference.model import LoadedModel
from grpo.inference.prompter import Prompter
from grpo.inference.settings import (
    PROMPTING_CODE,
    inference_config,
    require_naming,
    stored_weights,
    trusted,
    with_todays_task,
    with_withheld_parts,
)
from grpo.inference.text_model import LoadedTextModel
from grpo.rollout.environments import load_environments
from grpo.rollout.episodes import RolloutSpec, ScoreGroups, written_group
from grpo.rollout.rewards import Scorer, reward_scorer
from grpo.runtime.world import World
from grpo.types import Example, Group, Ids, LocatedRows, Rollout, Row

OutputRecord = dict[str, Any]

# Completions that each rank samples between two writes of the output.
CPU_BATCH = 64
GPU_BATCH = 512
# With `best`, a row whose completions the task's `misses` rejects is sampled again.
RETRIES = 4
RETRY_GENERATIONS = 8  # the fewest completions in each retry


class Generator:
    """Completes rows with one model, prompted as the flags and the model's own task say."""

    def __init__(
        self, options: GenerateOptions, world: World, console: Console, default_task: dict[str, Any] | None = None
    ) -> None:
        """Open the model. If neither it nor the flags name a task, the settings in `default_task` apply."""
        self.options = options
        self.world = world
        name = world.on_rank0(lambda: locate(options.model))
        model = LoadedModel(name, world, console, options, options.tensor_parallel, options.model_revision)
        self.model = model

        flags = options.recipe_flags(without=("rewards", "reward_weights"))  # the rewards only serve `best`
        ignored = EpisodeConfig.model_fields if options.raw else ()
        task = with_todays_task(with_withheld_parts(model.task, model.files.folder), console)
        stored = {key: item for key, item in task.items() if key not in ignored}
        require_naming(stored, () if options.raw else PROMPTING_CODE, flags)
        self.remembered = trusted(stored)
        if default_task and not (self.remembered | flags).get("prepare"):
            console.say(f"The model has no task of its own, so it is prompted as in {default_task['prepare']}.")
            self.remembered = dict(default_task)
        self.config = inference_config(flags, self.remembered)

        self.environments = load_environments(self.config, world)
        model.prompt_as(self.config, self.environments)
        uses_chat = bool(model.files.tokenizer.chat_template) and not model.task.get("text_prompts")
        self.prompter = Prompter(
            self.config, raw=options.raw, uses_chat=uses_chat, has_tower=model.prompts.has_tower, images=options.image
        )
        self.config = with_stop_strings(self.config, self.prompter.task)
        self.text_model = LoadedTextModel(model)
        if options.best and self.prompter.task.reference_free_rewards is None and not self.prompter.task.choose:
            require_naming(stored, ["rewards"], options.given())
        self._scorers: dict[str, Scorer] = {}  # cached, since a scorer may hold a model
        temperature = options.temperature
        if temperature is None:
            temperature = 1.0 if options.num_generations > 1 else 0.0
        self.spec = RolloutSpec.of(self.config, model.prompts, (options.seed,), options.num_generations, temperature)

    def run(
        self, rows: LocatedRows, start: int = 0, on_text: Callable[[str], None] | None = None
    ) -> Iterator[list[OutputRecord]]:
        """Yield each row's records in order, from row `start`. `on_text` streams the first completion's text."""
        spec = self.spec
        if on_text:
            parser = ResponseParser(self.model.prompts)

            def show(token_ids: Ids) -> None:
                on_text(parser.without_calls(token_ids, ())["content"].rstrip("\ufffd"))  # a character may span tokens

            spec = replace(spec, params=replace(spec.params, on_tokens=show))
        completions = CPU_BATCH if self.world.device.type == "cpu" else GPU_BATCH
        size = self.world.size * max(1, completions // spec.num_generations)
        # Batches start where they would have in an uninterrupted job, since batching changes rounding.
        numbered = islice(enumerate(rows), start - start % size, None)
        while batch := dict(islice(numbered, size)):
            if max(batch) < start:
                continue
            examples = {index: self.prompter.example(location, row) for index, (location, row) in batch.items()}
            groups = self._best(examples) if self.options.best else self.model.complete(examples, spec)
            for (index, (_, row)), group in zip(batch.items(), groups, strict=True):
                if index >= start:
                    yield [self._record(row, group.example, rollout) for rollout in group.rollouts]

    def check(self, location: str, row: Row) -> None:
        """Raise if the row gives no prompt, or has an image that cannot be shown."""
        example = self.prompter.example(location, row)
        if images_of(example.row):
            self.model.checked_length(example, self.spec.max_tokens)

    def attempt(self, examples: dict[int, Example], spec: RolloutSpec, attempt: int, score: ScoreGroups) -> list[Group]:
        """Sample and score each example's group. Later attempts are sampled even if the first was greedy."""
        if attempt:
            params = replace(spec.params, temperature=spec.params.temperature or 1.0)
            num_generations = max(spec.num_generations, RETRY_GENERATIONS)
            spec = RolloutSpec(num_generations, spec.max_tokens, (*spec.seed, attempt), params)
        return self.model.complete(examples, spec, score)

    def scored(self, groups: list[Group]) -> list[Group]:
        """Score the groups by the rewards that `best` chooses by."""
        return [self._scorer(group.example.row).score([group], step=0)[0] for group in groups]

    def _best(self, examples: dict[int, Example]) -> list[Group]:
        """Return each example's best rollout as a group of one."""
        choose = self.prompter.task.choose
        if choose and not self.options.rewards:
            return self._chosen_by_the_task(examples, choose)
        return self._best_by_rewards(examples)

    def _chosen_by_the_task(self, examples: dict[int, Example], choose: Choose) -> list[Group]:
        task = self.prompter.task
        groups = self.model.complete(examples, self.spec)
        drawn = [[task.result(rollout.text, False) for rollout in group.rollouts] for group in groups]
        chosen = choose([example.row for example in examples.values()], drawn, self.text_model)
        best = []
        for example, (result, score) in zip(examples.values(), chosen, strict=True):
            [rollout] = written_group(example, task.completion(result), self.model.prompts).rollouts
            best.append(Group(example, [replace(rollout, reward=score)]))
        return best

    def _best_by_rewards(self, examples: dict[int, Example]) -> list[Group]:
        """Examples whose best rollout still misses are sampled again."""

        def misses(row: Row, rollout: Rollout) -> bool:
            return not self.options.rewards and self.prompter.task.misses(rollout.text, row)

        def sort_key(row: Row, rollout: Rollout) -> tuple[bool, bool, float]:
            return not misses(row, rollout), rollout.reward is not None, rollout.reward or 0

        best: dict[int, list[Rollout]] = {index: [] for index in examples}
        missing = examples
        for attempt in range(1 + RETRIES):
            for index, group in zip(missing, self.attempt(missing, self.spec, attempt, self.scored), strict=True):
                best[index] = [max(best[index] + group.rollouts, key=partial(sort_key, group.example.row))]
            missing = {index: item for index, item in missing.items() if misses(item.row, best[index][0])}
            if not missing:
                break
        return list(map(Group, examples.values(), best.values()))

    def _record(self, row: Row, example: Example, rollout: Rollout) -> OutputRecord:
        outputs: OutputRecord = {
            "completion": rollout.text,
            "completion_ids": list(rollout.completion_ids),
            "finish_reason": rollout.finish_reason,
            "result": self.prompter.result(rollout.text, example.row),
        }
        if rollout.counts:
            outputs |= {
                "messages": map_files(repr, rollout.messages),
                "completion_mask": list(map(int, rollout.loss_mask)),
            }
        elif rollout.reasoning:
            outputs["reasoning_content"] = rollout.reasoning
        if self.options.best:
            outputs["score"] = rollout.reward
        taken = {*outputs, "score", "job"}
        return {f"input_{key}" if key in taken else key: value for key, value in row.items()} | outputs

    def _scorer(self, row: Row) -> Scorer:
        """Return a scorer of the rewards that this row has the columns for."""
        named_weights = self.options.reward_weights or stored_weights(self.model.task, self.options.rewards)
        named = list(zip(self.options.rewards, named_weights or repeat(1.0), strict=False))
        rewards = named or self.prompter.reference_free_rewards(row)
        if not rewards and not (self.environments and self.environments.reward_names):
            raise InputError(
                "--best needs a reward that works without a reference. Name one with --rewards, or for a song add "
                "--whole."
            )
        key = repr(rewards)
        if key not in self._scorers:
            specs = [spec for spec, _ in rewards]
            weights = [weight for _, weight in rewards]
            config = self.config.replace(rewards=specs, reward_weights=weights)
            self._scorers[key] = reward_scorer(config, self.model.files.tokenizer, self.environments)
        return self._scorers[key]
