"""The sections of settings that mean the same to `grpo train`, `grpo eval` and `grpo generate`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from grpo.config.checked import Checked, Encoding, Keywords, NamedValues, NonEmptyText
from grpo.config.tags import Tag

MAX_GENERATIONS = 2**16
MAX_COMPLETION_LENGTH = 2**20
PROMPTING = Tag.TASK | Tag.DATA | Tag.HELD_OUT  # the tags of a setting that makes the prompts


class PromptConfig(Checked):
    """How a row becomes a prompt."""

    title = "Prompts"

    prepare: Annotated[Any, Tag.CODE | PROMPTING] = None
    """The task: a function from a row to a row with `prompt`, or to `None` to leave it out, as `file.py:function`."""
    columns: Annotated[NamedValues, Tag.DATA] = {}
    """Other names that the data has for its columns, as `answer=Solution`."""
    fill_columns: Annotated[NamedValues, Tag.DATA] = {}
    """Values for columns that a row lacks or leaves empty, as `type=en_to_zh`."""
    data_encoding: Annotated[Encoding, Tag.DATA] = None
    """The encoding of the text files that are read, such as `big5`. By default it is detected."""
    dataset_prompt_column: Annotated[NonEmptyText | None, PROMPTING] = None
    """A column of questions. Each becomes a user's message, and so goes through the chat template."""
    system_prompt: Annotated[str | None, Tag.VERBATIM | PROMPTING] = None
    """Replaces the task's system message; without a task that takes it, it is put before each prompt."""
    chat_template: Annotated[NonEmptyText | None, Tag.DATA | Tag.HELD_OUT] = None
    """A Jinja template, or a `.jinja` file, in place of the tokenizer's. A model that is trained with it keeps it."""
    chat_template_kwargs: Annotated[Keywords, Tag.VERBATIM | PROMPTING] = {}
    """Variables for the chat template, as `enable_thinking=false`."""
    processor_kwargs: Annotated[Keywords, Tag.VERBATIM | PROMPTING] = {}
    """Settings of the model's image processor, as `do_image_splitting=false` or `max_pixels=200704`."""


class SamplingConfig(Checked):
    """How tokens are drawn, and where a completion ends."""

    title = "Sampling"

    top_k: Annotated[int, Tag.HELD_OUT] = Field(default=0, ge=0)
    """Sample from the k likeliest tokens; 0 for all."""
    top_p: Annotated[float, Tag.HELD_OUT] = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    min_p: Annotated[float | None, Tag.HELD_OUT] = Field(default=None, ge=0, le=1)
    """Sample from the tokens that are at least this share as likely as the likeliest."""
    stop_strings: Annotated[list[NonEmptyText], Tag.VERBATIM | Tag.TASK | Tag.HELD_OUT] = []
    """Texts that end a completion, such as `</answer>`. They stay in it."""
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Tag.TASK | Tag.HELD_OUT] = []
    """Tokens that end a completion, besides the model's own stop tokens."""
    skip_special_tokens: Annotated[bool, Tag.TASK | Tag.HELD_OUT] = True
    """Leave the chat's special tokens out of a completion's text, which rewards see. Tags such as `<think>` stay."""
    cuda_graphs: bool = True
    """On a GPU, the sampler replays each decode step as a CUDA graph."""


class EpisodeConfig(Checked):
    """Episodes of several turns."""

    title = "Tools and environments"

    tools: Annotated[list[Any], Tag.CODE | PROMPTING] = []
    """Functions that the model can call, as `file.py:name`."""
    environment_factory: Annotated[Any, Tag.CODE | PROMPTING] = None
    """A class that makes each episode's environment, as `file.py:name`; or several, by the `environment` column."""
    max_tool_calling_iterations: Annotated[int | None, Tag.TASK | Tag.HELD_OUT] = Field(default=None, ge=0)
    """Answer at most this many of an episode's turns with tool results."""
    max_turns: Annotated[int | None, Tag.TASK | Tag.HELD_OUT] = Field(default=None, ge=1)
    """The most turns of the model in an episode."""
    tool_timeout: Annotated[float, Tag.TASK] = Field(default=120.0, gt=0, le=10**6)
    """Seconds for one call of a tool, or of any other method of an environment."""
    tool_workers: Annotated[int, Tag.TASK] = Field(default=64, ge=0, le=4096)
    """Tool calls that run at once on each rank, up to 4,096. 0 runs them one by one on the main thread."""

    @property
    def has_environment_kinds(self) -> bool:
        """Whether each row chooses its environment, by its column `environment`."""
        return isinstance(self.environment_factory, Mapping) and "name" not in self.environment_factory

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools) or self.environment_factory is not None


class SharedSettings(PromptConfig, SamplingConfig, EpisodeConfig):
    """All that the three commands share."""

    title = "Model"

    trust_remote_code: bool = False
    """Run the model's own Python files. It is never stored, so a resumed run needs it again."""
