"""An episode of several turns, in which the model's turns alternate with replies."""

from dataclasses import dataclass, field, replace
from typing import Any

from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of
from grpo.data.messages import text_of
from grpo.data.responses import MalformedCall
from grpo.data.turns import Turns, as_replies
from grpo.errors import EpisodeError
from grpo.functions import copied
from grpo.images.files import files_in, opened
from grpo.rollout.environments import Content, Environment, Environments, error_text
from grpo.rollout.plays import Play
from grpo.types import Completion, Example, FinishReason, Ids, Images, Messages, Request, Rollout, Score

LONGEST_TOKEN = 256  # in characters. A reply that would not fit even in tokens this long is not tokenized


@dataclass(eq=False)
class Episode:
    """The state of one episode so far."""

    example: Example  # with the environment's observation
    environment: Environment
    first: Request  # the request of the first turn
    completion_ids: Ids = ()
    loss_mask: tuple[bool, ...] = ()
    logprobs: tuple[float, ...] = ()
    messages: Messages = field(default_factory=list)
    reply_images: Images = ()
    replies: Messages = field(default_factory=list)  # the replies to the last turn, until they are appended
    earlier_tokens: int = 0  # the sequence's length when the last turn ended
    turns: int = 0
    tool_rounds: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    finish_reason: FinishReason = "stop"
    policy_version: int = 0  # of the first turn
    rewards: dict[str, Score] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def token_ids(self) -> Ids:
        return self.first.prompt_ids + self.completion_ids

    @property
    def images(self) -> Images:
        return self.first.images + self.reply_images

    @property
    def tokens_left(self) -> int:
        return self.first.max_tokens - len(self.completion_ids)

    def request(self) -> Request:
        if not self.turns:
            return self.first
        rng_key = (*self.first.rng_key, self.turns)
        # Only a whole prefill can take in a new image.
        has_new_image = any(image.positions[0] >= self.earlier_tokens for image in self.reply_images)
        earlier_tokens = 0 if has_new_image else self.earlier_tokens
        return Request(self.token_ids, self.tokens_left, rng_key, earlier_tokens, self.first.draw, self.images)

    def append(self, token_ids: Ids, logprobs: tuple[float, ...] | None, messages: Messages) -> None:
        """Extend the completion. `logprobs` is None for the environment's tokens, which are masked out of the loss."""
        self.completion_ids += token_ids
        self.loss_mask += (logprobs is not None,) * len(token_ids)
        self.logprobs += logprobs or (0.0,) * len(token_ids)
        self.messages += messages

    def add_result(self, name: str, content: Content, *, has_failed: bool) -> None:
        self.replies.append({"role": "tool", "name": name, "content": content})
        self.tool_calls += 1
        self.tool_failures += has_failed


