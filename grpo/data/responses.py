"""Parse the tokens of an assistant's turn into a message: its content, its reasoning and its tool calls."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from grpo.data.chat import PromptBuilder
from grpo.data.messages import map_texts, parsed, well_formed
from grpo.data.response_templates import FORMS, JSON_IN_TAGS, REASONING_TAGS, Field, Form
from grpo.types import Ids

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking")
OPEN_REASONING = re.compile(rf"({'|'.join(map(re.escape, REASONING_TAGS))})\s*\Z")
QUOTED = re.compile(r""" '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" """, re.DOTALL | re.VERBOSE)
JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class MalformedCall(Exception):
    """The model's turn holds a tool call that cannot be parsed. The message is for the model."""


class ResponseParser:
    def __init__(self, prompts: PromptBuilder) -> None:
        self.prompts = prompts
        self.tokenizer = prompts.tokenizer
        self.own_template: dict[str, Any] | None = getattr(self.tokenizer, "response_template", None)

    def without_calls(self, turn_ids: Ids, earlier_ids: Ids) -> Message:
        """Return a turn as text. Reasoning is set apart if special tokens mark it, since decoding drops those."""
        message = {"role": "assistant", "content": self.prompts.decode(turn_ids)}
        if not self.reasoning_form:
            return message
        text = self._text(turn_ids, earlier_ids)
        return message if text == message["content"] else message | self._parts(self.reasoning_form, text)

    def with_reasoning_apart(self, turn_ids: Ids, earlier_ids: Ids) -> Message:
        """Return a turn as text, with its reasoning set apart even if ordinary `<think>` tags mark it."""
        form = self.reasoning_form or _without_tool_calls(JSON_IN_TAGS.fields)
        return self.without_calls(turn_ids, earlier_ids) | self._parts(form, self._text(turn_ids, earlier_ids))

    def _parts(self, form: Form, text: str) -> Message:
        """Return a turn's content and reasoning, or nothing if the turn does not follow the form."""
        with suppress(ValueError):  # a tokenizer's own template may require a field
            parts = self._parse(form, text, [])
            if parts.keys() & {"content", *REASONING_KEYS}:
                return {"content": ""} | map_texts(self.prompts.without_special, parts)
        return {}

    def with_calls(self, form: Form | None, turn_ids: Ids, earlier_ids: Ids, tools: list[dict[str, Any]]) -> Message:
        """Return a turn with its `tool_calls`, or raise MalformedCall. `form` is None for the tokenizer's template."""
        try:
            if form:
                message = self._parse(form, self._text(turn_ids, earlier_ids), tools)
            else:
                message = self.tokenizer.parse_response(list(turn_ids), prefix=list(earlier_ids), tools=tools)
            for call in message.get("tool_calls") or []:
                function = call["function"]
                function["arguments"] = parsed(function.get("arguments")) or {}
                if not isinstance(function["name"], str) or not isinstance(function["arguments"], dict):
                    raise TypeError
            message = map_texts(well_formed, message)
        except (ValueError, RecursionError):
            raise MalformedCall("The tool call is not valid JSON.") from None
        except (KeyError, TypeError, AttributeError):
            raise MalformedCall("A tool call needs a name, and an object of arguments.") from None
        if form and form.call_marker and form.call_marker in (message.get("content") or ""):
            raise MalformedCall("The tool call does not have the required form.")
        return {"role": "assistant"} | message | {"content": message.get("content") or ""}

    def form_of(self, turn_ids: Ids, earlier_ids: Ids, calls: list[dict[str, Any]]) -> Form | None:
        """Return the first form that finds these calls in the turn."""
        for form in FORMS:
            with suppress(MalformedCall):
                if self.with_calls(form, turn_ids, earlier_ids, []).get("tool_calls") == calls:
                    return form
        return None

    @cached_property
    def reasoning_form(self) -> Form | None:
        """The form, less its tool calls, of a model whose reasoning starts with a token that decoding drops."""
        if not self.prompts.settings.skip_special_tokens:
            return None
        own = (self.own_template or {}).get("fields", {})
        if any(self.prompts.without_special(opening) != opening for opening in _reasoning_openings(own)):
            return _without_tool_calls(own)
        for form in FORMS:
            # Families share tokens, so a known form is recognised only by the first token of its opening.
            openings = _reasoning_openings(form.fields)
            if any(self.prompts.without_special(opening)[:1] != opening[0] for opening in openings):
                return _without_tool_calls(form.fields)
        return None

    def _text(self, turn_ids: Ids, earlier_ids: Ids) -> str:
        """Decode a turn without its stop token, behind any tag with which the chat template has opened reasoning."""
        if turn_ids and turn_ids[-1] in self.prompts.stop_ids:
            turn_ids = turn_ids[:-1]
        opened = OPEN_REASONING.search(self.tokenizer.decode(list(earlier_ids[-16:])))
        return (opened[0] if opened else "") + self.tokenizer.decode(list(turn_ids))

    def _parse(self, form: Form, text: str, tools: Sequence[dict[str, Any]]) -> Message:
        message = self.tokenizer.parse_response(text, form.template, prefix="", tools=tools)
        sources = message.pop("python_calls", None)
        if sources:
            message["tool_calls"] = [call for source in sources for call in python_calls(source)]
        if "thinking" in message:  # gpt-oss's template reads this key, and most rewards the other
            message.setdefault("reasoning_content", message["thinking"])
        return message


def _reasoning_openings(fields: dict[str, Field]) -> Iterator[str]:
    """Yield the text that opens each reasoning field, without the backslashes that a pattern has."""
    for key in REASONING_KEYS:
        if key in fields:
            opening = fields[key].get("open") or fields[key].get("open_pattern", "")
            yield str(opening).replace("\\", "")


def _without_tool_calls(fields: dict[str, Field]) -> Form:
    return Form({key: fields[key] for key in ("content", *REASONING_KEYS) if key in fields})


def python_calls(source: str) -> Iterator[dict[str, Any]]:
    """Yield the calls in `[add(a=1), sub(a=2)]`, or on lines of their own. Nothing is evaluated but literals."""
    source = QUOTED.sub(lambda string: string[0].replace("\n", r"\n"), source)  # LFM2 leaves line breaks unescaped
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape sequence
            statements: list[Any] = ast.parse(source.strip()).body
        for statement in statements:
            for call in getattr(statement.value, "elts", [statement.value]):
                if call.args or not all(keyword.arg for keyword in call.keywords):
                    raise ValueError
                arguments = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
                yield {"type": "function", "function": {"name": ast.unparse(call.func), "arguments": arguments}}
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError):
        raise MalformedCall("A tool call must be written as name(argument=value), with literal values.") from None


def _literal(node: ast.expr) -> Any:
    """Return a literal's value as JSON would hold it. The templates write some constants in JSON's spelling."""

    class WithPythonConstants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.Constant(JSON_CONSTANTS[name.id]) if name.id in JSON_CONSTANTS else name

    value = ast.literal_eval(WithPythonConstants().visit(node))
    return json.loads(json.dumps(value))
