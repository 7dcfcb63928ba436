"""Call reward functions as TRL does, and check what they return."""

import inspect
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from grpo.config.recipe import Config
from grpo.errors import InputError, RewardError, user_traceback
from grpo.functions import Function, copied, load_function
from grpo.images.files import files_in, opened
from grpo.rollout import event_loop
from grpo.rollout.environments import Environments
from grpo.rollout.metrics import finite_mean
from grpo.rollout.reward_model import RewardModel, load_reward_model
from grpo.rollout.watchdog import TimedOut, call_watched, is_the_functions_fault
from grpo.rollout.whole_groups import filled_order, first_copies, may_compare
from grpo.specs import Spec
from grpo.types import Group, Rollout, Score, Unscored, rollouts_of

PLAIN_TYPES = (str, int, float, bool, type(None))  # `log_extra` turns a value of any other type into text


@dataclass(frozen=True)
class TrainerState:
    """What a reward gets as `trainer_state`, under TRL's names."""

    global_step: int  # how many steps the sampling weights had finished
    max_steps: int
    epoch: float


class RewardLogs:
    """Collects what the rewards log about some rollouts, through TRL's arguments `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def log_extra(self, order: list[int], column: str, values: Any) -> None:
        """Log a value for each completion of a call. `order` holds the index of each completion's rollout."""
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        if len(values) != len(order):
            raise ValueError(f"log_extra got {len(values)} values of '{column}' for {len(order)} completions")
        values = first_copies(values, order)
        self._columns[str(column)] = [value if type(value) in PLAIN_TYPES else str(value) for value in values]

    def attached_to(self, rollout: Rollout, index: int) -> Rollout:
        return replace(
            rollout,
            logged_metrics={name: fmean(values) for name, values in self._metrics.items()},
            extras={column: values[index] for column, values in self._columns.items()},
        )


