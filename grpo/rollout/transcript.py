"""The tokens of an episode, in the order of its turns, with a fork wherever a turn does not follow the one before.

An agent asks A, gets x, adds the result B, gets y, and then replaces the history by a summary CD, to which it gets z:

    prompt_ids       A
    completion_ids   x  B  y  D  z        Each sampled token stands here once, so it is trained once.
    loss_mask        1  0  1  0  1
    forks                     ^ C         What follows the fork has the context C, in place of A x B y.

The branches, which the learner runs, are A xBy and C Dz.
"""

from dataclasses import dataclass, field

from grpo.types import Completion, FinishReason, Fork, Ids, Messages, Rollout


@dataclass(eq=False)
class Transcript:
    prompt_ids: Ids = ()
    token_ids: Ids = ()  # of the branch that the last turn is on
    completion_ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    turns: int = 0
    finish_reason: FinishReason = "stop"
    policy_version: int = 0  # of the first turn

    def set_context(self, context_ids: Ids, messages: Messages) -> None:
        """Let the next turn follow these tokens. `messages` are those that the transcript does not show yet."""
        if not self.turns:
            self.prompt_ids = context_ids
        elif context_ids[: len(self.token_ids)] == self.token_ids:
            self._append_unsampled(context_ids[len(self.token_ids) :])
        else:
            self.forks.append(Fork(len(self.completion_ids), len(self.messages), context_ids[:-1]))
            self._append_unsampled(context_ids[-1:])
        self.token_ids = context_ids
        self.messages += messages

    def add_turn(self, completion: Completion, message: dict[str, object]) -> None:
        if not self.turns:
            self.policy_version = completion.policy_version
        if self.finish_reason == "stop":
            self.finish_reason = completion.finish_reason
        self.turns += 1
        self.token_ids += completion.token_ids
        self.completion_ids += completion.token_ids
        self.loss_mask += [True] * len(completion.token_ids)
        self.logprobs += completion.logprobs
        self.messages.append(message)

    def rollout(self) -> Rollout:
        return Rollout(
            prompt_ids=self.prompt_ids,
            completion_ids=tuple(self.completion_ids),
            loss_mask=tuple(self.loss_mask),
            sampler_logprobs=tuple(self.logprobs),
            messages=self.messages or [{"role": "assistant", "content": ""}],
            finish_reason=self.finish_reason,
            policy_version=self.policy_version,
            forks=tuple(self.forks),
        )

    def _append_unsampled(self, token_ids: Ids) -> None:
        self.completion_ids += token_ids
        self.loss_mask += [False] * len(token_ids)
        self.logprobs += [0.0] * len(token_ids)
