"""Turn an agent's calls into tokens, and the sampled tokens into answers.

An agent sends its whole history as text, and tokenizing that again could change what was sampled. So a call whose
messages are an earlier call's, then that call's answer, then replies, goes on from the tokens of the earlier call.
Any other call is rendered anew, and begins a branch.
"""

import json
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from grpo.data.messages import template_arguments
from grpo.data.responses import MalformedCall, Message
from grpo.data.turns import LONGEST_TOKEN, Turns
from grpo.errors import InputError
from grpo.rollout.agents.calls import Answer, ModelCall, Refusal, ToolCall, unsupported
from grpo.rollout.transcript import Transcript
from grpo.types import Completion, Ids, Messages, Request, Row, StopStrings

MAX_CALLS = 256  # of one rollout, unless `max_turns` is set
GROWTH = 3  # the sampler leaves room for a sequence to grow by this many times its length


class Context(NamedTuple):
    """The tokens that a call's answer follows."""

    token_ids: Ids
    earlier_tokens: int  # of these, an earlier call's sequence has this many
    history: int  # the digest of the call's messages


class Conversation:
    """The calls of one rollout."""

    def __init__(self, turns: Turns, row: Row, first: Request, max_length: int, max_calls: int | None) -> None:
        self.turns = turns
        self.prompts = turns.prompts
        self.first = first  # it has the rollout's random key, and the most tokens that one call may sample
        self.max_length = max_length
        self.max_calls = max_calls or MAX_CALLS
        self.transcript = Transcript()
        self.prompt: Messages | None = None  # the first call's messages
        self.prompt_arguments: Row = {}
        self.tool_calls = 0
        self.malformed_calls = 0
        self._row_arguments = {key: value for key, value in template_arguments(row).items() if key != "tools"}
        self._sequences: dict[int, Ids] = {}  # by the digest of a history that ends in an answer
        self._shown: set[tuple[str, str]] = set()  # the role and content of each message in the transcript

    def context_of(self, call: ModelCall) -> Context:
        """Return the call's tokens, or raise a Refusal."""
        if self.transcript.turns >= self.max_calls:
            message = f"A rollout may make {self.max_calls} calls. End the agent's loop sooner, or raise max_turns."
            raise Refusal(message, code="too_many_calls")
        if sum(len(message["content"]) for message in call.messages) > LONGEST_TOKEN * self.max_length:
            raise self._too_long("far more")
        if "reasoning_effort" in call.template_arguments and not self._template_reads("reasoning_effort"):
            raise unsupported("reasoning_effort", "reasoning_effort, which this model's chat template does not read")
        try:
            context = self._context_of(call)
        except InputError as error:
            raise Refusal(str(error), "messages") from None
        if len(context.token_ids) >= self.max_length:
            raise self._too_long(str(len(context.token_ids)))
        return context

    def request(self, call: ModelCall, context: Context) -> Request:
        first = self.first
        turn = self.transcript.turns
        room = self.max_length - len(context.token_ids)
        max_tokens = min(call.max_tokens or room, first.max_tokens, room)
        return Request(
            prompt_ids=context.token_ids,
            max_tokens=max_tokens,
            rng_key=(*first.rng_key, turn) if turn else first.rng_key,
            earlier_tokens=context.earlier_tokens,
            draw=first.draw,
            stop_strings=StopStrings(call.stop_strings, self.prompts.tokenizer.decode) if call.stop_strings else None,
            later_tokens=min(room - max_tokens, GROWTH * (len(context.token_ids) + max_tokens)),
        )

    def answer(self, call: ModelCall, context: Context, completion: Completion) -> Answer:
        """Record the model's turn, and return it as the agent is to see it."""
        transcript = self.transcript
        sampled = self._parse(call, context, completion)
        message = _as_asked(sampled, call)
        transcript.set_context(context.token_ids, self._not_yet_shown(call))
        is_as_long_as_asked = len(completion.token_ids) == call.max_tokens  # then the run's limit has cut nothing off
        transcript.add_turn(replace(completion, finish_reason="stop") if is_as_long_as_asked else completion, message)
        if message == sampled:  # otherwise the agent's history lacks some of the sampled tokens
            self._sequences[_digest(context.history, message)] = transcript.token_ids
        functions = [tool_call["function"] for tool_call in message.get("tool_calls", ())]
        tool_calls = [
            # Mistral's template takes only ids of nine letters and digits.
            ToolCall(f"call{number:05}", function["name"], json.dumps(function["arguments"], ensure_ascii=False))
            for number, function in enumerate(functions, self.tool_calls)
        ]
        self.tool_calls += len(tool_calls)
        return Answer(
            number=transcript.turns,
            content=message["content"],
            reasoning=message.get("reasoning_content"),
            tool_calls=tool_calls,
            is_truncated=completion.finish_reason == "length",
            prompt_tokens=len(context.token_ids),
            cached_tokens=context.earlier_tokens,
            completion_tokens=len(completion.token_ids),
        )

    def _context_of(self, call: ModelCall) -> Context:
        row = self._as_row(call)
        histories = list(accumulate(call.messages, _digest, initial=hash(json.dumps(row, sort_keys=True))))
        answered = _length_up_to_last_answer(call.messages)
        earlier = self._sequences.get(histories[answered])
        replies = [{key: reply[key] for key in reply if key != "tool_call_id"} for reply in call.messages[answered:]]
        if call.tools:
            self.turns.check(row, has_tools=True, has_user_turns=False)
        if earlier and replies and self.turns.can_append(replies, row):
            return Context(earlier + self.turns.reply_ids(earlier, replies, row), len(earlier), histories[-1])
        return Context(self.turns.conversation_ids(call.messages, row), 0, histories[-1])

    def _parse(self, call: ModelCall, context: Context, completion: Completion) -> Message:
        """Parse a turn. A malformed tool call stays in the content, as other servers leave it."""
        if call.tools:
            try:
                return self.turns.parse(completion.token_ids, context.token_ids, call.tools)
            except MalformedCall:
                self.tool_calls += 1
                self.malformed_calls += 1
        if self._template_reads("</think>"):
            return self.turns.parser.with_reasoning_apart(completion.token_ids, context.token_ids)
        return self.turns.parser.without_calls(completion.token_ids, context.token_ids)

    def _not_yet_shown(self, call: ModelCall) -> Messages:
        """Return what the transcript shows before this call's answer: the replies, and anything else that is new."""
        answered = _length_up_to_last_answer(call.messages)
        rewritten = [turn for turn in call.messages[:answered] if (turn["role"], turn["content"]) not in self._shown]
        new = [turn for turn in rewritten if turn["role"] != "assistant"] + call.messages[answered:]
        self._shown.update((turn["role"], turn["content"]) for turn in new)
        if self.prompt is None:
            self.prompt = call.messages
            self.prompt_arguments = self._as_row(call)
            return []
        return new

    def _as_row(self, call: ModelCall) -> Row:
        return {"tools": call.tools, "chat_template_kwargs": self._row_arguments | call.template_arguments}

    def _template_reads(self, text: str) -> bool:
        return text in str(self.prompts.tokenizer.chat_template)

    def _too_long(self, tokens: str) -> Refusal:
        return Refusal(
            f"The maximum context length is {self.max_length} tokens, and the messages have {tokens}. In training, "
            "raise max_prompt_length.",
            "messages",
            "context_length_exceeded",
        )


def _length_up_to_last_answer(messages: Messages) -> int:
    answers = (index + 1 for index in reversed(range(len(messages))) if messages[index]["role"] == "assistant")
    return next(answers, 0)


def _digest(history: int, message: Message) -> int:
    """Return the digest of a history with one more message. The ids of tool calls do not count."""
    functions = [tool_call["function"] for tool_call in message.get("tool_calls") or ()]
    calls = json.dumps([(own["name"], own["arguments"]) for own in functions], sort_keys=True) if functions else ""
    return hash((history, message["role"], message["content"], message.get("reasoning_content") or "", calls))


def _as_asked(message: Message, call: ModelCall) -> Message:
    """Cut a turn off before the call's stop string, and keep only one tool call if the call takes no more."""
    changes: dict[str, Any] = {}
    for key in ("content", "reasoning_content"):
        text = message.get(key) or ""
        stops = [text.index(stop) for stop in call.stop_strings if stop in text]
        if stops:
            changes[key] = text[: min(stops)]
    if call.takes_one_tool_call and message.get("tool_calls"):
        changes["tool_calls"] = message["tool_calls"][:1]
    return message | changes
