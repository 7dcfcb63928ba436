"""Examples to rollouts, for training, evaluation and generation alike."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from grpo.data.chat import PromptBuilder
from grpo.distributed.world import World
from grpo.errors import Diagnosis, NumericalStop
from grpo.numerics.guard import ForwardGuard
from grpo.sampling.protocol import NonFiniteLogits, Sampler, SamplerOverflow
from grpo.types import Completion, Example, Group, Ids, Request, Rollout, SamplingParams

Interruptible = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class RolloutSpec:
    """How each prompt's group is sampled."""

    num_generations: int
    max_tokens: int
    seed: tuple[int, ...]
    params: SamplingParams


def written_group(example: Example, text: str, prompts: PromptBuilder, size: int = 1) -> Group:
    """A group whose rollouts no model drew: a demonstration, or a finished translation."""
    token_ids = prompts.encode_demonstration(example.row["prompt"], text)
    messages = [{"role": "assistant", "content": text}]
    return Group(example, [Rollout((), token_ids, (False,) * len(token_ids), (), messages, "stop", 0)] * size)


class EpisodeRunner:
    """An episode is one turn of the model. No token is ever drawn from broken logits.

    `fallback` gives the sampler that takes over from one that overflows.
    """

    def __init__(
        self,
        sampler: Sampler,
        prompts: PromptBuilder,
        guard: ForwardGuard,
        world: World,
        interruptible: Interruptible = nullcontext,
        fallback: Callable[[SamplerOverflow], Sampler] | None = None,
    ) -> None:
        self.sampler, self.fallback, self.prompts, self.guard = sampler, fallback, prompts, guard
        self.world, self.interruptible = world, interruptible

    def run(self, examples: list[tuple[int, Example]], spec: RolloutSpec, policy_version: int) -> list[Group]:
        """All ranks call it, each with its own examples. Each example comes with its draw number."""
        requests = self.world.together(lambda: self._requests(examples, spec))
        size = spec.num_generations
        locations = [example.location for _, example in examples for _ in range(size)]
        try:
            with self.sampler.sync_weights(policy_version):
                completions = self._generate(requests, locations, spec.params)
        except SamplerOverflow as overflow:
            if self.fallback is None:
                raise
            self.sampler = self.fallback(overflow)
            return self.run(examples, spec, policy_version)
        prompt_ids = [request.prompt_ids for request in requests]
        rollouts = self.world.together(lambda: list(map(self._rollout, prompt_ids, completions)))
        return [Group(example, rollouts[i * size : (i + 1) * size]) for i, (_, example) in enumerate(examples)]

    def _requests(self, examples: list[tuple[int, Example]], spec: RolloutSpec) -> list[Request]:
        requests = []
        for draw, example in examples:
            prompt_ids = self.prompts.encode_row(example.row)
            for index in range(spec.num_generations):
                requests.append(Request(prompt_ids, spec.max_tokens, rng_key=(*spec.seed, draw, index)))
        return requests

    def _rollout(self, prompt_ids: Ids, completion: Completion) -> Rollout:
        return Rollout(
            prompt_ids=prompt_ids,
            completion_ids=completion.token_ids,
            loss_mask=(True,) * len(completion.token_ids),
            sampler_logprobs=completion.logprobs,
            messages=[{"role": "assistant", "content": self.prompts.decode(completion.token_ids)}],
            finish_reason=completion.finish_reason,
            policy_version=completion.policy_version,
        )

    def _generate(self, requests: list[Request], locations: list[str], params: SamplingParams) -> list[Completion]:
        """If any rank's logits are broken, all ranks upcast the block at fault and sample again."""

        def attempt() -> tuple[list[Completion], dict[str, Any] | None]:
            try:
                with self.interruptible():
                    return self.sampler.generate(requests, params), None
            except NonFiniteLogits as error:
                index = error.request_index
                return [], {"row": locations[index], "prompt_ids": requests[index].prompt_ids}

        while True:
            completions, failure = self.world.together(attempt)
            if not (failures := list(filter(None, self.world.gather(failure)))):
                return completions
            with self.guard.watching(self.guard.policy) as modules:
                rerun = self.world.together(attempt if failure else lambda: None)
            completions, failure = rerun or (completions, None)
            if not any(self.world.gather(failure)):  # watched blocks are not compiled, so they may draw other tokens
                return completions
            if not self.guard.upcast_blocks_of(modules):
                advice = "The weights are finite and fp32 does not help. Remove these rows, or check the model."
                raise NumericalStop(Diagnosis("logits", next(iter(modules), None), advice, failures))
