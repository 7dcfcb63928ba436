"""A task is a `prepare` function and the optional attributes that it may offer. docs/rewards.md describes them.

Most input is rows, each completed by itself. A task may also take a *whole text*, whose layout must be kept, by
offering `is_whole_text`, `complete_text` and `score_text`. The task then knows the text's structure, and the command
owns the flags, the files, the model, the ranks and the console. The task reaches the model only through `Draw`,
`ScoreResults` and `TextModel`. Every rank makes the same calls with the same arguments, so a task must be
deterministic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from grpo.config.recipe import Config
from grpo.functions import Function, load_function
from grpo.specs import BUILT_IN_PACKAGE
from grpo.types import Row

NO_REWARD = "No reward is named. Set `rewards`, to built-in names or file.py:function."


class Draw(Protocol):
    def __call__(self, rows: list[Row], attempt: int, /) -> list[list[tuple[str, float]]]:
        """Complete the rows with the model, and return each row's results with their scores.

        `attempt` counts the earlier tries, and each attempt draws other samples. Without `--best`, every score is 0.
        """


class ScoreResults(Protocol):
    def __call__(self, rows: list[Row], results: list[str], /) -> list[float]:
        """Score one finished result for each row, by the rewards that `--best` chooses by."""


class LineRequest(NamedTuple):
    """A request for lines that continue a prompt and have an exact length, in a unit of the task's own."""

    prompt: str
    length: int
    measure: Callable[[str], int | None]  # returns the length of a line's beginning, or None if it is ruled out
    max_tokens: int


class FoundLine(NamedTuple):
    text: str
    logprob: float  # of its tokens
    end_logprob: float  # that the line ends after them


class TextModel(Protocol):
    """A language model that continues plain text, without a chat template."""

    def search_lines(self, requests: Sequence[LineRequest], beams: int) -> list[list[FoundLine]]:
        """Return the lines that a beam search finds for each request, the likeliest first."""

    def logprobs(self, texts: Sequence[Sequence[str]]) -> list[list[float]]:
        """Return the log-prob of each piece of each text, given the pieces before it. The first piece gets none."""


class Choose(Protocol):
    def __call__(self, rows: list[Row], drawn: list[list[str]], model: TextModel, /) -> list[tuple[str, float]]:
        """Return each prepared row's best result with its score. It need not be one of the results in `drawn`."""


class IsWholeText(Protocol):
    def __call__(self, text: str | None, source: Path | None, output: Path | None, /) -> bool:
        """Return whether the input is a whole text. `text` is given if there is no `source` file."""


class CompleteText(Protocol):
    def __call__(
        self,
        text: str,
        columns: Row,
        draw: Draw,
        retries: int,
        /,
        *,
        draft: str = ...,
        alternatives: int = ...,
        score: ScoreResults = ...,
        model: TextModel = ...,
    ) -> tuple[str, list[str]]:
        """Return the result for a whole text, and the lines of a report on it. Raise ValueError for bad input.

        `columns` are those of `--fill_columns`. A part that misses may be drawn `retries` more times. A task may leave
        out any keyword: `draft` and `alternatives` come only with their flags, and `score` and `model` only with
        `--best`. A task that takes `model` judges for itself: its draws all score 0, and it gets `score` only if
        `--rewards` names some.
        """


class ScoreText(Protocol):
    def __call__(self, text: str, columns: Row, result: str, /) -> list[str]:
        """Return the lines of a report on a finished result for a whole text. Raise ValueError for bad input."""


class WholeTextDefaults(NamedTuple):
    """How the commands treat a whole text when no task is named."""

    suffixes: Sequence[str]  # of the files that are whole texts
    settings: dict[str, Any]  # the built-in task, as `prepare`, with the settings that it needs

    def is_whole_text_file(self, name: object) -> bool:
        return isinstance(name, str) and Path(name).suffix.lower() in self.suffixes


class BuiltInTask(NamedTuple):
    """The task that comes with the trainer."""

    recipe: str  # the name of its shipped recipe
    functions: Sequence[str]  # the names of the rewards and metrics that need its rows


@dataclass(frozen=True)
class Task:
    """A `prepare` function with its optional attributes. Each default applies if the function lacks the attribute."""

    function: Function | None = None
    columns: Sequence[str] = ()
    required_columns: Sequence[str] = ()  # those of `columns` by which its rows are recognised
    made_from: Sequence[tuple[str, str]] = ()  # pairs of a column that it makes and the column that this needs
    default_rewards: Sequence[Any] = ()
    default_stop_strings: Sequence[str] = ()
    why_left_out: Callable[[Row], str] = lambda row: "left out by prepare"
    # For `grpo generate`:
    request: Callable[..., Row] | None = None
    continues_text: bool = False  # whether its prompts are plain text, which no chat template may wrap
    split_text: Callable[[str], list[str]] = lambda text: [text]
    result: Callable[[str, bool], str] = lambda completion, unfinished: completion
    finish: Callable[[str, Row], str] = lambda result, row: result
    reference_free_rewards: Sequence[Any] | None = None
    misses: Callable[[str, Row], bool] = lambda completion, row: False
    choose: Choose | None = None  # without `--rewards`, `--best` then uses no rewards and no `misses`
    # For `grpo eval`:
    completion: Callable[[str], str] = lambda text: text
    baselines: Callable[[Row], dict[str, str]] = lambda row: {}
    # For whole texts:
    is_whole_text: IsWholeText = lambda text, source, output: False
    complete_text: CompleteText | None = None
    score_text: ScoreText | None = None


def load_task(prepare: Any) -> Task:
    if prepare is None:
        return Task()
    function = load_function(prepare)
    optional = [field.name for field in fields(Task) if field.name != "function"]
    return Task(function, **{name: getattr(function.call, name) for name in optional if hasattr(function.call, name)})


def whole_text_defaults() -> WholeTextDefaults:
    built_in = import_module(BUILT_IN_PACKAGE)
    return WholeTextDefaults(built_in.WHOLE_TEXT_SUFFIXES, built_in.WHOLE_TEXT_SETTINGS)


def built_in_task() -> BuiltInTask:
    built_in = import_module(BUILT_IN_PACKAGE)
    return BuiltInTask(built_in.TASK_RECIPE, built_in.TASK_FUNCTIONS)


def with_stop_strings(config: Config, task: Task) -> Config:
    if config.stop_strings or not task.default_stop_strings:
        return config
    return config.replace(stop_strings=list(task.default_stop_strings))


def with_task_defaults(config: Config) -> Config:
    """Fill in the task's rewards and stop strings, where the settings have none."""
    task = load_task(config.prepare)
    config = with_stop_strings(config, task)
    if config.rewards:
        return config
    return config.replace(rewards=list(task.default_rewards), reward_weights=None)
