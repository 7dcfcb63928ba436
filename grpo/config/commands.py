"""The settings of `grpo generate`, `grpo eval` and `grpo serve`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpo.config.checked import Checked, NonEmptyText
from grpo.config.recipe import Config
from grpo.config.shared import MAX_COMPLETION_LENGTH, MAX_GENERATIONS, SharedSettings
from grpo.config.tags import Tag
from grpo.errors import InputError


class InferenceOptions(SharedSettings):
    """The flags of `generate` and `eval`. Those that are also training settings override what the model remembers."""

    title = "Options"

    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Tag.COMMAND_ONLY] = "auto"
    """`auto` is the precision that the model is stored in, where the hardware has it."""
    max_completion_length: int | None = Field(default=None, ge=1, le=MAX_COMPLETION_LENGTH)
    """The most tokens in a completion; by default as in training, or else 256."""
    seed: Annotated[int, Tag.COMMAND_ONLY] = Field(default=0, ge=0, lt=2**32)
    """Seeds everything that is drawn at random."""
    rewards: list[Any] = []
    """The rewards to judge by, in place of those that the model remembers."""
    reward_weights: list[float] = []
    """One weight for each of `rewards`; by default the run's if these are its rewards, or else 1 each."""

    def recipe_flags(self, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the given flags that replace a training setting of the same name."""
        keys = Config.model_fields.keys() - {*self.keys_with(Tag.COMMAND_ONLY), *without}
        flags = {key: value for key, value in self.given().items() if key in keys and not Config.is_unset(key, value)}
        return flags | {"trust_remote_code": self.trust_remote_code}  # only the user may allow it, never a recipe

    @model_validator(mode="after")
    def _a_weight_for_each_reward(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise InputError("Give one of --reward_weights for each of --rewards, or none.")
        return self


class WholeTextGeneration(Checked):
    title = "Songs and other whole texts"

    whole: bool = False
    """Take the input as one whole text, such as a song, and keep its layout, whatever the files are called."""
    draft: NonEmptyText | None = None
    """A file with a part of the result, such as some lines of a song, which is kept. It implies `whole` and `best`."""
    alternatives: int | None = Field(default=None, ge=0, le=32)
    """Show this many other versions of each line; 3 by default with a draft. It implies `whole` and `best`."""


class GenerateOptions(InferenceOptions, WholeTextGeneration):
    title = "Options"

    model: Annotated[str, Tag.COMMAND_ONLY]
    """A hub name, a model folder, an adapter, a checkpoint or a run folder."""
    model_revision: NonEmptyText | None = None
    """The branch, tag or commit of a model from the hub."""
    prompt: Annotated[str | None, Tag.VERBATIM] = None
    """One prompt, or one whole text. Without this and `input`, standard input is read."""
    input: Annotated[Any, Tag.FILES] = None
    """A text file with one prompt a line, a whole text, or any data that training reads."""
    image: Annotated[Any, Tag.FILES] = None
    """One or more images to show with each prompt that has none of its own."""
    output: str | None = None
    """Write a JSON line for each completion here, going on where the job was interrupted; or else the whole text."""
    temperature: Annotated[float | None, Tag.COMMAND_ONLY] = Field(default=None, ge=0)
    """0 is greedy. By default 0 for one generation and 1 for several."""
    num_generations: Annotated[int, Tag.COMMAND_ONLY] = Field(default=1, ge=1, le=MAX_GENERATIONS)
    """Completions for each prompt, up to 65,536."""
    best: bool = False
    """Give only the best result for each prompt, by reference-free rewards or by the task's own search."""
    full: bool = False
    """Print the whole completion, not only the task's result."""
    raw: bool = False
    """Continue the text as it is, without the task or a chat template."""
    tensor_parallel: int = Field(default=1, ge=1)
    """Split the model over this many ranks, which the launcher must have started."""

    @model_validator(mode="before")
    @classmethod
    def _revising_implies_whole_and_best(cls, settings: dict[str, Any]) -> dict[str, Any]:
        is_revising = settings.get("draft") is not None or settings.get("alternatives") is not None
        return settings | {"whole": True, "best": True} if is_revising else settings

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompt is not None and self.input is not None:
            raise InputError("Give --prompt or --input, not both.")
        return self


class WholeTextEvaluation(Checked):
    title = "Songs and other whole texts"

    translations: Annotated[list[str], Tag.FILES] = []
    """Files of finished translations, one for each row of `data`: lines of text, or rows with a `translation`."""
    whole: bool = False
    """Take `data` as one song, whatever its file is called, and score `translations` line by line."""


class EvalOptions(InferenceOptions, WholeTextEvaluation):
    title = "Options"

    model: Annotated[list[str], Tag.FILES | Tag.COMMAND_ONLY] = []
    """Models to evaluate: hub names, model folders, adapters, checkpoints or run folders."""
    data: Annotated[Any, Tag.FILES] = None
    """The rows to evaluate on; by default the held-out rows of the recipe."""
    config: str | None = None
    """The recipe that gives the task, rewards and metrics; by default a trained model's, or else as in `grpo train`."""
    metrics: list[Any] = []
    """The metrics, in place of the recipe's."""
    max_prompt_length: int | None = Field(default=None, ge=1)
    """Rows of `data` whose prompt has more tokens are left out and counted."""
    max_rows: int | None = Field(default=None, ge=1)
    """Evaluate on a random choice of at most this many rows."""
    temperature: Annotated[float, Tag.COMMAND_ONLY] = Field(default=0.0, ge=0)
    """0 is greedy, and the rewards are then named `greedy_reward` and `greedy_rewards/NAME`."""
    pass_at_k: list[Annotated[int, Field(ge=1, le=MAX_GENERATIONS)]] = []
    """For each k, the chance that one of k sampled completions passes."""
    num_generations: Annotated[int | None, Tag.COMMAND_ONLY] = Field(default=None, ge=1, le=MAX_GENERATIONS)
    """Completions of each row for `pass_at_k`, at the recipe's temperature; by default the largest k."""
    pass_threshold: float = 1.0
    """A completion passes if the first reward, or in mixed data that of its row's task, gives it at least this."""
    resamples: int = Field(default=1000, ge=0, le=10**5)
    """Bootstrap resamples, up to 100,000."""
    output: str | None = None
    """Also write the figures here, as JSON."""
    rollouts: str | None = None
    """Also write every completion to this Parquet file, in the form of a run's `eval_rollouts/`."""
    group_metrics_by: NonEmptyText | None = None
    """Also give the rewards for each value of this column, by default the recipe's; `false` for none."""

    @model_validator(mode="after")
    def _something_to_evaluate(self) -> Self:
        if not self.model and not self.translations:
            raise InputError("Give --model or --translations.")
        if self.num_generations and self.num_generations < max(self.pass_at_k or [self.num_generations + 1]):
            raise InputError("--num_generations is for --pass_at_k, and must be at least its largest k.")
        return self


class ServeOptions(Checked):
    model: str
    """The model that is trained, as a hub name or folder. Its weights come from the trainer."""
    model_revision: NonEmptyText | None = None
    """The branch, tag or commit of a model from the hub."""
    trust_remote_code: bool = False
    """Run the model's own Python files."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The port to listen on."""
    host: NonEmptyText = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in `VLLM_API_KEY`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The run's precision. `auto` is bf16 where the hardware has it; else fp16 on a GPU, fp32 on a CPU."""
