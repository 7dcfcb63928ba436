"""The forms of OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator
from typing import Any

from pydantic import PositiveInt

from grpo.rollout.agents.calls import Answer, CallBody, ModelCall, chat_message, template_call, text_in
from grpo.types import Messages

Event = tuple[str | None, dict[str, Any] | str]  # a server-sent event's name, and its data


class ChatBody(CallBody):
    messages: list[dict[str, Any]]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    reasoning_effort: str | None = None

    def read(self, _stored: dict[str, Messages]) -> ModelCall:
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self.model_call(list(map(_message, self.messages)), max_tokens, self.reasoning_effort)

    def response(self, answer: Answer, _stored: dict[str, Messages]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": answer.content}
        finish_reason = "stop"
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            finish_reason = "tool_calls"
            message["content"] = answer.content or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in answer.tool_calls
            ]
        choice = {"index": 0, "message": message, "finish_reason": "length" if answer.is_truncated else finish_reason}
        usage = {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        }
        return {
            "id": f"chatcmpl-{answer.number}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [choice | {"logprobs": None}],
            "usage": usage,
        }

    def events(self, response: dict[str, Any]) -> Iterator[Event]:
        [choice] = response["choices"]
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        chunk = response | {"object": "chat.completion.chunk", "usage": None}
        yield None, chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield None, chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if self.stream_options.get("include_usage"):
            yield None, chunk | {"choices": [], "usage": response["usage"]}
        yield None, "[DONE]"


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = chat_message(given["role"], given.get("content"))
    reasoning = text_in(given.get("reasoning_content") or given.get("reasoning"))
    if reasoning:
        message["reasoning_content"] = reasoning
    if given.get("tool_calls"):
        message["tool_calls"] = [template_call(call.get("id"), call["function"]) for call in given["tool_calls"]]
    if message["role"] == "tool":
        message["tool_call_id"] = str(given.get("tool_call_id"))
    return message
