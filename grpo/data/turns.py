"""Tokenize the turns of a conversation: the replies to what the model has sampled, and whole demonstrations.

A conversation is rendered again only if its template rewrites earlier turns, since that ends the reuse of their
tokens. Otherwise a reply is rendered after a stand-in turn, and what follows that turn's stop token is appended:

    ...assistant\\n MARK <|im_end|>   \\n<|im_start|>user\\n Again.<|im_end|>\\n<|im_start|>assistant\\n
                                     `----------------------- appended -----------------------'
"""

import json
import os
import re
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from grpo.data.chat import PromptBuilder
from grpo.data.images import checked_file
from grpo.data.messages import is_message, map_texts, normalised, text_of, well_formed, without_nulls
from grpo.data.response_templates import PYTHON_CALL_TAGS, REASONING_TAGS, Form
from grpo.data.responses import OPEN_REASONING, Message, ResponseParser
from grpo.errors import InputError
from grpo.readers.image_values import map_messages
from grpo.types import Ids, Messages, Row

# Stand-in texts, which no template changes.
QUESTION = "qx7question"
ANSWER = "qx7answer"
THOUGHT = "qx7thought"
REPLY = "qx7reply"
PROBE_TOOL = "probe"

# Stand-in messages.
ASKED = {"role": "user", "content": QUESTION}
RESULT = {"role": "tool", "name": PROBE_TOOL, "content": REPLY}
REPLIED = {"role": "user", "content": REPLY}

LONGEST_TOKEN = 256  # in characters. A text that would not fit even in tokens this long is not tokenized
ADVICE = "Set chat_template to one that fits, or take another model."


