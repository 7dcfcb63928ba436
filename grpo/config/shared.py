"""The sections of settings that mean the same to `grpo train`, `grpo eval` and `grpo generate`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from grpo.config.checked import Checked, Encoding, Keywords, NamedValues, NonEmptyText
from grpo.config.tags import Tag
from grpo.errors import InputError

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

    title = "Tools, environments and agents"

    agent: Annotated[Any, Tag.CODE | PROMPTING] = None
    """A function that runs your own agent against an OpenAI-compatible endpoint, as `file.py:name`."""
    tools: Annotated[list[Any], Tag.CODE | PROMPTING] = []
    """Functions that the model can call, as `file.py:name`. A JSON schema describes the function of its name."""
    environment_factory: Annotated[Any, Tag.CODE | PROMPTING] = None
    """A class that makes each episode's environment, as `file.py:name`; or several, by the `environment` column."""
    max_tool_calling_iterations: Annotated[int | None, Tag.TASK | Tag.HELD_OUT] = Field(default=None, ge=0)
    """Answer at most this many of an episode's turns with tool results."""
    max_turns: Annotated[int | None, Tag.TASK | Tag.HELD_OUT] = Field(default=None, ge=1)
    """The most turns of the model in an episode. By default an agent may make 256 calls."""
    tool_timeout: Annotated[float, Tag.TASK] = Field(default=120.0, gt=0, le=10**6)
    """Seconds for one call of a tool or of an environment's method, or between two calls that an agent makes."""
    tool_workers: Annotated[int, Tag.TASK] = Field(default=64, ge=0, le=4096)
    """Tool calls or agents that run at once on each rank, up to 4,096. 0 runs tools one by one on the main thread."""

    @field_validator("tools")
    @classmethod
    def _schemas_in_one_form(cls, tools: list[Any]) -> list[Any]:
        return list(map(_in_openais_form, tools))

    @model_validator(mode="after")
    def _an_agent_brings_its_own_loop(self) -> Self:
        if self.agent is None:
            return self
        for key in ("tools", "environment_factory", "max_tool_calling_iterations"):
            if getattr(self, key) not in (None, []):
                raise InputError(f"An agent runs its own tools in its own loop, so {key} cannot apply. Remove it.")
        if not self.tool_workers:
            raise InputError("An agent runs beside the trainer, so tool_workers must be at least 1.")
        return self

    @property
    def has_environment_kinds(self) -> bool:
        """Whether each row chooses its environment, by its column `environment`."""
        return isinstance(self.environment_factory, Mapping) and "name" not in self.environment_factory

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools) or self.makes_prompts

    @property
    def makes_prompts(self) -> bool:
        """Whether an environment or an agent has the last word on the prompt. Either may also give a reward."""
        return self.environment_factory is not None or self.agent is not None


def _in_openais_form(tool: Any) -> Any:
    """Nest a bare JSON schema under `function`. Any other entry of `tools` is returned as it is."""
    if not isinstance(tool, Mapping) or not tool.keys() & {"function", "parameters", "description"}:
        return tool
    function = tool.get("function") or {key: value for key, value in tool.items() if key != "type"}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("a JSON schema needs the `name` of its function, and the function is an entry of its own")
    return {"type": "function", "function": dict(function)}


class SharedSettings(PromptConfig, SamplingConfig, EpisodeConfig):
    """All that the three commands share."""

    title = "Model"

    trust_remote_code: bool = False
    """Run the model's own Python files. It is never stored, so a resumed run needs it again."""
