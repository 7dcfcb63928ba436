"""Load and call a user's tools and environments, as TRL defines them. They see messages, and never tokens."""

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from transformers.utils import get_json_schema

from grpo.config.shared import EpisodeConfig
from grpo.data.images import as_image_parts
from grpo.data.messages import is_message, map_texts, parts_of, text_of, well_formed
from grpo.errors import EpisodeError, InputError, first_line, suggest, user_traceback
from grpo.functions import Function, copied, load_function
from grpo.images.files import files_in, opened
from grpo.rollout.agents.agent import Agent
from grpo.rollout.plays import Play, in_lockstep
from grpo.rollout.watchdog import TimedOut
from grpo.rollout.workers import Call, Outcome, Workers
from grpo.runtime.world import World
from grpo.specs import Spec, is_tool_schema
from grpo.types import Example, Row

NOT_TOOLS = ("reset", "get_reward", "user_turn")
Content = str | list[dict[str, Any]]  # a message's content, which is a list of parts only if it holds an image
PoolKey = tuple[str | None, int]  # an environment's kind, and its number among those of that kind


@dataclass(eq=False)
class Environment:
    """The tools and the user's object that one episode interacts with."""

    thread: Hashable  # the key of the thread that runs its calls; None without an object, since any thread will then do
    instance: Any  # the user's object; None if there are only tools
    tools: dict[str, Callable[..., Any]]
    is_busy: bool = False  # a call has timed out and may still change the object, so the object is never reused
    is_held: bool = False  # an episode is using it, and goes on while later episodes start

    def bind(self, method: str, convert: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Call:
        """Return a call of the instance's method with these arguments, for the workers to run."""
        name = f"{type(self.instance).__name__}.{method}"
        return Call(self.thread, name, partial(getattr(self.instance, method), *args, **kwargs), convert)

    def has(self, method: str) -> bool:
        return callable(getattr(self.instance, method, None))


class Environments:
    """A pool with one environment for each concurrent episode. Later episodes reset and reuse them."""

    def __init__(self, settings: EpisodeConfig) -> None:
        self.settings = settings
        self.workers = Workers(settings.tool_workers, settings.tool_timeout)
        self.agent = None if settings.agent is None else Agent(settings)
        self._tools = [_load_tool(spec) for spec in settings.tools if not is_tool_schema(spec)]
        given = {spec["function"]["name"]: spec for spec in settings.tools if is_tool_schema(spec)}
        self._factories = _load_factories(settings)
        self._pool: dict[PoolKey, Environment] = {}
        kinds = list(dict.fromkeys([*self._factories, None]))
        first = dict(zip(kinds, self._free(kinds), strict=True))
        self._schemas = {
            kind: [given.get(name) or _schema(name, tool) for name, tool in environment.tools.items()]
            for kind, environment in first.items()
        }
        _refuse_schemas_without_a_function(given, [name for own in first.values() for name in own.tools])
        self.all_schemas = [schema for schemas in self._schemas.values() for schema in schemas]
        self.has_tools = bool(self.all_schemas)
        self.has_user_turns = any(environment.has("user_turn") for environment in first.values())
        rewarding = [environment.instance for environment in first.values() if environment.has("get_reward")]
        self.reward_names = list(dict.fromkeys(type(instance).__name__ for instance in rewarding))
        if self.agent:
            self.reward_names.append(self.agent.name)

    def describe(self) -> str:
        if self.agent:
            return f"the agent {self.agent.name}, {self.settings.tool_workers} rollouts at a time on each rank"
        names = dict.fromkeys(schema["function"]["name"] for schema in self.all_schemas)
        tools = f"the tools {', '.join(names)}" if names else "no tools"
        return f"{tools}, and a user who replies" if self.has_user_turns else tools

    def schemas(self, row: Row) -> list[dict[str, Any]]:
        """Return the tools that a row's episode is offered. A column `tools` with an empty list turns them off."""
        if isinstance(row.get("tools"), list) and not row["tools"]:
            return []
        return self._schemas[self._kind(row)]

    def take(self, examples: Sequence[Example]) -> list[Environment]:
        """Return a different environment for each example. The next call gives out the same, unless they are held."""
        return self._free([self._kind(example.row) for example in examples])

    def start(self, examples: Sequence[Example]) -> list[tuple[Environment, Example]]:
        """Take and reset an environment for each example, and return each with its result of `reset`."""
        environments = self.take(examples)
        resets = list(map(self.reset, environments, examples))
        observed = in_lockstep(resets, self.workers)
        return list(zip(environments, observed, strict=True))

    def reset(self, environment: Environment, example: Example) -> Play[Example]:
        """Return the example with `reset`'s observation added to its prompt."""
        if not environment.has("reset"):
            return example
        outcome = yield from self.ask(environment, self._reset_call(environment, example), example.location)
        return _with_observation(example, outcome.value)

    def call_tool(self, environment: Environment, tool_call: dict[str, Any]) -> Play[tuple[Content, bool]]:
        """Run one of the model's tool calls. Return the content of the reply, and whether it reports a failure."""
        function = partial(_call_tool, environment.tools, tool_call)
        outcome = yield Call(environment.thread, tool_call["name"], function, _as_content)
        if outcome.error is None:
            return outcome.value, False
        if isinstance(outcome.error, TimedOut):
            environment.is_busy = True
            return error_text(f"The tool did not answer within {self.workers.timeout:g} s."), True
        return error_text(str(outcome.error) or type(outcome.error).__name__), True

    def ask(self, environment: Environment, call: Call, location: str) -> Play[Outcome]:
        """Call a method that is not a tool, for the row at `location`. A failure raises, unless a tool timed out."""
        outcome = yield call
        if outcome.error and not environment.is_busy:
            raise self._failure(call, location, outcome.error)
        return outcome

    def _failure(self, call: Call, location: str, error: BaseException) -> EpisodeError:
        what = f"{call.name} on {location}" if location else call.name
        if isinstance(error, TimedOut):
            return EpisodeError(f"{what} did not return within tool_timeout ({self.workers.timeout:g} s). Raise that.")
        advice = "\nIt ran on a thread. Set tool_workers to 0 for the main one." if "thread" in str(error) else ""
        return EpisodeError(f"{what} failed:\n{user_traceback(error)}{advice}")

    def _kind(self, row: Row) -> str | None:
        if not self.settings.has_environment_kinds or row.get("environment") in (None, ""):
            return None
        kind = row["environment"]
        if not isinstance(kind, str) or kind not in self._factories:
            raise InputError(f"The column 'environment' must be one of {list(self._factories)}, not {kind!r:.60}.")
        return kind

    def _free(self, kinds: Sequence[str | None]) -> list[Environment]:
        """Return an environment of each of these kinds, and make those that the pool lacks."""

        def free_keys(kind: str | None) -> Iterator[PoolKey]:
            for number in count():
                key = kind, number
                if key not in self._pool or not self._pool[key].is_held:
                    yield key

        free = {kind: free_keys(kind) for kind in set(kinds)}
        keys = [next(free[kind]) for kind in kinds]
        missing = [key for key in keys if key not in self._pool or self._pool[key].is_busy]
        made = in_lockstep([self._make(kind) for kind, _ in missing], self.workers)
        self._pool.update(zip(missing, made, strict=True))
        return [self._pool[key] for key in keys]

    def _make(self, kind: str | None) -> Play[Environment]:
        if kind not in self._factories:
            return Environment(None, None, _by_name(self._tools))
        call = Call(object(), "environment_factory", self._factories[kind])  # a new key gets a thread of its own
        outcome = yield call
        if outcome.error:
            raise self._failure(call, "", outcome.error)
        environment = Environment(call.thread, outcome.value, _by_name(self._tools + _methods(outcome.value)))
        if not environment.has("reset"):
            raise InputError(f"environment_factory gave {outcome.value!r:.60}, which has no method reset(**row).")
        return environment

    def _reset_call(self, environment: Environment, example: Example) -> Call:
        reset = Function("reset", environment.instance.reset)
        columns = [name for name in example.row if name != "environment" or not self.settings.has_environment_kinds]
        row = {name: opened(copied(example.row[name])) for name in reset.accepted(columns)}
        return environment.bind("reset", _observation, **row)


def load_environments(settings: EpisodeConfig, world: World) -> Environments | None:
    """Make this rank's environments, or return None if episodes have one turn."""
    return world.together(lambda: Environments(settings) if settings.is_multi_turn else None)


def error_text(reason: str) -> str:
    return well_formed(str({"error": reason}))


def _load_tool(spec: Any) -> Function:
    function = load_function(spec)
    return Function(getattr(function.call, "__name__", function.name), function.call)


def _load_factories(settings: EpisodeConfig) -> dict[str | None, Callable[[], Any]]:
    """Return a factory for each value of the `environment` column, or one under None for all rows, or none."""
    setting = settings.environment_factory
    if setting is None:
        return {}
    by_kind = setting if settings.has_environment_kinds else {None: setting}
    specs = {kind: Spec.of(factory) for kind, factory in by_kind.items()}
    return {kind: partial(spec.load_callable(), **spec.arguments or {}) for kind, spec in specs.items()}


def _methods(instance: Any) -> list[Function]:
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]  # no property is evaluated
    return [Function(name, getattr(instance, name)) for name in names if name[0] != "_" and name not in NOT_TOOLS]