class Turns:
    def __init__(self, prompts: PromptBuilder) -> None:
        self.prompts = prompts
        self.parser = ResponseParser(prompts)
        self._appends = lru_cache(maxsize=256)(self._try_appending)

    def check(self, row: Row, *, has_tools: bool, has_user_turns: bool) -> None:
        """Raise if this chat template cannot show tool results or user turns."""
        if has_tools:
            self.can_append([RESULT], row)
            _ = self._form  # this raises if the model's tool calls cannot be read
        if has_user_turns:
            self.can_append([REPLIED], row)

    def can_append(self, replies: Messages, row: Row) -> bool:
        """Return whether the chat template leaves the turns before these replies as they were."""
        roles = {reply["role"] for reply in replies}
        arguments = json.dumps(self.prompts.arguments(row), default=str)
        return roles <= {"tool", "user"} and all(self._appends(role, arguments) for role in roles)

    def parse(self, turn_ids: Ids, earlier_ids: Ids, tools: list[dict[str, Any]]) -> Message:
        """Parse a turn into the assistant's message, with its `tool_calls`, or raise MalformedCall."""
        return self.parser.with_calls(self._form, turn_ids, earlier_ids, tools)

    def reply_ids(self, turn_ids: Ids, replies: Messages, row: Row) -> Ids:
        """Return the tokens between an assistant's turn and its next one. Tags in a reply stay plain text."""
        replies = map_texts(self.prompts.as_plain_text, replies)
        text = self._render([ASKED, *_after_stand_in(replies)], self.prompts.arguments(row))
        token_ids = self.prompts.tokenize(self._from_stop_token(text))
        has_stop_token = turn_ids[-1] in self.prompts.stop_ids  # a turn that a stop string ended still needs one
        return token_ids[1:] if has_stop_token else token_ids

    def conversation_ids(self, messages: Messages, row: Row) -> Ids:
        """Render a whole conversation anew, up to the assistant's next turn."""
        messages = list(map(_with_thinking, messages))
        return self.prompts.encode(self._render(messages, self.prompts.arguments(row)))

    def demonstration(self, row: Row) -> tuple[Ids, tuple[bool, ...]]:
        """Return the token ids of the row's `demonstration`, and their loss mask."""
        messages = row["demonstration"]
        if not isinstance(messages, list):
            token_ids = self._text_ids(row, str(messages))
            return token_ids, (True,) * len(token_ids)
        token_ids = ()
        loss_mask: tuple[bool, ...] = ()
        called: list[str] = []
        follows_result = False
        for is_assistant, group in groupby(without_nulls(messages), key=lambda message: message["role"] == "assistant"):
            first, *others = group
            if is_assistant and others:
                raise InputError("A demonstration has two turns of the assistant in a row. Join them.")
            if is_assistant:
                new_ids = self._turn_ids(first, self.prompts.arguments(row), follows_result=follows_result)
                called = _called_names(first)
            else:
                replies = _with_names([first, *others], called)
                follows_result = replies[-1]["role"] == "tool"
                new_ids = self.reply_ids(token_ids, replies, row)
            token_ids += new_ids
            loss_mask += (is_assistant and first.get("weight") != 0,) * len(new_ids)
        return token_ids, loss_mask

    def _text_ids(self, row: Row, text: str) -> Ids:
        """Return the tokens of a demonstration that is text. For gpt-oss they begin with a channel's header."""
        form = self.parser.reasoning_form
        if form and "open_pattern" in form.fields.get("content", {}) and not isinstance(row["prompt"], str):
            return self._turn_ids({"role": "assistant", "content": text}, self.prompts.arguments(row))
        return self.prompts.encode_demonstration(row["prompt"], text)

    def _turn_ids(self, message: Message, arguments: dict[str, Any], *, follows_result: bool = False) -> Ids:
        """Return the tokens that the model would sample for this message, after the generation prompt."""
        has_calls = bool(message.get("tool_calls"))
        earlier = [ASKED, *_after_stand_in([RESULT])] if follows_result else [ASKED]
        mark = REPLY if follows_result else QUESTION
        opening = self._render(earlier, arguments).partition(mark)[2]
        history = self._render([*earlier, message], arguments, is_finished=True).partition(mark)[2]
        turn = _continuation(opening, history)
        if has_calls and _called_names(message)[0] not in turn:
            raise InputError(f"The chat template leaves out the assistant's tool calls. {ADVICE}")
        if not self.prompts.stop_pattern.search(turn):  # GLM's turn ends only with the next role's token
            turn += self._next_roles_token(RESULT if has_calls else REPLIED, arguments)
        # A template may cut the reasoning out of the content.
        lost_reasoning = not has_calls and "</think>" in text_of(message) and not history.startswith(opening)
        stop = self.prompts.stop_pattern.search(turn)
        if stop and not lost_reasoning:
            with_opening = self.prompts.tokenize(opening + turn[: stop.end()])
            return with_opening[len(self.prompts.tokenize(opening)) :]
        if has_calls:
            raise InputError(
                "The chat template ends a tool call with none of the tokens that the model stops on. Add that token to "
                "eos_token_id in the model's generation_config.json."
            )
        return self.prompts.encode_demonstration([ASKED], text_of(message))

    def _next_roles_token(self, reply: Message, arguments: dict[str, Any]) -> str:
        """Return the stop token that comes between a turn and this reply, or "" if there is none."""
        text = self._render([ASKED, *_after_stand_in([reply])], arguments)
        between = text.partition(ANSWER)[2].partition(REPLY)[0]
        stop = self.prompts.stop_pattern.search(between)
        return stop[0] if stop else ""

    def _render(self, messages: Messages, arguments: dict[str, Any], *, is_finished: bool = False) -> str:
        if self._wants_calls_as_content and any(message.get("tool_calls") for message in messages):
            messages = list(map(_with_calls_as_content, messages))
        return self.prompts.render(messages, arguments, is_finished=is_finished)

    @cached_property
    def _wants_calls_as_content(self) -> bool:
        """True for LFM2's first template, which ignores `tool_calls`."""
        tokenizer = self.prompts.tokenizer
        return PYTHON_CALL_TAGS[0] in tokenizer.get_added_vocab() and "tool_calls" not in str(tokenizer.chat_template)

    def _from_stop_token(self, text: str) -> str:
        """Return the rendered text from the token that ends the stand-in turn onwards."""
        rest = text.partition(ANSWER)[2]
        stop = self.prompts.stop_pattern.search(rest)
        if stop is None or REPLY in rest[: stop.start()]:
            raise InputError(
                "The chat template ends an earlier turn with another token than the model stops on, so a reply cannot "
                f"be appended. {ADVICE}"
            )
        return rest[stop.start() :]

    def _try_appending(self, role: str, arguments_as_json: str) -> bool:
        """Render stand-in turns with a reply of this role. Raise if the template does not show it."""
        reply = RESULT if role == "tool" else REPLIED
        arguments = json.loads(arguments_as_json)
        turn = _stand_in(reply)
        kind = "a tool's result" if reply["role"] == "tool" else "a user's reply"
        prompt = [{"role": "system", "content": "Help."}, ASKED]

        def render(*messages: Message, is_finished: bool = False) -> str:
            return self._render([*prompt, *messages], arguments, is_finished=is_finished)

        try:
            once = render(turn, reply)
            twice = render(turn, reply, turn, reply)
        except InputError as error:
            raise InputError(f"{kind.capitalize()} cannot be rendered. {error} {ADVICE}") from None
        if ANSWER not in once or REPLY not in once:
            raise InputError(f"The chat template leaves out {kind}, or the turn before it. {ADVICE}")
        try:
            appended = self._from_stop_token(once)
        except InputError:
            return False
        if once.partition(QUESTION)[0] != render().partition(QUESTION)[0] or not twice.endswith(appended):
            return False
        if (self.prompts.settings.chat_template_kwargs | arguments).get("enable_thinking") is False:
            return True
        thinking = turn | {"reasoning_content": THOUGHT, "thinking": THOUGHT}
        return THOUGHT not in render(thinking, is_finished=True) or THOUGHT in render(thinking, reply)

    @cached_property
    def _form(self) -> Form | None:
        """The form in which this model writes tool calls, or None if its tokenizer has a template for them."""
        if self.parser.own_template:
            return None
        turn = _stand_in(RESULT)
        turn_ids = self._turn_ids(turn, {})
        form = self.parser.form_of(turn_ids, self.prompts.encode([ASKED]), turn["tool_calls"])
        if form:
            return form
        raise InputError(
            "This model's tool calls cannot be read: its tokenizer has no response_template, and its chat template "
            f"writes them in an unknown form, as in {self.prompts.tokenizer.decode(list(turn_ids))!r}. "
            "Add a response_template to its tokenizer_config.json."
        )


