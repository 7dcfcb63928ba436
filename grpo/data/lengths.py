"""Apply `max_prompt_length` to rows, and work out the number that `auto` stands for."""

from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.errors import InputError
from grpo.model.loading import ModelFiles
from grpo.types import Row

NO_LIMIT = 2**24  # more tokens than a row can hold
MAX_SHARE_BEYOND_CONTEXT = 0.05
# Tokenizing a million prompts takes minutes. After the first rows, a prompt is not tokenized if its bytes show that it
# is short, or no longer than an earlier one.
TOKENIZED_ROWS = 1000
SHORT_PROMPT = 512
# The room for prompts that cannot be known at the start, where that room costs memory.
RESERVED_FOR_RESET = 2048
RESERVED_FOR_A_STREAM = 4096


def context_length(files: ModelFiles) -> int | None:
    """Return the longest sequence that the model was made for, or None if its config names none."""
    config = files.config.get_text_config()
    positions = max(0, getattr(config, "max_position_embeddings", None) or 0)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "dynamic", "linear"):  # max_position_embeddings is often left as it was
        original = rope.get("original_max_position_embeddings") or positions
        positions = max(positions, int(original * (rope.get("factor") or 1)))
    return positions or None


def room_for_prompts(files: ModelFiles, max_completion_length: int) -> int:
    """Return how many tokens the model's context holds beside the longest completion."""
    context = context_length(files)
    if context and context > max_completion_length:
        return context - max_completion_length
    if files.max_positions:
        raise InputError(
            f"The model has {files.max_positions} positions, which leaves no room for a prompt beside "
            f"max_completion_length {max_completion_length}. Lower that."
        )
    return NO_LIMIT  # the model has no context, or rotary positions and completions that may outrun it anyway


class PromptLimit:
    """Tells which prompts are too long, and keeps track of the longest of the others."""

    def __init__(self, config: Config, prompts: PromptBuilder) -> None:
        self.config = config
        self.prompts = prompts
        self.is_auto = config.max_prompt_length == "auto"
        if self.is_auto:
            self.tokens = room_for_prompts(prompts.files, config.max_completion_length)
        else:
            self.tokens = int(config.max_prompt_length)
        self.longest = 1  # no admitted prompt has more tokens
        self.admitted = 0
        self.too_long = 0
        self._longest_left_out = 0
        self._reserved = self.tokens

    @property
    def reason(self) -> str:
        """Why a row is left out, as the log counts it."""
        if self.is_auto:
            return f"over the {self.tokens} tokens that the model's context holds beside max_completion_length"
        return f"over max_prompt_length ({self.tokens})"

    def admits(self, row: Row) -> bool:
        length = self.prompts.length_bound(row, self._harmless_length)
        if length > self.tokens:
            self.too_long += 1
            self._longest_left_out = max(self._longest_left_out, length)
            return False
        if length > self._reserved:
            raise InputError(
                f"The prompt has {length} tokens, and going by the stream's first rows, the run has made room for "
                f"{self._reserved}. Set max_prompt_length to {length} or more."
            )
        if self.is_auto and self.config.warm_start_steps and row.get("demonstration_prompt"):
            warm_start_row = row | {"prompt": row["demonstration_prompt"]}
            length = max(length, self.prompts.length_bound(warm_start_row, self._harmless_length))
        self.longest = max(self.longest, min(length, self._reserved))
        self.admitted += 1
        return True

    @property
    def _harmless_length(self) -> int:
        """The length up to which a prompt's exact number of tokens does not matter."""
        if not self.is_auto:
            return self.tokens
        short = SHORT_PROMPT if self.admitted >= TOKENIZED_ROWS else 0
        return min(self._reserved, max(self.longest, short))

    def check_share(self, name: str, too_long: int, kept: int) -> None:
        """Refuse a source of which more than a few rows are left out for a limit that the user has not set."""
        if self.is_auto and too_long > MAX_SHARE_BEYOND_CONTEXT * (too_long + kept):
            raise InputError(
                f"{too_long} of the {too_long + kept} rows of {name} do not fit the model's context of "
                f"{context_length(self.prompts.files)} tokens beside max_completion_length "
                f"{self.config.max_completion_length}. The longest prompt has {self._longest_left_out} tokens. Lower "
                "max_completion_length, shorten the prompts, or take a model with a longer context. To go on without "
                f"those rows, set max_prompt_length to {self.tokens}."
            )

    def settle(self, longest_held_out: int, *, is_stream: bool) -> int:
        """Return the run's `max_prompt_length`. A stream's later prompt that is longer then stops the run."""
        if not self.is_auto:
            return self.tokens
        longest = max(self.longest, longest_held_out)
        if is_stream and self.config.use_vllm:  # vLLM must have a cache for its longest sequence
            wanted = max(RESERVED_FOR_A_STREAM, 2 * longest)
        elif self.config.makes_prompts:  # the memory plan counts on prompts of this length
            wanted = max(RESERVED_FOR_RESET, 2 * longest)
        elif self.config.colocates_vllm:  # a later run in this process needs the same length to reuse the engine
            wanted = max(SHORT_PROMPT, longest)
        else:
            wanted = self.tokens if is_stream else longest
        self._reserved = min(self.tokens, wanted)
        return self._reserved