class MultiTurn:
    """Plays episodes. It uses no collective, so ranks finish theirs independently."""

    def __init__(self, environments: Environments, prompts: PromptBuilder, max_length: int | None) -> None:
        self.environments = environments
        self.settings = environments.settings
        self.prompts = prompts
        self.turns = Turns(prompts)
        self.max_length = max_length  # of a prompt plus its longest completion

    def check(self, example: Example) -> None:
        """Raise if the chat template cannot take replies. Another row may have tools where this one has none."""
        has_tools = self.environments.has_tools
        row = example.row | {"tools": self.environments.all_schemas} if has_tools else example.row
        self.turns.check(row, has_tools=has_tools, has_user_turns=self.environments.has_user_turns)

    def play(self, environment: Environment, example: Example, request: Request) -> Play[Rollout]:
        """Run one episode to its end. `request` is the first turn, before any observation is added to its prompt."""
        observed = yield from self.environments.reset(environment, example)
        if observed is not example:
            request = self._with_prompt(request, observed)
        episode = Episode(observed, environment, request)
        while True:
            completion = yield episode.request()
            problem = self._record_turn(episode, completion)
            yield from self._get_replies(episode, problem)
            if not episode.replies or not self._append_replies(episode):
                break
        if environment.has("get_reward"):
            yield from self._get_reward(episode)
        return self._rollout(episode, example)

    def _with_prompt(self, request: Request, example: Example) -> Request:
        prompt_ids = self.prompts.encode_row(example.row)
        if self.max_length and len(prompt_ids) + request.max_tokens > self.max_length:
            raise EpisodeError(
                f"With what reset returned, the prompt of {example.location} has {len(prompt_ids)} tokens, and "
                f"there is room for {self.max_length - request.max_tokens}. In training, raise max_prompt_length."
            )
        images = self.prompts.place_images(prompt_ids, images_of(example.row))
        return replace(request, prompt_ids=prompt_ids, images=images)

    def _record_turn(self, episode: Episode, completion: Completion) -> str | None:
        """Append the model's turn to the episode. Return the parse error of a malformed tool call, or None."""
        message = self.turns.parser.without_calls(completion.token_ids, episode.token_ids)
        problem = None
        schemas = self.environments.schemas(episode.example.row)
        if schemas:
            try:
                message = self.turns.parse(completion.token_ids, episode.token_ids, schemas)
            except MalformedCall as error:
                problem = str(error)
        episode.append(completion.token_ids, completion.logprobs, [message])
        if not episode.turns:
            episode.policy_version = completion.policy_version
        episode.turns += 1
        episode.earlier_tokens = len(episode.token_ids)
        episode.finish_reason = completion.finish_reason
        return problem

    def _get_replies(self, episode: Episode, problem: str | None) -> Play[None]:
        """Answer the last turn with its tools' results, or with the user's turn. Without replies, the episode ends."""
        environment = episode.environment
        tool_calls = episode.messages[-1].get("tool_calls")
        if episode.finish_reason == "length" or episode.turns == self.settings.max_turns:
            return
        if not problem and not tool_calls:
            if environment.has("user_turn"):
                messages = opened(copied(episode.example.row["prompt"] + episode.messages))
                call = environment.bind("user_turn", as_replies, messages)
                outcome = yield from self.environments.ask(environment, call, episode.example.location)
                episode.replies = outcome.value or []
        elif episode.tool_rounds != self.settings.max_tool_calling_iterations:
            episode.tool_rounds += 1
            if problem:
                episode.add_result("unknown", error_text(problem), has_failed=True)
            for tool_call in tool_calls or ():  # in order, since each may change the environment
                result, has_failed = yield from self.environments.call_tool(environment, tool_call["function"])
                episode.add_result(tool_call["function"]["name"], result, has_failed=has_failed)

    def _append_replies(self, episode: Episode) -> bool:
        """Append the replies and return True. If no further turn would fit, drop them and truncate the episode."""
        replies = episode.replies
        episode.replies = []
        if sum(len(text_of(reply)) for reply in replies) < LONGEST_TOKEN * episode.tokens_left:
            token_ids = self.turns.reply_ids(episode.completion_ids, replies, episode.example.row)
            if len(token_ids) < episode.tokens_left:
                files = list(files_in(replies))
                episode.reply_images += self.prompts.place_images(token_ids, files, len(episode.token_ids))
                episode.append(token_ids, None, replies)
                return True
        episode.finish_reason = "length"
        return False

    def _get_reward(self, episode: Episode) -> Play[None]:
        environment = episode.environment
        name = type(environment.instance).__name__
        call = environment.bind("get_reward", _as_score)
        outcome = yield from self.environments.ask(environment, call, episode.example.location)
        episode.rewards[name] = outcome.value
        if outcome.error:
            episode.failures[name] = "get_reward failed after one of its tools had timed out"

    def _rollout(self, episode: Episode, example: Example) -> Rollout:
        return Rollout(
            prompt_ids=episode.first.prompt_ids,
            completion_ids=episode.completion_ids,
            loss_mask=episode.loss_mask,
            sampler_logprobs=episode.logprobs,
            messages=episode.messages,
            finish_reason=episode.finish_reason,
            policy_version=episode.policy_version,
            rewards=dict.fromkeys(self.environments.reward_names) | episode.rewards,
            failures=episode.failures,
            images=episode.images,
            counts={"turns": episode.turns, "tool_calls": episode.tool_calls, "tool_failures": episode.tool_failures},
            prompt=None if episode.example is example else episode.example.row["prompt"],
            environment=episode.environment.instance,
        )


def _as_score(value: Any) -> Score:
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"It must return a number or None, not {value!r:.60}.")
    return None if value is None else float(value)
