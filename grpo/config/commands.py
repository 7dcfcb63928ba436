"""The settings of `grpo generate`, `grpo eval` and `grpo serve`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpo.config.checked import Checked, Encoding, Keywords, NamedValues, NonEmptyText
from grpo.config.episodes import EpisodeSettings
from grpo.config.recipe import MAX_COMPLETION_LENGTH, MAX_GENERATIONS
from grpo.errors import InputError


class UsesAModel(EpisodeSettings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is the precision that the model is stored in, where the hardware has it."""
    trust_remote_code: bool = False
    """Run the model's own Python files."""
    max_completion_length: int | None = Field(None, ge=1, le=MAX_COMPLETION_LENGTH)
    """The most tokens in a completion; by default as in training, or else 256."""
    cuda_graphs: bool = True
    """On a GPU, the sampler replays each token step as a CUDA graph."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Keys everything that is drawn at random."""
    prepare: Any = None
    """The task, in place of the one that the model remembers: a built-in name or `file.py:function`."""
    columns: NamedValues = {}
    """Other names that the data has for its columns, as `lyric=English`."""
    fill_columns: NamedValues = {}
    """Values for columns that a row lacks or leaves empty, as `script=traditional`."""
    data_encoding: Encoding = None
    """The encoding of the text files that are read, such as `big5`. By default it is detected."""
    rewards: list[Any] = []
    """The rewards to judge by, in place of those that the model remembers."""
    reward_weights: list[float] = []
    """One weight for each of `rewards`; 1 each by default."""

    @model_validator(mode="after")
    def _a_weight_for_each_reward(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise InputError("Give one of --reward_weights for each of --rewards, or none.")
        return self


class GenerateOptions(UsesAModel):
    model: str
    """A hub name, a model folder, an adapter, a checkpoint or a run folder."""
    model_revision: NonEmptyText | None = None
    """The branch, tag or commit of a model from the hub."""
    prompt: str | None = None
    """One prompt, or one song. Without this and `input`, standard input is read."""
    input: Any = None
    """A text file with one prompt a line, a song, or any data that training reads."""
    output: str | None = None
    """Write a song here, or else JSON Lines, a line for each completion. Those go on where a job was interrupted."""
    whole: bool = False
    """Take the input as one song and keep its layout, whatever the files are called."""
    temperature: float | None = Field(None, ge=0)
    """0 is greedy. By default 0 for one generation and 1 for several."""
    top_k: int = Field(0, ge=0)
    """Draw from the k likeliest tokens; 0 for all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the likeliest tokens that hold this much probability."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Draw from the tokens that are at least this share as likely as the likeliest."""
    chat_template: NonEmptyText | None = None
    """A Jinja template, or a `.jinja` file, in place of the tokenizer's."""
    chat_template_kwargs: Keywords = {}
    """Variables for the chat template, in place of those that the model remembers."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text; by default as in training."""
    stop_strings: list[NonEmptyText] = []
    """Texts that end a completion, in place of those that the model remembers."""
    num_generations: int = Field(1, ge=1, le=MAX_GENERATIONS)
    """Completions for each prompt, up to 65,536."""
    best: bool = False
    """Keep only the best of each prompt's completions, by reference-free rewards. Lyrics that miss are drawn again."""
    full: bool = False
    """Print the whole completion, not only the task's result."""
    raw: bool = False
    """Continue the text as it is, without the task or a chat template."""
    system_prompt: str | None = None
    """A system message, in place of the one that the model remembers."""
    tensor_parallel: int = Field(1, ge=1)
    """Split the model over this many ranks, which the launcher must have started."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompt is not None and self.input is not None:
            raise InputError("Give --prompt or --input, not both.")
        return self


class EvalOptions(UsesAModel):
    model: list[str] = []
    """Models to evaluate: hub names, model folders, adapters, checkpoints or run folders."""
    translations: list[str] = []
    """Files of finished translations, one for each row of `data`: lines of text, or rows with a `translation`."""
    data: Any = None
    """The rows to evaluate on; by default the held-out rows of the recipe."""
    config: str | None = None
    """The recipe that gives the task, rewards and metrics; by default a trained model's, or else the quickstart."""
    metrics: list[Any] = []
    """The metrics, in place of the recipe's."""
    max_rows: int | None = Field(None, ge=1)
    """Evaluate on a random choice of at most this many rows."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    pass_at_k: list[Annotated[int, Field(ge=1, le=MAX_GENERATIONS)]] = []
    """For each k, the chance that one of k sampled completions passes."""
    num_generations: int | None = Field(None, ge=1, le=MAX_GENERATIONS)
    """Completions of each row for `pass_at_k`, at the recipe's temperature; by default the largest k."""
    pass_threshold: float = 1.0
    """A completion passes if the first reward gives it at least this."""
    resamples: int = Field(1000, ge=0, le=10**5)
    """Bootstrap resamples, up to 100,000."""
    output: str | None = None
    """Also write the figures here, as JSON."""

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
    port: int = Field(8000, ge=1, le=65535)
    """The port to listen on."""
    host: NonEmptyText = "127.0.0.1"
    """The address to listen on. Anyone who can reach it can run code on this machine."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The run's precision. `auto` is bf16 where the hardware has it; else fp16 on a GPU, fp32 on a CPU."""
