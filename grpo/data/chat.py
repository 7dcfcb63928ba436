"""Prompts to token ids, and the tokens that end a completion: the same in training, evaluation and generation."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from grpo.errors import InputError, first_line
from grpo.model.loading import ModelFiles
from grpo.types import Ids, Prompt, SamplingParams, StopStrings

SEAM = "\ufdd0\ufdd1\ufdd0"  # Unicode noncharacters, which are set aside for a program's internal use


def last_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


class PromptBuilder:
    def __init__(self, files: ModelFiles, date: datetime | None = None) -> None:
        """A chat template that prints the date always prints `date`, so that prompts do not change at midnight."""
        self.tokenizer = tokenizer = files.tokenizer
        self.date = date or datetime.now()
        self._vocabulary_size = files.config.get_text_config().vocab_size
        added = tokenizer.added_tokens_decoder
        self._unembedded = [token.content for index, token in added.items() if index >= self._vocabulary_size]
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos: Ids = (tokenizer.bos_token_id,) if with_bos else ()
        self._frame_length = lru_cache(maxsize=256)(self._measure_frame)

        configured = files.generation_config.eos_token_id
        self.end_of_turn = self._find_end_of_turn()
        stops = [tokenizer.eos_token_id, self.end_of_turn, *(configured if type(configured) is list else [configured])]
        self.stop_ids: Ids = tuple(dict.fromkeys(token for token in stops if token is not None))

    def sampling_params(
        self, temperature: float, top_k: int, top_p: float, stop_strings: Sequence[str]
    ) -> SamplingParams:
        strings = StopStrings(tuple(stop_strings), self.tokenizer.decode) if stop_strings else None
        return SamplingParams(self.stop_ids, temperature, top_k, top_p, stop_strings=strings)

    def encode(self, prompt: Prompt) -> Ids:
        """A text prompt is taken as already rendered. In messages, a special token's spelling stays text."""
        if not isinstance(prompt, str):
            prompt = self._render([message | {"content": self._defuse(message["content"])} for message in prompt])
        token_ids = self._tokenize(prompt)
        while self._bos and token_ids[:1] == self._bos:
            token_ids = token_ids[1:]
        return self._bos + token_ids

    def encode_demonstration(self, prompt: Prompt, text: str) -> Ids:
        stop = self.stop_ids[:1] if isinstance(prompt, str) or self.end_of_turn is None else (self.end_of_turn,)
        return self._tokenize(self._defuse(text)) + stop

    def decode(self, completion_ids: Ids) -> str:
        if completion_ids and completion_ids[-1] in self.stop_ids:
            completion_ids = completion_ids[:-1]
        return self.tokenizer.decode(list(completion_ids), skip_special_tokens=True)

    def check_tokens(self, prompt: Prompt, demonstration: Any) -> None:
        """Refuses a token that was added to the tokenizer and not to the model. Other rows are not tokenized."""
        if not self._unembedded:
            return
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        if any(token in text for token in self._unembedded for text in [*texts, str(demonstration)]):
            self.encode(prompt)
            self.encode_demonstration(prompt, str(demonstration))

    def fits(self, prompt: Prompt, limit: int) -> bool:
        """Tokenizing a million prompts takes minutes. A token holds at least a byte, which settles most at once."""
        frame = () if isinstance(prompt, str) else tuple((m["role"], m["content"]) for m in prompt[:-1])
        if len(frame) <= 1:
            slack = 8  # for tokens that merge or split at the seams
            if self._frame_length(frame, isinstance(prompt, str)) + len(last_text(prompt).encode()) + slack <= limit:
                return True
        return len(self.encode(prompt)) <= limit

    def _measure_frame(self, frame: tuple[tuple[str, str], ...], is_text: bool) -> int:
        messages = [{"role": role, "content": content} for role, content in (*frame, ("user", "a"))]
        return len(self.encode("a" if is_text else messages))

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("The prompts are messages, but the model has no chat template. Use an instruct model.")
        try:
            # A template takes only plain data, so its `strftime_now` cannot be replaced. Its clock is stopped instead.
            with patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: self.date)):
                return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template raises what it likes
            raise InputError(f"The model's chat template refuses the prompt: {first_line(error)}") from None

    def _defuse(self, text: str) -> str:
        """Put a seam inside each special token's spelling. The two sides are tokenized apart."""
        return self._special.sub(lambda match: match[0][0] + SEAM + match[0][1:], text)

    def _tokenize(self, text: str) -> Ids:
        parts = (self.tokenizer.encode(part, add_special_tokens=False) for part in text.split(SEAM))
        token_ids = tuple(token for part in parts for token in part)
        if (highest := max(token_ids, default=0)) >= self._vocabulary_size:
            raise InputError(
                f"The token {self.tokenizer.convert_ids_to_tokens(highest)!r} has the id {highest}, and the model has "
                f"embeddings for {self._vocabulary_size} tokens. Call resize_token_embeddings on the model and save "
                "it, or remove the token from the data."
            )
        return token_ids

    def _find_end_of_turn(self) -> int | None:
        if not self.tokenizer.chat_template:
            return None
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": SEAM}]
        after = self.tokenizer.apply_chat_template(turns, tokenize=False).partition(SEAM)[2]
        match = self._special.search(after)
        return self.tokenizer.convert_tokens_to_ids(match[0]) if match else None
