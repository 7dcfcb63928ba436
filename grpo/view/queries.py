"""The queries behind the pages: searching the rollouts, a step's groups, a held-out prompt, and curves by slice."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from grpo.config.checked import Checked
from grpo.data.slices import MAX_SLICES
from grpo.errors import InputError
from grpo.reporting.charts import Point
from grpo.reporting.logs import Log
from grpo.reporting.rollouts import Record
from grpo.view.store import Store, quoted

PAGE_SIZE = 50
MAX_PAGE = 200
MAX_TEXT = 1000
PROBLEMS = {
    "truncated": "finish_reason = 'length'",
    "unscored": "reward IS NULL",
    "reward failed": "failures IS NOT NULL",
    "tool failed": "tool_failures > 0",
}
TEXT_KEYS = ("reasoning_content", "content", "tool_calls")  # of a message
# The names that a query makes up start with _ or #, so that they are not taken for a column of the data.
_IN_TURN = " OR ".join(f"regexp_matches(_turn.{key}, $text)" for key in TEXT_KEYS)
HOLDS_TEXT = {
    "prompt": f"(regexp_matches(prompt, $text) OR len(list_filter(prompt_messages, lambda _turn: {_IN_TURN})) > 0)",
    "completion": f"len(list_filter(messages, lambda _turn: {_IN_TURN})) > 0",
}
Count = Annotated[int, Field(ge=0)]
Condition = tuple[str, dict[str, Any]]  # SQL, and its parameters


class Filter(Checked):
    """The fields of the search form."""

    text: str | None = Field(default=None, max_length=MAX_TEXT)
    within: Literal["completion", "prompt"] = "completion"
    column: str | None = None
    value: str | None = None
    problem: str | None = None
    first_step: Count | None = None
    last_step: Count | None = None
    figure: str = "reward"  # the column that `low` and `high` bound
    low: float | None = None
    high: float | None = None
    sort: str = "step"
    order: Literal["highest", "lowest"] = "highest"
    page: int = Field(default=1, ge=1, le=MAX_PAGE)


@dataclass(frozen=True)
class Found:
    rollouts: list[Record]  # one page of them
    count: int
    total: int
    shares: list[Point]  # for each step, the share of that step's rollouts that match


def figures(store: Store) -> list[str]:
    """Return the columns of numbers that can be bounded and sorted by."""
    names = ["reward", "advantage", "length", *store.functions]
    if "turns" in store.columns:
        names.append("turns")
    return names


def problems(store: Store) -> list[str]:
    return [name for name, sql in PROBLEMS.items() if sql.split()[0] in store.columns]


def one_of(name: str, allowed: list[str]) -> str:
    if name not in allowed:
        raise InputError(f"These rollouts have no '{name}'. Choose one of: {', '.join(allowed) or 'nothing'}.")
    return name


def slice_condition(store: Store, column: str | None, value: str | None) -> Condition:
    if not column or value is None:
        return "true", {}
    return f"{quoted(one_of(column, store.data_columns))}::VARCHAR = $value", {"value": value}


def literal_pattern(text: str) -> str:
    """Return a regular expression that matches this text, in any letter case."""
    return "(?i)" + re.sub(r"[^\w\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)


def search(store: Store, asked: Filter) -> Found:
    """Scan the rollouts once for the matches' keys, and then read only the page's rollouts whole."""
    scope, scope_parameters = _scope(store, asked)
    matches, match_parameters = _matches(store, asked)
    key = quoted(one_of(asked.sort, ["step", *figures(store)]))
    sign = "-" if asked.order == "highest" else ""
    greedy = "greedy" if store.is_held_out else "false"
    rows = store.query(
        f""", tested AS MATERIALIZED (
            SELECT step, "group", sample, {greedy} AS greedy, {sign}{key} AS key, {matches} AS matches
            FROM rollouts WHERE {scope}
        )
        SELECT step, count(*) AS total, count_if(matches) AS count, NULL AS found FROM tested GROUP BY step
        UNION ALL (
            SELECT step, NULL, NULL, [step, "group", sample, greedy::BIGINT] FROM tested WHERE matches
            ORDER BY key NULLS LAST, step, "group", greedy DESC, sample LIMIT {PAGE_SIZE} OFFSET $offset
        )""",
        offset=(asked.page - 1) * PAGE_SIZE,
        **scope_parameters | match_parameters,
    )
    steps = sorted((row for row in rows if not row["found"]), key=lambda row: row["step"])
    count = sum(row["count"] or 0 for row in steps)
    total = sum(row["total"] for row in steps)
    shares = [(row["step"], (row["count"] or 0) / row["total"]) for row in steps]
    keys = [row["found"] for row in rows if row["found"]]
    return Found(_read_whole(store, keys, greedy), count, total, shares)


def _scope(store: Store, asked: Filter) -> Condition:
    """Select the rollouts that the matches are a share of."""
    in_slice, parameters = slice_condition(store, asked.column, asked.value)
    in_steps, bounds = _given(asked, {"first_step": "step >= $first_step", "last_step": "step <= $last_step"})
    return f"{in_slice} AND {in_steps}", parameters | bounds


def _matches(store: Store, asked: Filter) -> Condition:
    figure = quoted(one_of(asked.figure, figures(store)))
    sql, parameters = _given(asked, {"low": f"{figure} >= $low", "high": f"{figure} <= $high"})
    if asked.problem:
        sql += f" AND {PROBLEMS[one_of(asked.problem, problems(store))]}"
    if asked.text:
        sql += f" AND {HOLDS_TEXT[asked.within]}"
        parameters["text"] = literal_pattern(asked.text)
    return sql, parameters


def _given(asked: Filter, tests: dict[str, str]) -> Condition:
    """Join the tests of those fields of the form that are filled in."""
    parameters = asked.model_dump(include=set(tests), exclude_none=True)
    conditions = [tests[name] for name in parameters]
    return " AND ".join(["true", *conditions]), parameters


def _read_whole(store: Store, keys: list[list[int]], greedy: str) -> list[Record]:
    columns = ", ".join(
        quoted(name) for name in store.columns if name not in ("completion_ids", "completion_mask", "logprobs")
    )
    sql = f"""SELECT {columns} FROM (
        SELECT *, list_position($keys, [step, "group", sample, {greedy}::BIGINT]) AS "#place" FROM rollouts
    ) WHERE "#place" IS NOT NULL ORDER BY "#place"
    """
    return store.query(sql, steps=[key[0] for key in keys], keys=keys)


def excerpt(rollout: Record, text: str | None, size: int = 300) -> tuple[str, str, str]:
    """Return a part of the rollout's turns, as the text before the first match, the match, and the text after it."""
    whole = "\n".join(message[key] for message in rollout["messages"] for key in TEXT_KEYS if message[key])
    match = re.search(re.escape(text), whole, re.IGNORECASE) if text else None
    start, end = match.span() if match else (0, 0)
    first = max(0, start - size // 2)
    last = first + size
    opening = "…" if first > 0 else ""
    closing = "…" if len(whole) > last else ""
    return opening + whole[first:start], whole[start:end], whole[end:last] + closing


def nearby_steps(store: Store, step: int) -> tuple[int | None, int | None, int | None]:
    """Return three stored steps: the one nearest to `step` in the middle, with its neighbours or None."""
    earlier_files = [first for first in store.files if first <= step]
    later_files = [first for first in store.files if first > step]
    rows = store.query("SELECT DISTINCT step FROM rollouts ORDER BY step", earlier_files[-2:] + later_files[:2])
    steps = [row["step"] for row in rows]
    if not steps:
        return None, None, None
    index = min(range(len(steps)), key=lambda index: abs(steps[index] - step))
    before, nearest, after = [None, *steps, None][index : index + 3]
    return before, nearest, after


def groups_of_step(store: Store, step: int, column: str | None) -> list[Record]:
    """Summarise each group of a step. Those with the widest range of rewards, which teach the most, come first."""
    images = "prompt_images" if "prompt_images" in store.columns else "NULL"
    sql = f"""
        SELECT "group", first(prompt) AS prompt, first({images}) AS prompt_images,
            first({quoted(column) if column else "NULL"}) AS slice,
            avg(reward) AS mean, min(reward) AS lowest, max(reward) AS highest, avg(length) AS length
        FROM rollouts WHERE step = $step GROUP BY "group"
        ORDER BY max(reward) - min(reward) DESC NULLS LAST, "group"
    """
    return store.query(sql, [step], step=step)


def group_rollouts(store: Store, step: int, group: int) -> list[Record]:
    order = "reward DESC NULLS LAST, sample"
    if store.is_held_out:
        order = f"greedy DESC, {order}"
    sql = f"""SELECT * FROM rollouts WHERE step = $step AND "group" = $number ORDER BY {order}"""
    return store.query(sql, [step], step=step, number=group)


def follow(store: Store, rollout: Record) -> dict[int, list[Record]]:
    """Return a held-out prompt's rollouts by step, the greedy one first. The given rollout may be another run's."""
    sql = """SELECT * FROM rollouts WHERE prompt = $prompt
        QUALIFY "group" = arg_min("group", ("row" != $location, "group")) OVER (PARTITION BY step)
        ORDER BY step, greedy DESC, sample"""
    by_step = defaultdict[int, list[Record]](list)
    for own in store.query(sql, prompt=rollout["prompt"], location=rollout["row"]):
        by_step[own["step"]].append(own)
    return by_step


def slice_values(store: Store, column: str) -> list[str]:
    """Return a column's values in a sample of the files, up to one more than a chart can take."""
    sql = f"SELECT DISTINCT {quoted(column)}::VARCHAR AS value FROM rollouts WHERE {quoted(column)} IS NOT NULL"
    rows = store.query(f"{sql} LIMIT {MAX_SLICES + 1}", store.spaced_steps())
    return sorted(row["value"] for row in rows)


def slice_log(store: Store, column: str) -> Log:
    """Work out the keys that `group_metrics_by` would have logged for this column."""
    if column not in store.data_columns:
        return []
    if len(slice_values(store, column)) > MAX_SLICES:
        raise InputError(f"The column '{column}' has more than {MAX_SLICES} values. Choose one with a few.")
    scores = ["reward", *store.functions]
    sums = "".join(f"sum({quoted(name)}) AS s{n}, count({quoted(name)}) AS c{n}, " for n, name in enumerate(scores))
    means = "".join(f"sum(s{n}) / sum(c{n}) AS {quoted(name)}, " for n, name in enumerate(scores))
    only_sampled = "AND NOT greedy" if store.is_held_out else ""
    rows = store.query(f"""
        SELECT step, slice, {means} avg(length) AS completion_length, avg(truncated) AS truncated,
            avg(is_flat::INTEGER) FILTER (size > 1) AS flat_groups
        FROM (
            SELECT step, {quoted(column)}::VARCHAR AS slice, {sums} avg(length) AS length, count(*) AS size,
                avg((finish_reason = 'length')::INTEGER) AS truncated,
                coalesce(min(reward) = max(reward), true) AS is_flat
            FROM rollouts WHERE {quoted(column)} IS NOT NULL {only_sampled}
            GROUP BY 1, 2, "group"
        ) GROUP BY step, slice ORDER BY step
    """)
    lines = defaultdict[int, Record](dict)
    for row in rows:
        step = row.pop("step")
        name = row.pop("slice")
        lines[step].update({f"{column}={name}/{key}": value for key, value in row.items()}, step=step)
    return list(lines.values())
