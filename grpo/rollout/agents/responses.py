"""The forms of OpenAI's Responses API, which the Agents SDK calls by default.

It lists an assistant's turn as several items: its reasoning, its text, and each of its tool calls.
"""

import time
from collections.abc import Iterator
from typing import Any

from pydantic import PositiveInt

from grpo.rollout.agents.calls import (
    Answer,
    CallBody,
    ModelCall,
    Refusal,
    chat_message,
    template_call,
    text_in,
    unsupported,
)
from grpo.rollout.agents.chat_completions import Event
from grpo.types import Messages

Item = dict[str, Any]


class ResponsesBody(CallBody):
    """A call. `stored` holds the items of the rollout's earlier responses, with their input, by their id."""

    input: str | list[Item] = []
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    previous_response_id: str | None = None
    reasoning: dict[str, Any] = {}

    def read(self, stored: dict[str, list[Item]]) -> ModelCall:
        messages = [chat_message("system", self.instructions)] if self.instructions else []
        messages += _messages(self._items(stored))
        return self.model_call(messages, self.max_output_tokens, self.reasoning.get("effort"))

    def response(self, answer: Answer, stored: dict[str, list[Item]]) -> dict[str, Any]:
        response_id = f"resp_{answer.number}"
        output = list(_output(answer))
        stored[response_id] = self._items(stored) + output
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        return {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if answer.is_truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.is_truncated else None,
            "output": output,
            "parallel_tool_calls": self.parallel_tool_calls,
            "tool_choice": self.tool_choice,
            "tools": self.tools,
            "usage": usage,
        }

    def events(self, response: dict[str, Any]) -> Iterator[Event]:
        begun: Item = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Item]] = [("created", {"response": begun})]
        for index, item in enumerate(response["output"]):
            events += [(name, data | {"output_index": index}) for name, data in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (name, data) in enumerate(events):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data

    def _items(self, stored: dict[str, list[Item]]) -> list[Item]:
        own = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        previous = self.previous_response_id
        if previous is None:
            return own
        if previous not in stored:
            message = f"This rollout has had no response with the id {previous!r:.60}."
            raise Refusal(message, "previous_response_id", "previous_response_not_found")
        return stored[previous] + own


def _messages(items: list[Item]) -> Messages:
    messages: Messages = []

    def assistants_turn(*, ended_by: tuple[str, ...]) -> dict[str, Any]:
        """Return the turn that is being put together, or begin one if that has any of the parts `ended_by`."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, ended_by)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message")
        if kind == "reasoning":
            turn = assistants_turn(ended_by=("reasoning_content", "content", "tool_calls"))
            turn["reasoning_content"] = text_in(item.get("content") or item.get("summary"))
        elif kind == "message" and item["role"] == "assistant":
            assistants_turn(ended_by=("content", "tool_calls"))["content"] = text_in(item["content"])
        elif kind == "function_call":
            assistants_turn(ended_by=()).setdefault("tool_calls", []).append(template_call(item["call_id"], item))
        elif kind == "function_call_output":
            messages.append(chat_message("tool", item["output"]) | {"tool_call_id": str(item["call_id"])})
        elif kind == "message" and item["role"] != "tool":
            messages.append(chat_message(item["role"], item["content"]))
        else:
            raise unsupported("input", f"an item of the type {kind!r:.60}")
    return messages


def _output(answer: Answer) -> Iterator[Item]:
    done = {"status": "incomplete" if answer.is_truncated else "completed"}
    if answer.reasoning:
        content: list[Item] = [{"type": "reasoning_text", "text": answer.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{answer.number}", "summary": [], "content": content}
    if answer.content or not answer.tool_calls:
        content = [{"type": "output_text", "text": answer.content, "annotations": []}]
        yield {"type": "message", "id": f"msg_{answer.number}", "role": "assistant", "content": content} | done
    for call in answer.tool_calls:
        function = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", "id": f"fc_{call.id}"} | function | done


def _item_events(item: Item) -> Iterator[tuple[str, dict[str, Any]]]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
