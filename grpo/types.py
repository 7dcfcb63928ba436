"""The records that the parts of the trainer hand to each other. This module imports no torch."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from grpo.images.files import ImageFile

Ids = tuple[int, ...]
Row = dict[str, Any]
LocatedRows = Iterator[tuple[str, Row]]  # each row with its location, such as "lyrics.csv line 3"
Messages = list[dict[str, Any]]
Prompt = str | Messages
Score = float | None
FinishReason = Literal["stop", "length"]

# Together with the seed, these select independent RNG streams.
TRAINING_STREAM, WARM_START_STREAM, EVALUATION_STREAM = range(3)


class Unscored(float):
    """The score of a judge or a reward model that failed. Its completion is left out of its group's ranking.

    It is a NaN, so that other trainers can take it too.
    """

    failure: str

    def __new__(cls, failure: str) -> Self:
        unscored = super().__new__(cls, math.nan)
        unscored.failure = failure
        return unscored


@dataclass(frozen=True)
class Example:
    """One row of the data, with its `prompt`."""

    location: str  # for messages, such as "lyrics.csv line 3"
    row: Row

    def with_prompt(self, prompt: Prompt | None) -> "Example":
        return Example(self.location, self.row | {"prompt": prompt}) if prompt else self


@dataclass(frozen=True)
class PlacedImage:
    """An image in a sequence. Its tokens all have one id, the placeholder, and get their embeddings from the tower."""

    digest: int  # of its file's content
    positions: Ids  # of its placeholders
    grid: Ids = ()  # its patches along each axis, for a model whose positions have several
    # A scored rollout goes to every rank, so in place of the file it has the rank that holds the tower's result.
    file: ImageFile | None = None
    rank: int | None = None


Images = tuple[PlacedImage, ...]


def sharing_key(token_ids: Ids, images: Images) -> Ids:
    """Return the ids with each placeholder replaced by a negative number that stands for its image.

    Two sequences may share the computation of a prefix only if their keys agree on it.
    """
    if not images:
        return token_ids
    key = list(token_ids)
    for image in images:
        for position in image.positions:
            key[position] = -1 - image.digest
    return tuple(key)


@dataclass(frozen=True)
class StopStrings:
    """Strings that end a completion. The token that completes a stop string stays in the completion."""

    texts: tuple[str, ...]
    decode: Callable[[Ids], str]

    def are_in_tail(self, token_ids: Sequence[int]) -> bool:
        # A token holds at least a byte. One more token keeps a leading space, which some tokenizers drop.
        tail = self.decode(tuple(token_ids[-1 - max(len(text.encode()) for text in self.texts) :]))
        return any(text in tail for text in self.texts)


@dataclass(frozen=True)
class Request:
    """One sequence for a sampler to continue."""

    prompt_ids: Ids
    max_tokens: int
    rng_key: tuple[int, ...]  # the seed, the prompt's draw number, the index in its group, and a later turn's number
    earlier_tokens: int = 0  # for a later turn: how many of `prompt_ids` the previous turn's sequence covered
    draw: int = 0  # of its prompt. A server takes the lowest first
    images: Images = ()
    stop_strings: StopStrings | None = None  # besides those of the `SamplingParams`
    later_tokens: int = 0  # for an agent's call: the tokens beyond `max_tokens` that later calls are likely to add

    @cached_property
    def prompt_key(self) -> Ids:
        return sharing_key(self.prompt_ids, self.images)


@dataclass(frozen=True)
class SamplingParams:
    stop_ids: Ids
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    on_tokens: Callable[[Ids], None] | None = None  # streams the first unfinished completion as it grows
    stop_strings: StopStrings | None = None
    min_p: float = 0.0

    def for_request(self, request: Request) -> "SamplingParams":
        """Return the parameters with the request's own stop strings added."""
        own = request.stop_strings
        if own is None:
            return self
        texts = own.texts + (self.stop_strings.texts if self.stop_strings else ())
        return replace(self, stop_strings=replace(own, texts=texts))

    def stops(self, sampled_ids: Sequence[int]) -> bool:
        """Return whether the last token ends the completion, given that no earlier token did."""
        if sampled_ids[-1] in self.stop_ids:
            return True
        return self.stop_strings is not None and self.stop_strings.are_in_tail(sampled_ids)


@dataclass(frozen=True)
class Completion:
    """A sampler's answer to one request."""

    token_ids: Ids  # including the stop token
    logprobs: tuple[float, ...]  # at the sampling temperature, before top-k and top-p
    finish_reason: FinishReason
    policy_version: int  # how many steps the weights had finished when it was requested


@dataclass(frozen=True)
class Fork:
    """Where a rollout's history is rewritten. rollout/transcript.py has a diagram."""

    start: int  # the index in `completion_ids` from which the tokens are on a new branch
    message: int  # the same place, as an index in `messages`
    context_ids: Ids  # what those tokens follow