def _by_name(tools: Sequence[Function]) -> dict[str, Callable[..., Any]]:
    repeated = [name for name, times in Counter(tool.name for tool in tools).items() if times > 1]
    if repeated:
        raise InputError(f"Two tools have the name '{repeated[0]}'. Rename one.")
    return {tool.name: tool.call for tool in tools}


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' errors share no base class
        raise InputError(
            f"The tool '{name}' cannot be described to the model: {first_line(error)}\nA tool is a function with type "
            "hints, and a docstring that lists its parameters under `Args:`. Or give its JSON schema in `tools`. "
            "Begin the name of an environment's method with _ if it is no tool."
        ) from None


def _refuse_schemas_without_a_function(described: Iterable[str], tools: list[str]) -> None:
    for name in described:
        if name not in tools:
            raise InputError(f"tools has a schema for '{name}', and no function of that name.{suggest(name, tools)}")


def _call_tool(tools: Mapping[str, Callable[..., Any]], tool_call: dict[str, Any]) -> Any:
    if tool_call["name"] not in tools:
        raise ValueError(f"There is no tool '{tool_call['name']}'.{suggest(tool_call['name'], tools)}")
    return tools[tool_call["name"]](**copied(tool_call["arguments"]))


def _is_text_in_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message({"role": "user", "content": value})


def _as_content(result: Any) -> Content:
    parts = as_image_parts(result)
    if parts:
        return map_texts(well_formed, parts)
    return well_formed(text_of({"content": result}) if _is_text_in_parts(result) else str(result))


def _observation(value: Any) -> Content | None:
    if value is None:
        return None
    content = _as_content(value)
    if not (isinstance(content, list) or isinstance(value, str) or _is_text_in_parts(value)):
        raise TypeError(f"It must return text, an image or None, not {value!r:.80}.")
    return content


def _with_observation(example: Example, observation: Content | None) -> Example:
    if observation is None:
        return example
    *earlier, last = example.row["prompt"]
    content: Content
    if isinstance(observation, str) and not any(files_in(last)):
        content = text_of(last) + observation
    else:
        content = parts_of(last) + parts_of({"content": observation})
    return example.with_prompt([*earlier, last | {"content": content}])
