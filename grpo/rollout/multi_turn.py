"""An episode of several turns, in which the model's turns alternate with replies."""

from dataclasses import dataclass, field, replace
from typing import Any

from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of
from grpo.data.messages import map_texts, text_of
from grpo.data.responses import MalformedCall
from grpo.data.turns import LONGEST_TOKEN, Turns, as_replies
from grpo.errors import EpisodeError
from grpo.functions import copied
from grpo.images.files import files_in, opened
from grpo.rollout.environments import Content, Environment, Environments, error_text
from grpo.rollout.plays import Play
from grpo.rollout.transcript import Transcript
from grpo.types import Completion, Example, Ids, Images, Messages, Request, Rollout, Score

MAX_POSITIONS = 2**20  # of a model that states no limit


@dataclass(eq=False)
class Episode:
    """The state of one episode so far."""

    example: Example  # with the environment's observation
    environment: Environment
    first: Request  # the request of the first turn
    transcript: Transcript
    reply_images: Images = ()
    replies: Messages = field(default_factory=list)  # the replies to the last turn, until they are appended
    earlier_tokens: int = 0  # of the next turn's context, which the last turn's sequence has
    tool_rounds: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    rewards: dict[str, Score] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def images(self) -> Images:
        return self.first.images + self.reply_images

    def tokens_left(self, context_ids: Ids) -> int:
        """Return what remains of the length limit, for a turn that follows these tokens."""
        after_prompt = len(context_ids) - len(self.first.prompt_ids)
        return self.first.max_tokens - max(after_prompt, len(self.transcript.completion_ids))

    def request(self) -> Request:
        transcript = self.transcript
        if not transcript.turns:
            return self.first
        rng_key = (*self.first.rng_key, transcript.turns)
        # Only a whole prefill can take in a new image.
        has_new_image = any(image.positions[0] >= self.earlier_tokens for image in self.reply_images)
        earlier_tokens = 0 if has_new_image else self.earlier_tokens
        max_tokens = self.tokens_left(transcript.token_ids)
        return Request(transcript.token_ids, max_tokens, rng_key, earlier_tokens, self.first.draw, self.images)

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
        if self.environments.agent:
            self.environments.agent.check(example)
        has_tools = self.environments.has_tools
        row = example.row | {"tools": self.environments.all_schemas} if has_tools else example.row
        self.turns.check(row, has_tools=has_tools, has_user_turns=self.environments.has_user_turns)

    def play(self, environment: Environment, example: Example, request: Request) -> Play[Rollout]:
        """Run one episode to its end. `request` is the first turn, before any observation is added to its prompt."""
        agent = self.environments.agent
        if agent:
            return (yield from agent.play(self.turns, example, request, self.max_length or MAX_POSITIONS))
        observed = yield from self.environments.reset(environment, example)
        if observed is not example:
            request = self._with_prompt(request, observed)
        episode = Episode(observed, environment, request, Transcript(request.prompt_ids, request.prompt_ids))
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
        transcript = episode.transcript
        message = self.turns.parser.without_calls(completion.token_ids, transcript.token_ids)
        problem = None
        schemas = self.environments.schemas(episode.example.row)
        if schemas:
            try:
                message = self.turns.parse(completion.token_ids, transcript.token_ids, schemas)
            except MalformedCall as error:
                problem = str(error)
        transcript.add_turn(completion, message)
        return problem

    def _get_replies(self, episode: Episode, problem: str | None) -> Play[None]:
        """Answer the last turn with its tools' results, or with the user's turn. Without replies, the episode ends."""
        environment = episode.environment
        transcript = episode.transcript
        tool_calls = transcript.messages[-1].get("tool_calls")
        if transcript.finish_reason == "length" or transcript.turns == self.settings.max_turns:
            return
        if not problem and not tool_calls:
            if environment.has("user_turn"):
                messages = opened(copied(episode.example.row["prompt"] + transcript.messages))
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
        transcript = episode.transcript
        replies = episode.replies
        episode.replies = []
        tokens_left = episode.tokens_left(transcript.token_ids)
        if sum(len(text_of(reply)) for reply in replies) < LONGEST_TOKEN * tokens_left:
            context_ids, episode.earlier_tokens = self._context_after(episode, replies)
            if min(episode.tokens_left(context_ids), tokens_left - 1) > 0:
                new_ids = context_ids[episode.earlier_tokens :]
                files = list(files_in(replies))
                episode.reply_images += self.prompts.place_images(new_ids, files, episode.earlier_tokens)
                transcript.set_context(context_ids, replies)
                return True
        transcript.finish_reason = "length"
        return False

    def _context_after(self, episode: Episode, replies: Messages) -> tuple[Ids, int]:
        """Return the tokens that the next turn follows, and how many of them are the last turn's sequence."""
        row = episode.example.row
        earlier = episode.transcript.token_ids
        kinds = [reply for reply in replies if reply["role"] in ("tool", "user")]
        if self.turns.can_append(kinds, row):
            return earlier + self.turns.reply_ids(earlier, replies, row), len(earlier)
        if episode.images or any(files_in(replies)):
            raise EpisodeError(
                f"The chat template rewrites earlier turns, and the episode of {episode.example.location} has images. "
                "Set chat_template_kwargs to enable_thinking=false, or chat_template to one that does not."
            )
        later = [
            message if message["role"] == "assistant" else map_texts(self.prompts.as_plain_text, message)
            for message in episode.transcript.messages + replies
        ]
        return self.turns.conversation_ids(row["prompt"] + later, row), 0

    def _get_reward(self, episode: Episode) -> Play[None]:
        environment = episode.environment
        name = type(environment.instance).__name__
        call = environment.bind("get_reward", _as_score)
        outcome = yield from self.environments.ask(environment, call, episode.example.location)
        episode.rewards[name] = outcome.value
        if outcome.error:
            episode.failures[name] = "get_reward failed after one of its tools had timed out"

    def _rollout(self, episode: Episode, example: Example) -> Rollout:
        transcript = episode.transcript
        return replace(
            transcript.rollout(),
            rewards=dict.fromkeys(self.environments.reward_names) | episode.rewards,
            failures=episode.failures,
            images=episode.images,
            counts={
                "turns": transcript.turns,
                "tool_calls": episode.tool_calls,
                "tool_failures": episode.tool_failures,
            },
            prompt=None if episode.example is example else episode.example.row["prompt"],
            environment=episode.environment.instance,
        )


def _as_score(value: Any) -> Score:
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"It must return a number or None, not {value!r:.60}.")
    return None if value is None else float(value)