@dataclass(frozen=True)
class Rollout:
    """Everything that followed one prompt. The scorer fills in the rewards, and the collector the advantage."""

    prompt_ids: Ids
    completion_ids: Ids
    loss_mask: tuple[bool, ...]  # for each of `completion_ids`, whether the policy sampled it
    sampler_logprobs: tuple[float, ...]  # for each of `completion_ids`; 0 for the environment's tokens
    messages: Messages  # the last is the assistant's
    finish_reason: FinishReason
    policy_version: int
    rewards: dict[str, Score] = field(default_factory=dict)  # by function, unweighted; NaN if it was not finite
    reward: Score = None  # the weighted sum of the finite ones; None if there is none, or a failure
    advantage: float = 0.0
    logged_metrics: dict[str, float] = field(default_factory=dict)  # from `log_metric`, for the whole reward call
    extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra`, for this rollout
    failures: dict[str, str] = field(default_factory=dict)  # by function, why a judge or a model gave no score
    images: Images = ()  # those of the prompt, and then those of the replies
    # Only for an episode with tools, an environment or an agent:
    counts: dict[str, int] = field(default_factory=dict)  # turns, tool_calls and the like
    prompt: Messages | None = None  # set if the model was shown another prompt than the row's
    environment: Any = field(default=None, compare=False)  # or the agent's result; held only until it is scored
    prompt_arguments: Row = field(default_factory=dict)  # an agent's `tools` and `chat_template_kwargs` for that prompt
    forks: tuple[Fork, ...] = ()
    why_lost: str | None = None  # an agent's traceback. A lost rollout is neither scored nor trained on

    @property
    def text(self) -> str:
        return self.messages[-1]["content"]

    @property
    def reasoning(self) -> str | None:
        """The last turn's reasoning, where it is set apart from `text`."""
        return self.messages[-1].get("reasoning_content")


@dataclass(frozen=True)
class Group:
    """The rollouts of one prompt, which GRPO compares with each other."""

    example: Example
    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[Score]:
        return [rollout.reward for rollout in self.rollouts]


def rollouts_of(groups: list[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


@dataclass(frozen=True)
class Cursor:
    """The position in the data. It is saved with each checkpoint, never derived from the step."""

    epoch: int = 0
    offset: int = 0  # into the epoch's order
    draws: int = 0  # prompts taken since the start, which is the next prompt's draw number
    state: Any = None  # whatever else the source needs to go on from here, as JSON
    # Slow groups trade places with later ones. By draw number, the cursor of the row that is now drawn there.
    postponed: dict[int, "Cursor"] = field(default_factory=dict)

    @property
    def is_between_epochs(self) -> bool:
        """True at the start, too."""
        return self.offset == 0


@dataclass(frozen=True)
class StoredBatch:
    """The next step's scored rollouts, which a checkpoint of format 2 or 3 may hold."""

    rollouts: dict[int, list[Rollout]]  # by draw number
    cursor: Cursor  # after these groups
    seconds: dict[str, float]  # by phase


@dataclass(frozen=True)
class BegunGroup:
    """A group in the backlog, with its completions as far as they have been sampled."""

    key: int  # the draw number under which it was admitted, which keys its random numbers
    deadline: int  # the last version of the policy that may train on it
    completions: list[Completion]


@dataclass(frozen=True)
class GroupBatch:
    """One step's scored groups."""

    groups: list[Group]
    cursor: Cursor  # after these groups
    epoch: float  # the cursor, in epochs
    flat_share: float
    replaced_groups: int  # flat groups that dynamic sampling dropped
    seconds: dict[str, float]  # by phase
    metrics: dict[str, float] = field(default_factory=dict)  # the collector's own, for the logs
    backlog: dict[int, BegunGroup] = field(default_factory=dict)  # what a resume needs of later steps, by draw number


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence to train on. Samples are compared by identity, so they can key a dict."""

    prompt_ids: Ids
    completion_ids: Ids
    loss_mask: tuple[bool, ...]  # for each of `completion_ids`, whether it enters the loss
    sampler_logprobs: tuple[float, ...] | None = None  # None for a demonstration
    advantage: float = 0.0
    group: int = 0
    location: str = ""
    images: Images = ()
    rollout: int | None = None  # a number that the branches of one rollout share
    for_teacher: "Sample | None" = None  # the same tokens in the loss, after the teacher's prompt
    is_taught: bool = True  # False if the teacher is the starting model, and has no prompt of its own for this one

    @property
    def input_ids(self) -> Ids:
        """The model's input: all tokens but the completion's last, which predicts nothing."""
        return self.prompt_ids + self.completion_ids[:-1]

    @property
    def keyed(self) -> "Sample":
        """The sample with its `sharing_key` in place of its ids."""
        if not self.images:
            return self
        key = sharing_key(self.prompt_ids + self.completion_ids, self.images)
        length = len(self.prompt_ids)
        return Sample(key[:length], key[length:], self.loss_mask)

    @property
    def num_loss_tokens(self) -> int:
        return sum(self.loss_mask)


@dataclass(frozen=True)
class ScaleState:
    scale: float  # the loss scale of the next update's first attempt
    clean_updates: int = 0  # since the last overflow or doubling
    overflows: int = 0  # overflows that hysteresis has tolerated without lowering the scale


@dataclass(frozen=True)
class NumericsState:
    loss_scale: ScaleState
    upcast_blocks: tuple[str, ...] = ()
    failed_steps: int = 0  # consecutive steps with an update that could not be applied
    teacher_blocks: tuple[str, ...] = ()  # those that are upcast in the teacher


@dataclass(frozen=True)
class RateState:
    """Where `learning_rate: auto` stands."""

    peak: float  # the rate before the schedule shapes it
    measured_steps: int


@dataclass(frozen=True)
class LearnerStats:
    """What one step of the learner did."""

    token_metrics: dict[str, Score]  # kl, entropy and the like, under their names in the log
    update_metrics: dict[str, Any]  # loss, grad_norm, loss_scale and the like
    set_aside: list[dict[str, Any]]  # a record of each group that could not be trained on
    updates: int  # how many were applied
    numerics: NumericsState  # after the step
    seconds: dict[str, float]  # by phase
    update_kl: float | None = None  # how far the step has moved the policy; None if that was not measured


@dataclass(frozen=True)
class StepResult:
    """The result of a step or of an evaluation, as callbacks receive it."""

    step: int
    groups: list[Group]
    metrics: dict[str, Any]
    set_aside: list[dict[str, Any]] = field(default_factory=list)
    sampled: list[Group] = field(default_factory=list)  # of an evaluation, whose `groups` are greedy


@dataclass(frozen=True)
class Ranking:
    """How evaluations are compared, to find the best step."""

    metric: str = "reward"
    greater_is_better: bool = True

    def best(self, values: dict[int, Score]) -> int | None:
        """Return the first step with the best value, or None if no step has one."""
        sign = 1 if self.greater_is_better else -1
        scores = {step: sign * value for step, value in values.items() if value is not None and math.isfinite(value)}
        return max(scores, key=scores.__getitem__, default=None)


@dataclass
class TrainState:
    """All that a checkpoint holds besides tensors.

    During a run only the `finish_` methods change it, so whenever a run stops, it describes the last finished step.
    """

    numerics: NumericsState
    step: int = 0  # finished GRPO steps
    cursor: Cursor = Cursor()
    backlog: dict[int, BegunGroup] = field(default_factory=dict)  # the groups after the cursor that have been begun
    updates: int = 0  # AdamW's step count
    rate: RateState | None = None  # None until `learning_rate: auto` has measured a step
    flat_steps: int = 0  # consecutive steps with mostly flat groups
    in_warm_start: bool = False  # true until the warm start has ended and saved the reference
    warm_step: int = 0  # finished supervised steps
    warm_cursor: Cursor = Cursor()
    evaluated_step: int = -1
    ranking: Ranking = Ranking()
    held_out_values: dict[int, Score] = field(default_factory=dict)  # of the ranking's metric, by step
    metric_functions: list[str] | None = None  # a digest of each of `metrics`; None before format 4
    metrics_changed_after: int = -1  # the last step that was evaluated with metric functions that have since changed
    task_changed_after: int = 0  # the last step whose rewards cannot be compared with those of later ones

    def finish_step(self, batch: GroupBatch, stats: LearnerStats, rate: RateState | None) -> None:
        self.step += 1
        self.rate = rate
        self.cursor = batch.cursor
        self.backlog = batch.backlog
        self.updates += stats.updates
        self.numerics = stats.numerics
        self.flat_steps = self.flat_steps + 1 if batch.flat_share > 0.5 else 0

    def finish_warm_step(self, cursor: Cursor, stats: LearnerStats) -> None:
        self.warm_step += 1
        self.warm_cursor = cursor
        self.updates += stats.updates
        self.numerics = stats.numerics

    def finish_warm_start(self) -> None:
        self.in_warm_start = False
        self.updates = 0

    def finish_evaluation(self, ranking: Ranking, metrics: dict[str, Score], numerics: NumericsState) -> None:
        self.evaluated_step = self.step
        self.numerics = numerics
        if ranking != self.ranking:
            self.ranking = ranking
            self.held_out_values = {}
        self.held_out_values[self.step] = metrics.get(ranking.metric)

    def best_step(self, among: Container[int] | None = None) -> int | None:
        values = self.held_out_values
        return self.ranking.best({step: values[step] for step in values if among is None or step in among})

    @property
    def evals_since_best(self) -> int:
        best = self.best_step()
        return sum(best is None or step > best for step in self.held_out_values)
