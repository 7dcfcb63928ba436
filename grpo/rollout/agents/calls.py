"""An agent's call of the model, and the answer, in a form that is the same for both of OpenAI's APIs."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from grpo.data.messages import parsed
from grpo.types import Messages

MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
# These parameters do not change the answer.
IDLE = {
    "metadata", "store", "user", "safety_identifier", "service_tier", "storage_routing", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention", "prediction", "include", "continue_final_message",
}  # fmt: skip
# The run's settings replace these, since the loss assumes that they drew the tokens.
OVERRIDDEN = ("temperature", "top_p", "top_k", "min_p", "seed")
# These are accepted only with the value that changes nothing.
NEUTRAL = {
    "n": 1, "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}, "logprobs": False,
    "top_logprobs": 0, "response_format": {"type": "text"}, "text": {"format": {"type": "text"}},
    "modalities": ["text"], "truncation": "disabled", "background": False, "verbosity": "medium",
}  # fmt: skip
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Refusal(Exception):
    """A call that cannot be answered. The agent gets it as an error in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


def unsupported(param: str, what: str | None = None) -> Refusal:
    message = f"The trainer's endpoint cannot honour {what or param}. Leave it out of the agent's call."
    return Refusal(message, param, "unsupported_parameter")


@dataclass(frozen=True)
class ModelCall:
    messages: Messages  # as chat templates read them
    tools: list[dict[str, Any]]
    max_tokens: int | None
    stop_strings: tuple[str, ...]
    template_arguments: dict[str, Any]
    takes_one_tool_call: bool
    not_applied: list[str]  # the parameters that were given and have no effect, for a notice


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


class Answer(NamedTuple):
    number: int  # among the rollout's calls
    content: str
    reasoning: str | None
    tool_calls: list[ToolCall]
    is_truncated: bool
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class PendingCall:
    """A call on its way from the server to the episode. It is refused or accepted first, and answered later."""

    call: ModelCall | Refusal
    acceptance: Future[Refusal | None] = field(default_factory=Future)
    answer: Future[Answer | Refusal] = field(default_factory=Future)

    def refuse(self, refusal: Refusal) -> None:
        for future in (self.acceptance, self.answer):
            if not future.done():
                future.set_result(refusal)


class CallBody(BaseModel):
    """The parameters that both APIs have."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    stream_options: dict[str, Any] = {}
    stop: str | list[str] = []
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def model_call(self, messages: Messages, max_tokens: int | None, reasoning_effort: str | None) -> ModelCall:
        others = {name: value for name, value in (self.model_extra or {}).items() if name not in IDLE}
        for name, value in others.items():
            if name not in OVERRIDDEN and value != NEUTRAL.get(name):
                raise unsupported(name, f"{name}={value!r:.60}")
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", f"tool_choice={self.tool_choice!r:.60}, since it cannot force a call")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > MAX_STOP_STRINGS or not all(0 < len(text) <= MAX_STOP_CHARACTERS for text in stops):
            raise Refusal(f"stop takes {MAX_STOP_STRINGS} texts of 1 to {MAX_STOP_CHARACTERS} characters.", "stop")
        if not messages:
            raise Refusal("The call has no messages.", "messages")
        functions = list(map(_function_of, self.tools))
        is_strict = any(tool.get("function", tool).get("strict") for tool in self.tools)
        effort = {"reasoning_effort": reasoning_effort} if reasoning_effort else {}
        return ModelCall(
            messages=_with_result_names(messages),
            tools=[{"type": "function", "function": function} for function in functions if self.tool_choice == "auto"],
            max_tokens=max_tokens,
            stop_strings=tuple(stops),
            template_arguments=self.chat_template_kwargs | effort,
            takes_one_tool_call=not self.parallel_tool_calls,
            not_applied=[name for name in OVERRIDDEN if name in others] + ["strict"] * is_strict,
        )


def _function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's schema, which Chat Completions nests under `function` and the Responses API does not."""
    if tool.get("type") != "function":
        raise unsupported("tools", f"a tool of the type {tool.get('type')!r:.60}")
    function = tool.get("function", tool)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal("Each tool needs a name.", "tools")
    return {key: function[key] for key in ("name", "description", "parameters") if key in function}


def text_in(content: Any) -> str:
    """Return the text of a message's content, which may be a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part["type"] not in TEXT_PARTS:
            raise unsupported("messages", f"content of the type {part['type']!r:.60}")
    return "".join(part["text"] for part in content)


def chat_message(role: str, content: Any) -> dict[str, Any]:
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise unsupported("messages", f"the role {role!r:.60}")
    return {"role": "system" if role == "developer" else role, "content": text_in(content)}


def template_call(call_id: str, function: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool call as chat templates read it, with its arguments parsed."""
    arguments = parsed(function.get("arguments")) or {}
    return {"type": "function", "id": str(call_id), "function": {"name": str(function["name"]), "arguments": arguments}}


def _with_result_names(messages: Messages) -> Messages:
    """Give each tool's result the name of its call. Some templates show that."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        is_result = message["role"] == "tool"
        named.append(message | {"name": names.get(message["tool_call_id"], "unknown")} if is_result else message)
    return named