class Scorer:
    """Calls reward functions or metrics on groups, and combines their scores by weight."""

    def __init__(
        self,
        specs: Sequence[Any],
        weights: Sequence[float] | None,
        tokenizer: Any,
        config: Config | None = None,  # gives the timeout, and how reward models are loaded
        environments: Environments | None = None,  # rewards can ask for the environments, and metrics cannot
        group_size: int = 1,  # a reward that may compare completions gets whole groups of this size
    ) -> None:
        config = config or Config.model_construct()  # the defaults
        self.tokenizer = tokenizer
        self.timeout = config.reward_timeout
        # A run sets these two once it knows its data.
        self.total_steps = 1
        self.steps_per_epoch = 1
        environment_rewards = environments.reward_names if environments else []  # the episodes bring these scores
        self.has_environments = bool(environments and environments.settings.environment_factory is not None)
        self.has_agent = bool(environments and environments.agent)
        self.functions: dict[str, Function] = {}
        self._run_lengths: dict[str, int] = {}
        for value in specs:
            spec = Spec.of(value)
            if spec.is_model:
                function = load_reward_model(
                    spec, config.chat_template_kwargs, trust_remote_code=config.trust_remote_code
                )
            else:
                function = load_function(value)
            taken = function.name in self.functions or function.name in environment_rewards
            name = f"{function.name}_{len(self.functions) + 1}" if taken else function.name
            self.functions[name] = function
            self._run_lengths[name] = group_size if may_compare(spec, function) else 1
        self.weights = dict(zip(self.functions, weights or [1.0] * len(specs), strict=True))
        self.weights |= dict.fromkeys(environment_rewards, 1.0)

    @property
    def models(self) -> list[RewardModel]:
        return [function.call for function in self.functions.values() if isinstance(function.call, RewardModel)]

    def score(self, groups: list[Group], step: int) -> list[Group]:
        """Return the groups with their rewards. No function sees a rollout that its agent has lost."""
        scored = iter(self._scored(_without_lost(groups), step))

        def with_rewards(rollout: Rollout) -> Rollout:
            return self._with_rewards(rollout, {}, {}) if rollout.why_lost else next(scored)

        return [Group(group.example, list(map(with_rewards, group.rollouts))) for group in groups]

    def check_keywords(self, groups: list[Group]) -> None:
        """Raise if a function needs a keyword that it would not get. No function is called."""
        for name in self.functions:
            self._bind_arguments(name, groups, 0, RewardLogs())

    def _scored(self, groups: list[Group], step: int) -> list[Rollout]:
        if not groups:
            return []
        logs = RewardLogs()
        results = self._call(list(self.functions), groups, step, logs)
        columns = {name: self._scores(name, result, groups) for name, result in results.items()}
        failures = {name: _failures(result, self._order(name, groups)) for name, result in results.items()}
        scored = []
        for index, rollout in enumerate(rollouts_of(groups)):
            scores = {name: column[index] for name, column in columns.items()}
            own_failures = {name: reasons[index] for name, reasons in failures.items() if index in reasons}
            scored.append(self._with_rewards(logs.attached_to(rollout, index), scores, own_failures))
        return scored

    def measure(self, groups: list[Group], step: int) -> dict[str, Score]:
        """Return each function's mean score. A function may instead return named metrics of all rollouts together."""
        metrics: dict[str, Score] = {}
        for name in self.functions:
            result = self.apply(name, groups, step)
            metrics |= result if isinstance(result, dict) else {name: finite_mean(result)}
        return metrics

    def apply(self, name: str, groups: list[Group], step: int) -> list[Score] | dict[str, Score]:
        kept = _without_lost(groups)
        result = self._call([name], kept, step, RewardLogs())[name] if kept else []
        if isinstance(result, dict):
            scores = _as_scores(name, list(result.values()), len(result))
            return dict(zip(map(str, result), scores, strict=True))
        remaining = iter(self._scores(name, result, kept))
        return [None if rollout.why_lost else next(remaining) for rollout in rollouts_of(groups)]

    def _order(self, name: str, groups: list[Group]) -> list[int]:
        return filled_order(groups, self._run_lengths[name])

    def _scores(self, name: str, result: Any, groups: list[Group]) -> list[Score]:
        order = self._order(name, groups)
        return first_copies(_as_scores(name, result, len(order)), order)

    def _with_rewards(self, rollout: Rollout, scores: dict[str, Score], failures: dict[str, str]) -> Rollout:
        """Attach the scores and their weighted sum. A failure leaves no sum, since a partial one would rank last."""
        scores = {name: scores.get(name, rollout.rewards.get(name)) for name in self.weights}
        failures = rollout.failures | failures
        total = None
        for name, score in scores.items():
            if score is None:
                continue
            new_total = (total or 0.0) + self.weights[name] * score
            if math.isfinite(new_total):
                total = new_total
            else:
                scores[name] = math.nan
        return replace(rollout, rewards=scores, reward=None if failures else total, failures=failures)

    def _call(self, names: list[str], groups: list[Group], step: int, logs: RewardLogs) -> dict[str, Any]:
        """Return each function's result. The synchronous ones run in turn, and then the coroutines concurrently."""
        with ExitStack() as stack:
            results = {}
            for name in names:
                results[name] = self._call_explained(name, self._bind_arguments(name, groups, step, logs), groups, step)
                if inspect.iscoroutine(results[name]):
                    stack.callback(results[name].close)  # if a later function fails, this one never starts
            stack.pop_all()
            started = {name: event_loop.start(value) for name, value in results.items() if inspect.iscoroutine(value)}
            for future in started.values():
                stack.callback(future.cancel)
            for name, future in started.items():
                results[name] = self._call_explained(name, partial(event_loop.finish, future), groups, step)
        return results

    def _call_explained(self, name: str, call: Callable[[], Any], groups: list[Group], step: int) -> Any:
        try:
            return call_watched(name, call, self.timeout)
        except TimedOut as error:
            raise RewardError(
                f"The function '{name}' did not return within reward_timeout ({self.timeout:g} s), on rank "
                f"{os.environ.get('RANK', 0)} at step {step}, for {_rows_of(groups)}. Give its work a time limit of "
                f"its own, or raise reward_timeout. It was here:\n{user_traceback(error)}"
            ) from None
        except BaseException as error:
            if not is_the_functions_fault(error):
                raise
            trace = user_traceback(error)
        location = self._find_failing_row(name, groups, step)
        raise RewardError(f"The function '{name}' raised on {location}, at step {step}:\n{trace}")

    def _find_failing_row(self, name: str, groups: list[Group], step: int) -> str:
        """Call the function on each group of a failed call, and return the location of the first that fails alone."""
        for group in groups:
            call = self._bind_arguments(name, [group], step, RewardLogs())
            try:
                call_watched(name, partial(event_loop.result_of, call), self.timeout)
            except BaseException as error:
                if not is_the_functions_fault(error):
                    raise
                return group.example.location
        return f"one of {_rows_of(groups)}"

    def _bind_arguments(self, name: str, groups: list[Group], step: int, logs: RewardLogs) -> Callable[[], Any]:
        function = self.functions[name]
        order = self._order(name, groups)
        pairs = [(group.example.row, rollout) for group in groups for rollout in group.rollouts]
        rows = [pairs[index][0] for index in order]
        rollouts = [pairs[index][1] for index in order]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        keywords: dict[str, Any] = {column: [row.get(column) for row in rows] for column in columns}
        passed: dict[str, Any] = {
            "prompts": [rollout.prompt or row["prompt"] for row, rollout in zip(rows, rollouts, strict=True)],
            "completions": [
                rollout.text if isinstance(row["prompt"], str) else rollout.messages
                for row, rollout in zip(rows, rollouts, strict=True)
            ],
            "completion_ids": [list(rollout.completion_ids) for rollout in rollouts],
            "tokenizer": self.tokenizer,
            "step": step,
        }
        hidden = passed.keys() & keywords.keys()
        if hidden:
            raise InputError(f"The column '{min(hidden)}' has the name of a keyword that rewards are given. Rename it.")
        finished = rollouts[0].policy_version
        optional: dict[str, Any] = {
            "trainer_state": TrainerState(finished, self.total_steps, finished / self.steps_per_epoch),
            "log_metric": logs.log_metric,
            "log_extra": partial(logs.log_extra, order),
            "completion_mask": [list(map(int, rollout.loss_mask)) for rollout in rollouts],
        }
        if self.has_agent:
            optional["agent_results"] = [rollout.environment for rollout in rollouts]
        elif self.has_environments or rollouts[0].environment is not None:
            optional["environments"] = [rollout.environment for rollout in rollouts]
        keywords = optional | keywords | passed
        _check_required(function, keywords, columns)
        given = {keyword: copied(keywords[keyword]) for keyword in function.accepted(keywords)}
        if any(rollout.images for rollout in rollouts) or any(files_in([group.example.row for group in groups])):
            given = opened(given)
        return partial(function.call, **given)


