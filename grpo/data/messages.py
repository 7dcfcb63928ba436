"""Chat messages, as rows hold them and as templates need them."""

import ast
import copy
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from grpo.readers.image_values import is_image_part
from grpo.types import Messages, Prompt, Row

# An assistant prefill stops where the model should continue. These endings, or this length, suggest a whole answer.
WHOLE_ANSWER_ENDING = re.compile(r"(?:[.!?。！？}\d]|</(?!think)\w+>)\Z")
WHOLE_ANSWER_LENGTH = 400
OPEN_ENDING = re.compile(r"(?:[:：]|<\w+>|</think>|```\w+)\Z")  # after these, an answer is still to come

ROLES = ("system", "developer", "user", "assistant", "tool")
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
TEXT_AFTER_A_LIST = re.compile(r"\}\s*\]\s*[^\s,}\]]")
# The keys of a message, as JSON or Python spells them. ShareGPT's have `from` and `value`.
SPELT_ROLE = re.compile(rf"""['"](?:role|from)['"]\s*:\s*['"](?:{"|".join(ROLES)}|human|gpt)['"]""")
SPELT_CONTENT = re.compile(r"""['"](?:content|value)['"]\s*:""")


def is_message(turn: Any) -> bool:
    """Return whether a turn is a message of text, or of text and image parts. One that calls tools may be empty."""
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        return False
    content = turn.get("content")
    if isinstance(content, list):
        return all(_is_text_part(part) or is_image_part(part) for part in content)
    return isinstance(content, str) or (content is None and bool(turn.get("tool_calls")))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def is_demonstration(value: Any) -> bool:
    """Return whether a value is text, or messages that begin and end with the assistant's, to follow a prompt."""
    if not isinstance(value, list):
        return isinstance(value, str)
    return bool(value) and all(map(is_message, value)) and value[0]["role"] == value[-1]["role"] == "assistant"


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def parts_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def without_images(messages: Messages) -> Messages:
    return [turn | {"content": text_of(turn)} if any(map(is_image_part, parts_of(turn))) else turn for turn in messages]


def last_text(prompt: Prompt) -> str:
    """Return the prompt's question. An assistant prefill is skipped, since many rows share one."""
    if isinstance(prompt, str):
        return prompt
    return text_of(prompt[-2] if has_prefill(prompt) and len(prompt) > 1 else prompt[-1])


def has_prefill(prompt: Prompt) -> bool:
    """Return whether the prompt ends in an assistant prefill, which is the beginning of the answer."""
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def ends_in_a_whole_answer(prompt: Prompt) -> bool:
    if isinstance(prompt, str) or not has_prefill(prompt):
        return False
    text = text_of(prompt[-1]).rstrip()
    if OPEN_ENDING.search(text):
        return False
    return len(text) > WHOLE_ANSWER_LENGTH or WHOLE_ANSWER_ENDING.search(text) is not None


def is_preamble(text: str) -> bool:
    """Return whether a text may be only an opening sentence: it is short, and has no number and no closed markup."""
    return len(text) <= WHOLE_ANSWER_LENGTH and not re.search(r"\d|\}|</", text)


def spelt_messages(value: Any) -> Any:
    """Parse a text that spells a list of messages, as a table's cell must. Any other value is returned as it is.

    Raise ValueError if the text seems to be meant as messages, and is neither JSON nor a Python literal of them.
    """
    if not isinstance(value, str) or not LIST_OF_OBJECTS.match(value):
        return value
    if not SPELT_ROLE.search(value) or not SPELT_CONTENT.search(value):
        return value
    try:
        messages = _literal(value)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        if TEXT_AFTER_A_LIST.search(value) and not value.rstrip().endswith("]"):  # the prompt quotes a conversation
            return value
        raise ValueError("it is neither JSON nor a Python literal") from None
    if not isinstance(messages, list) or not all(map(is_message, messages)):
        raise ValueError("not every item has a `role` and a `content`")
    return map_texts(well_formed, messages)


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text, strict=False)  # a cell may have a real line break inside a string
    with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape sequence
        return ast.literal_eval(text.strip())


def template_arguments(row: Row) -> dict[str, Any]:
    """Read template arguments from the `chat_template_kwargs` and `tools` columns, which a table holds as JSON."""
    if "chat_template_kwargs" not in row and "tools" not in row:
        return {}
    # A value of any other shape is not meant for the template.
    keywords = parsed(row.get("chat_template_kwargs"))
    tools = parsed(row.get("tools"))
    arguments = without_nulls(keywords) if isinstance(keywords, dict) else {}
    if tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        arguments["tools"] = without_nulls(tools)
    return arguments


def parsed(value: Any) -> Any:
    """Parse a value that is JSON text, and return any other as it is."""
    if isinstance(value, str | bytes):
        with suppress(ValueError):
            return json.loads(value)
    return value


def normalised(messages: Messages) -> Messages:
    """Return a row's messages in the form that chat templates read."""
    return list(map(_with_parsed_calls, without_nulls(messages)))


def _with_parsed_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Parse the arguments of a message's tool calls, which OpenAI's API gives as JSON text."""
    calls = parsed(message.get("tool_calls"))
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return message
    return message | {"tool_calls": list(map(_parsed_call, calls))}


def _parsed_call(call: dict[str, Any]) -> dict[str, Any]:
    function = parsed(call.get("function")) or {key: call[key] for key in call if key not in ("id", "type")}
    if not isinstance(function, dict):
        return call
    arguments = parsed(function.get("arguments", function.get("parameters"))) or {}
    if "arguments" in call:  # a template may read the flat form
        call = call | {"arguments": arguments}
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def with_arguments_as_text(messages: Messages) -> Messages | None:
    """Write the calls' arguments as JSON, for a template that takes no mapping. Return None if none is a mapping."""
    changed = copy.deepcopy(messages)
    calls = [call for message in changed for call in message.get("tool_calls") or []]
    for call in calls:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return None if changed == messages else changed


def without_nulls(value: Any) -> Any:
    """Drop None values. Arrow fills a message's missing keys with None, which a template would take as given."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON escapes can produce and which can be neither tokenized nor saved."""
    return text.encode(errors="replace").decode()


def with_system_in_user_turn(messages: Messages) -> Messages | None:
    """Fold the system message into the user's turn, for a template that rejects it. Return None if there is none."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return None
    system, user, *rest = messages
    if any(map(is_image_part, parts_of(system) + parts_of(user))):
        return [user | {"content": [*parts_of(system), {"type": "text", "text": "\n\n"}, *parts_of(user)]}, *rest]
    return [user | {"content": f"{text_of(system)}\n\n{text_of(user)}"}, *rest]
