"""Tokenize prompts, and find the tokens that end a completion, alike in training, evaluation and generation."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

from grpo.config.shared import SharedSettings
from grpo.data.images import NO_TOWER, images_of
from grpo.data.messages import (
    has_prefill,
    last_text,
    map_texts,
    normalised,
    parts_of,
    template_arguments,
    text_of,
    well_formed,
    with_arguments_as_text,
    with_system_in_user_turn,
)
from grpo.errors import ImageError, InputError, first_line
from grpo.images.files import ImageFile, files_in, map_files
from grpo.model.loading import ModelFiles
from grpo.model.vision.image_processor import ImageProcessor
from grpo.model.vision.towers import has_vision_tower
from grpo.types import Ids, Images, Messages, Prompt, Row

SEAM = "\ufdd0\ufdd1\ufdd0"  # `tokenize` splits the text here. Unicode reserves these noncharacters for internal use

# The trainer sets these itself. They are arguments of transformers, and not variables of a template.
RESERVED_ARGUMENTS = {
    "conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize",
    "padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
}  # fmt: skip
COMMON_TAGS = re.compile(r"</?(?:think|thinking|reasoning|answer|tool_call|code)>")
TAG = re.compile(r"<.+>|\[.+\]")
XML_TAG = re.compile(r"</?\w+>")
MARKER = re.compile(r"</?[\w|]+>|\[/?[A-Z_]{3,}\]")


class PromptBuilder:
    """Turns rows into token ids with a model's tokenizer and chat template, and completions back into text."""

    def __init__(
        self,
        files: ModelFiles,
        date: datetime | None = None,
        settings: SharedSettings | None = None,
        tool_schemas: Callable[[Row], list[dict[str, Any]]] | None = None,
        *,
        shows_tags: bool = True,
    ) -> None:
        """Fix the date that a chat template prints to `date`, so that prompts do not change at midnight.

        Without `shows_tags`, a special token such as `<think>` is skipped like those of the chat's structure.
        """
        tokenizer = files.tokenizer
        self.tokenizer = tokenizer
        self.files = files
        self.tool_schemas = tool_schemas
        self.date = date or datetime.now()
        self.settings = settings or SharedSettings()
        self.has_tower = has_vision_tower(files.config)
        self.image_refusal = None if self.has_tower else NO_TOWER  # why no image can be shown, if that is known

        self._vocabulary_size = files.config.get_text_config().vocab_size
        if max(self.settings.stop_token_ids, default=0) >= self._vocabulary_size:
            raise InputError(f"stop_token_ids must be below the model's vocabulary of {self._vocabulary_size} tokens.")
        added = tokenizer.added_tokens_decoder
        self._unembedded = [token.content for index, token in added.items() if index >= self._vocabulary_size]
        special = {token.content for token in added.values() if token.special}
        self._special_tokens = special
        self._special = _any_of(special)
        self._tags = _any_of(special | {token.content for token in added.values() if TAG.fullmatch(token.content)})
        with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos: Ids = (tokenizer.bos_token_id,) if with_bos else ()
        self._frame_length = lru_cache(maxsize=256)(self._measure_frame)

        self.end_of_turn = self._find_end_of_turn()
        configured = files.generation_config.eos_token_id
        stops = [tokenizer.eos_token_id, self.end_of_turn]
        stops += configured if type(configured) is list else [configured]
        self.stop_ids: Ids = tuple(dict.fromkeys(token for token in stops if token is not None))
        self._stop_tokens = set(tokenizer.convert_ids_to_tokens(list(self.stop_ids)))
        self.stop_pattern = _any_of(self._stop_tokens - {None})

        self.content_tags = self._find_content_tags()
        self._shown_tags = self.content_tags if shows_tags else set()
        self._skipped = _any_of(special - self._shown_tags)
        self._skipped_ids = {index for index, token in added.items() if token.content in special - self._shown_tags}
        # A demonstration keeps the tags that mark a span. A lone one, such as `<filename>`, is only text.
        self._text_in_demonstrations = special - _marking_spans(self._shown_tags)

    def encode_row(self, row: Row) -> Ids:
        prompt = row["prompt"]
        files = images_of(row) if isinstance(prompt, str) else []
        if files:
            advice = (
                "A prompt that is text counts as rendered. To make it a user's message, set dataset_prompt_column to "
                "its column, and give no --raw."
            )
            prompt = self._expanded(prompt, files, "The prompt", advice)
        return self.encode(prompt, self.arguments(row))

    @property
    def image_processor(self) -> ImageProcessor:
        if self.image_refusal:
            raise ImageError(self.image_refusal)
        return self._image_processor

    @cached_property
    def _image_processor(self) -> ImageProcessor:
        files = self.files
        return ImageProcessor(files.processor_folder, files.config, self.tokenizer, self.settings.processor_kwargs)

    def place_images(self, token_ids: Ids, files: list[ImageFile], start: int = 0) -> Images:
        """Find these images in the tokens of a prompt, or in those of replies that begin at `start`."""
        return self.image_processor.place(token_ids, files, start) if files else ()

    def arguments(self, row: Row) -> dict[str, Any]:
        """Return a row's chat template arguments. Callable tools replace those in the row's `tools` column."""
        schemas = self.tool_schemas and self.tool_schemas(row)
        return template_arguments(row) | ({"tools": schemas} if schemas else {})

    def encode(self, prompt: Prompt, arguments: dict[str, Any] | None = None) -> Ids:
        """Tokenize a prompt. Text counts as already rendered. In messages, a special token's spelling stays text."""
        if not isinstance(prompt, str):
            prompt = self.render(prompt, arguments or {})
        token_ids = self.tokenize(prompt)
        while self._bos and token_ids[:1] == self._bos:
            token_ids = token_ids[1:]
        return self._bos + token_ids

    def render(self, messages: Messages, arguments: dict[str, Any], *, is_finished: bool = False) -> str:
        """Render messages for `tokenize`, with the generation prompt unless the conversation `is_finished`."""
        files = list(files_in(messages))
        arguments = map_texts(self._escape_special, arguments)
        messages = self._for_template(messages, has_images=bool(files))
        if not files:
            return self._render(messages, arguments, is_finished=is_finished)
        text = self._render(messages, arguments, is_finished=is_finished, template=self._template_for_images)
        advice = "Set chat_template to one that shows images there."
        return self._expanded(text, files, "The chat template's text", advice)

    def _expanded(self, text: str, files: list[ImageFile], what: str, advice: str) -> str:
        """Replace each image's marker in the text by that image's placeholder tokens."""
        marker = self.image_processor.marker
        count = text.count(marker)
        if count != len(files):
            raise ImageError(f"{what} has {marker} {count} time(s), for {len(files)} image(s). {advice}")
        return self.image_processor.expand(text, files)

    @cached_property
    def _template_for_images(self) -> str | None:
        """The processor's chat template, if the model's tokenizer has one that shows no images."""
        with suppress(InputError):
            shown = self._render([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}], {})
            if self.image_processor.marker in shown:
                return None
        template = self.image_processor.chat_template
        return template if isinstance(template, str) and not self.settings.chat_template else None

    def as_plain_text(self, text: str) -> str:
        """Escape text for `render`, so that no tag becomes its token, even an ordinary one like `</tool_response>`."""
        return self._tags.sub(lambda match: _with_seam(match[0]), well_formed(text))

    def encode_demonstration(self, prompt: Prompt, text: str) -> Ids:
        stop = self.stop_ids[:1] if isinstance(prompt, str) or self.end_of_turn is None else (self.end_of_turn,)
        as_text = self._text_in_demonstrations if self.settings.skip_special_tokens else self._stop_tokens
        return self.tokenize(self._escape(text, as_text)) + stop

    def decode(self, completion_ids: Ids) -> str:
        """Return the text that rewards see. It keeps tags such as `<think>`, even if they are special tokens."""
        if completion_ids and completion_ids[-1] in self.stop_ids:
            completion_ids = completion_ids[:-1]
        if self.settings.skip_special_tokens and self._shown_tags:
            return self.tokenizer.decode([token for token in completion_ids if token not in self._skipped_ids])
        return self.tokenizer.decode(list(completion_ids), skip_special_tokens=self.settings.skip_special_tokens)

    def without_special(self, text: str) -> str:
        """Remove the special tokens that `decode` skips."""
        return self._skipped.sub("", text)

    def asks_to_continue(self, row: Row) -> bool:
        """Return whether the user has said that the row's last message is a prefill, whatever it looks like."""
        return (self.settings.chat_template_kwargs | template_arguments(row)).get("continue_final_message") is True

    def check_tokens(self, row: Row, demonstration: Any) -> None:
        """Raise if the row holds a token that the model has no embedding for. Only such rows are tokenized."""
        if not self._unembedded:
            return
        texts = [row["prompt"]] if isinstance(row["prompt"], str) else list(map(text_of, row["prompt"]))
        if any(token in text for token in self._unembedded for text in [*texts, str(demonstration)]):
            self.encode_row(row)
            self.encode_demonstration(row["prompt"], str(demonstration))

    def length_bound(self, row: Row, harmless: int) -> int:
        """Return the prompt's number of tokens, or else an upper bound of it that is at most `harmless`."""
        # Tokenizing a million prompts takes minutes. A token holds at least a byte, so the byte count settles most.
        prompt = row["prompt"]
        files = images_of(row) if self.has_tower else []
        if files:
            token_ids = self.encode_row(row)
            self.place_images(token_ids, files)
            return len(token_ids)
        if isinstance(prompt, str) or (_is_one_question(prompt) and not self.arguments(row)):
            frame = () if isinstance(prompt, str) else tuple((turn["role"], turn["content"]) for turn in prompt[:-1])
            slack = 8  # for tokens that merge or split where the text meets the template
            bound = self._frame_length(frame, isinstance(prompt, str)) + len(last_text(prompt).encode()) + slack
            if bound <= harmless:
                return bound
        return len(self.encode_row(row))

    def _measure_frame(self, frame: tuple[tuple[str, str], ...], is_text: bool) -> int:
        """Count the tokens of a prompt whose question is one letter, after the messages in `frame`."""
        messages = [{"role": role, "content": content} for role, content in (*frame, ("user", "a"))]
        return len(self.encode("a" if is_text else messages))

    def _for_template(self, prompt: Messages, *, has_images: bool) -> Messages:
        """Return messages in a form that the chat template takes, with the spellings of special tokens escaped."""
        if has_images:  # a template needs only the images' places, and may take nothing but parts in every message
            prompt = map_texts(self._escape_markers, map_files(lambda _: None, prompt))
            prompt = [turn | {"content": parts_of(turn)} if turn.get("content") else turn for turn in prompt]
        messages = [{"content": ""} | message for message in normalised(prompt)]
        has_text_parts = not has_images and any(isinstance(message["content"], list) for message in messages)
        if has_text_parts and not self._accepts_content_parts:
            messages = [message | {"content": text_of(message)} for message in messages]
        messages = [map_texts(self._escape_result, turn) if turn["role"] == "tool" else turn for turn in messages]
        if not has_prefill(messages):
            return map_texts(self._escape_special, messages)
        # An assistant prefill begins the model's own turn, so its tags become the tokens that the model would sample.
        return [*map_texts(self._escape_special, messages[:-1]), map_texts(self._escape_stops, messages[-1])]

    def _escape_markers(self, text: str) -> str:
        tokens = _any_of({self.image_processor.marker, self.image_processor.placeholder})
        return tokens.sub(lambda match: _with_seam(match[0]), text)

    def _escape_result(self, text: str) -> str:
        """Keep a tool's result from imitating the markers around it. A marker that is no token gets a space inside."""
        return self._result_markers.sub(lambda match: f"{match[0][0]} {match[0][1:]}", self.as_plain_text(text))

    @cached_property
    def _result_markers(self) -> re.Pattern[str]:
        """The tags that the template puts right before and after a tool's result."""
        call = {"type": "function", "id": "probe0000", "function": {"name": "probe", "arguments": {}}}
        turns: Messages = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "probe", "tool_call_id": call["id"], "content": "\ufdd2"},
        ]
        try:
            before, is_shown, after = self._render(turns, {}, is_finished=True).partition("\ufdd2")
        except InputError:
            return _any_of(set())
        return _any_of({*MARKER.findall(before)[-1:], *MARKER.findall(after)} if is_shown else set())

    @cached_property
    def _accepts_content_parts(self) -> bool:
        """Whether the template accepts a list of parts. A text-only one rejects it, drops it or prints its repr."""
        try:
            text = self._render([{"role": "user", "content": [{"type": "text", "text": "\ufdd2"}]}], {})
        except InputError:
            return False
        return "\ufdd2" in text and not re.search(r"""['"]text['"]""", text)

    def _render(
        self, messages: Messages, arguments: dict[str, Any], *, is_finished: bool = False, template: str | None = None
    ) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                "The prompts are messages, but the model has no chat template. Set chat_template, or use an instruct "
                "model."
            )
        arguments = self.settings.chat_template_kwargs | arguments
        if arguments.get("continue_final_message") is True:  # it is set below, for every prompt that has a prefill
            del arguments["continue_final_message"]
        reserved = RESERVED_ARGUMENTS & arguments.keys()
        if reserved:
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}, which the trainer sets. Remove it.")
        continues = has_prefill(messages) and not is_finished
        try:
            with _frozen_date(self.tokenizer.get_chat_template(template, arguments.get("tools")), self.date):
                return self.tokenizer.apply_chat_template(
                    messages,
                    chat_template=template,
                    tokenize=False,
                    add_generation_prompt=not continues and not is_finished,
                    continue_final_message=continues,
                    **arguments,
                )
        except Exception as error:  # a template can raise any exception
            # DeepSeek-V3's template raises TypeError, since it adds a call's arguments to a string.
            changed = with_arguments_as_text(messages) if isinstance(error, TypeError) else None
            changed = changed or with_system_in_user_turn(messages)
            if changed:
                return self._render(changed, arguments, is_finished=is_finished, template=template)
            raise InputError(f"The model's chat template refuses the prompt: {first_line(error)}") from None

    def _escape(self, text: str, tokens: set[str]) -> str:
        """Put a SEAM inside the spelling of these special tokens, so that `tokenize` encodes them as plain text."""
        return self._special.sub(lambda match: _with_seam(match[0]) if match[0] in tokens else match[0], text)

    def _escape_special(self, text: str) -> str:
        return self._escape(text, self._special_tokens)

    def _escape_stops(self, text: str) -> str:
        return self._escape(text, self._stop_tokens)

    def tokenize(self, text: str) -> Ids:
        parts = (self.tokenizer.encode(part, add_special_tokens=False) for part in text.split(SEAM))
        token_ids = tuple(token for part in parts for token in part)
        highest = max(token_ids, default=0)
        if highest >= self._vocabulary_size:
            raise InputError(
                f"The token {self.tokenizer.convert_ids_to_tokens(highest)!r} has the id {highest}, and the model has "
                f"embeddings for {self._vocabulary_size} tokens. Call resize_token_embeddings on the model and save "
                "it, or remove the token from the data."
            )
        return token_ids

    def _find_content_tags(self) -> set[str]:
        """Return the special tokens that are tags in what the model says, and no part of the chat's structure."""
        bos_pad_and_like = {token for token in self.tokenizer.special_tokens_map.values() if isinstance(token, str)}
        tags = set(filter(XML_TAG.fullmatch, self._special_tokens - self._stop_tokens - bos_pad_and_like))
        spans = _marking_spans(tags)
        if tags == spans or self.has_tower:  # a processor frames an image with lone tags
            return spans
        structure = ""
        with suppress(InputError):  # a broken template is reported at the first prompt
            turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant")]
            structure = self._render(turns, {}, is_finished=True)
        return spans | {tag for tag in tags if tag not in structure}

    def _find_end_of_turn(self) -> int | None:
        """Return the first special token that the chat template puts after an assistant's text."""
        if not self.tokenizer.chat_template:
            return None
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": SEAM}]
        try:
            after = self.tokenizer.apply_chat_template(turns, tokenize=False).partition(SEAM)[2]
        except Exception:  # a broken template is reported at the first prompt
            return None
        match = self._special.search(after)
        return self.tokenizer.convert_tokens_to_ids(match[0]) if match else None


@contextmanager
def _frozen_date(template: str, date: datetime) -> Iterator[None]:
    """Make a template's `strftime_now` use `date`.

    transformers passes a template only plain data, so this patches the compiled template in its private cache.
    tests/data/test_templates.py fails if that stops working.
    """
    variables = _compile_jinja_template(template).globals
    variables["strftime_now"] = date.strftime
    try:
        yield
    finally:
        variables.pop("strftime_now", None)


def _any_of(texts: set[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of the texts at a position, and never matches if there are none."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _marking_spans(tags: set[str]) -> set[str]:
    """Return the tags that open or close a span of text, such as `<think>` and `</think>`."""
    return {tag for tag in tags if COMMON_TAGS.fullmatch(tag) or f"</{tag.strip('</>')}>" in tags}


def _with_seam(token: str) -> str:
    return token[0] + SEAM + token[1:]


def _is_one_question(messages: Messages) -> bool:
    """Return whether the messages are plain text, and are one user message after at most one other message."""
    is_plain = all(
        message.keys() == {"role", "content"} and isinstance(message["content"], str) for message in messages
    )
    return is_plain and len(messages) <= 2 and messages[-1]["role"] == "user"