def reward_scorer(config: Config, tokenizer: Any, environments: Environments | None) -> Scorer:
    """Load the rewards that `config` names, to be summed with those that environments give."""
    return Scorer(config.rewards, config.reward_weights, tokenizer, config, environments, config.num_generations)


def _without_lost(groups: list[Group]) -> list[Group]:
    kept = [Group(group.example, [own for own in group.rollouts if not own.why_lost]) for group in groups]
    return [group for group in kept if group.rollouts]


def _check_required(function: Function, keywords: dict[str, Any], columns: list[str]) -> None:
    missing = [keyword for keyword in function.required() if keyword not in keywords]
    if not missing:
        return
    setting = {"environments": "environment_factory", "agent_results": "agent"}.get(missing[0])
    if setting:
        raise InputError(
            f"The function '{function.name}' needs `{missing[0]}`. Rewards get them when {setting} is set, and metrics "
            "never do."
        )
    raise InputError(
        f"The function '{function.name}' needs the column '{missing[0]}', which the data lacks. "
        f"Its columns are {', '.join(columns)}."
    )


def _rows_of(groups: list[Group]) -> str:
    locations = list(dict.fromkeys(group.example.location for group in groups))
    more = f" and {len(locations) - 8} more" if len(locations) > 8 else ""
    return ", ".join(locations[:8]) + more


def _as_scores(name: str, result: Any, count: int) -> list[Score]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if callable(values):
        raise RewardError(f"'{name}' returned a function. Name a factory as a mapping, with `name` and `args`.")
    if not isinstance(values, list | tuple):
        got = f"1 {type(values).__name__}, not a list,"
    elif len(values) != count:
        got = f"{len(values)} scores"
    else:
        try:
            if not any(isinstance(value, str | bytes) for value in values):
                return [None if value is None or isinstance(value, Unscored) else float(value) for value in values]
        except (TypeError, ValueError, OverflowError):
            pass
        got = f"{len(values)} values that are not all numbers ({values!r:.60})"
    raise RewardError(
        f"The function '{name}' returned {got} for {count} completions. Return a number or None for each."
    )


def _failures(result: Any, order: list[int]) -> dict[int, str]:
    """Map each index to the reason why a judge or a reward model gave no score there."""
    values = first_copies(result, order) if isinstance(result, list | tuple) else []
    return {index: value.failure for index, value in enumerate(values) if isinstance(value, Unscored)}