def as_replies(reply: Any) -> Messages:
    """Convert `user_turn`'s result to messages. Raise TypeError unless it is None, text or non-assistant turns."""
    if reply is None:
        return []
    messages = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
    if isinstance(messages, dict):
        messages = [messages]
    if not isinstance(messages, list) or not all(is_message(turn) and turn["role"] != "assistant" for turn in messages):
        raise TypeError(f"It must return text, the user's messages or None, not {reply!r:.80}.")
    return map_texts(well_formed, map_messages(checked_file, messages))


def _stand_in(reply: Message) -> Message:
    """Return an assistant's turn that this reply could follow. Some templates head a result with its call's name."""
    if reply["role"] != "tool":
        return {"role": "assistant", "content": ANSWER}
    function = {"name": reply.get("name", PROBE_TOOL), "arguments": {"text": ANSWER}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def _after_stand_in(replies: Messages) -> Messages:
    """Return the replies behind a turn that they could follow."""
    names = [reply.get("name") for reply in replies if reply["role"] == "tool"]
    if len(set(names)) < 2:
        return [_stand_in(replies[0]), *replies]
    # Gemma 4 heads a result with the name of the call that has its id.
    results = [reply | {"tool_call_id": f"call{number:05}"} for number, reply in enumerate(replies)]
    calls = [
        _stand_in(result)["tool_calls"][0] | {"id": result["tool_call_id"]}
        for result in results
        if result["role"] == "tool"
    ]
    return [_stand_in(RESULT) | {"tool_calls": calls}, *results]


def _continuation(opening: str, history: str) -> str:
    """Return the turn in `history` as it would go on from the generation prompt, which `history` need not repeat.

    opening            history                   continuation
    bot<think>         bot<think>Hm.</think>5    Hm.</think>5
    bot<think>         bot5                      </think>5       The open reasoning is closed.
    bot<think></think> bot<think>Hm.</think>5    5               Closed reasoning takes no more.
    """
    if history.startswith(opening):
        return history.removeprefix(opening)
    shared = os.path.commonprefix([opening, history])
    shared = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)  # the common prefix may end in half a tag
    turn = history.removeprefix(shared)
    opened = OPEN_REASONING.search(opening)
    if opened:
        closing = REASONING_TAGS[opened[1]]
        return turn if closing in turn else closing + turn
    closing = next((tag for tag in REASONING_TAGS.values() if tag in opening.removeprefix(shared)), "")
    return turn.partition(closing)[2].lstrip("\n") if closing and closing in turn else turn


def _with_thinking(message: Message) -> Message:
    """Also give a turn's reasoning under the key that gpt-oss's template reads."""
    return message | {"thinking": message["reasoning_content"]} if message.get("reasoning_content") else message


def _with_calls_as_content(message: Message) -> Message:
    calls = []
    for call in normalised([message])[0].get("tool_calls") or []:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        keywords = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items()]
        calls.append(f"{function['name']}({', '.join(keywords)})")
    if not calls:
        return message
    opening, closing = PYTHON_CALL_TAGS
    return {"role": "assistant", "content": f"{opening}[{', '.join(calls)}]{closing}{text_of(message)}"}


def _called_names(message: Message) -> list[str]:
    calls = normalised([message])[0].get("tool_calls") or []
    return [call.get("function", call).get("name", PROBE_TOOL) for call in calls]


def _with_names(replies: Messages, called: list[str]) -> Messages:
    """Give each result that has no name that of its call."""
    names = iter(called)
    return [{"name": next(names, PROBE_TOOL)} | reply if reply["role"] == "tool" else reply for reply in replies]
