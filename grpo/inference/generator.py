"""Rows to completion records."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from grpo.config.commands import GenerateOptions
from grpo.console import Console
from grpo.distributed.world import World
from grpo.errors import InputError
from grpo.inference.model import LoadedModel
from grpo.inference.task import Task, trusted
from grpo.model.packing import Ids
from grpo.readers.sources import Row
from grpo.rollout.rewards import Answer, Scorer
from grpo.sampling.protocol import SamplingOptions

Record = dict[str, Any]

# Completions that each rank draws between two writes of the output.
CPU_BATCH, GPU_BATCH = 64, 512


class Generator:
    def __init__(self, options: GenerateOptions, world: World, console: Console) -> None:
        self.options, self.world = options, world
        self.model = LoadedModel(options.model, world, console, options.precision, options.tensor_parallel)
        self.stored = trusted(self.model.task, options.given("prepare", "system_prompt"), console)
        has_chat_template = bool(self.model.files.tokenizer.chat_template)
        self.task = Task(self.stored, options.columns, raw=options.raw, has_chat_template=has_chat_template)
        self.sampling = SamplingOptions(
            num_generations=options.num_generations,
            max_tokens=options.max_completion_length or self.stored.get("max_completion_length", 256),
            stop_ids=self.model.prompts.stop_ids,
            temperature=float(options.num_generations > 1) if options.temperature is None else options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            seed=(options.seed,),
        )

    def run(
        self, rows: Iterator[tuple[str, Row]], start: int = 0, on_text: Callable[[str], None] | None = None
    ) -> Iterator[list[Record]]:
        """Each row's records, in order, from row `start`. `on_text` gets the first completion as it grows."""

        def show(token_ids: Ids) -> None:
            if on_text:
                on_text(self.model.prompts.decode(token_ids).rstrip("\ufffd"))  # a character may span tokens

        sampling = replace(self.sampling, on_tokens=show if on_text else None)
        completions = CPU_BATCH if self.world.device.type == "cpu" else GPU_BATCH
        size = self.world.size * max(1, completions // sampling.num_generations)
        # Batches start where they would have in an unbroken job, since batching changes rounding.
        numbered = islice(enumerate(rows), start - start % size, None)
        while batch := dict(islice(numbered, size)):
            if max(batch) < start:
                continue
            examples = {index: self.task.example(location, row) for index, (location, row) in batch.items()}
            groups = self.model.complete(
                {i: (own.location, own.row["prompt"]) for i, own in examples.items()}, sampling
            )
            for (index, example), group in zip(examples.items(), groups, strict=True):
                answers = [
                    Answer(example, self.model.prompts.decode(o.completion_ids), o.completion_ids) for o in group
                ]
                records = [
                    self._record(batch[index][1], answer, rollout.finish_reason)
                    for answer, rollout in zip(answers, group, strict=True)
                ]
                if index >= start:
                    yield [self._best(records, answers)] if self.options.best else records

    def _record(self, row: Row, answer: Answer, finish_reason: str) -> Record:
        own = {
            "completion": answer.text,
            "completion_ids": list(answer.token_ids),
            "finish_reason": finish_reason,
            "result": self.task.result(answer.text),
        }
        return {f"input_{key}" if key in (*own, "score", "job") else key: value for key, value in row.items()} | own

    def _best(self, records: list[Record], answers: list[Answer]) -> Record:
        rewards = self.options.rewards or self.task.reference_free(
            self.stored.get("rewards", []), answers[0].example.row
        )
        if not rewards:
            raise InputError("--best needs a reward that works without a reference. Name one with --rewards.")
        totals = [scores.total for scores in Scorer(rewards, None, self.model.prompts).score(answers, step=0)]
        best = max(range(len(totals)), key=lambda index: (totals[index] is not None, totals[index] or 0))
        return records[best] | {"score": totals[best]}
