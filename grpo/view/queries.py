"""The queries behind the pages: searching the rollouts, a step's groups, and curves by slice."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import pyarrow as pa
from pydantic import Field

from grpo.config.checked import Checked
from grpo.data.slices import MAX_SLICES
from grpo.errors import InputError
from grpo.reporting.charts import Point
from grpo.reporting.logs import Log
from grpo.reporting.rollouts import Record
from grpo.view.store import Store, quoted
from grpo.view.texts import Within, sql_pattern, text_sql

PAGE_SIZE = 50
MAX_PAGE = 200
MAX_TEXT = 1000
PROBLEMS = {
    "truncated": "finish_reason = 'length'",
    "unscored": "reward IS NULL",
    "reward failed": "failures IS NOT NULL",
    "tool failed": "tool_failures > 0",
}
Count = Annotated[int, Field(ge=0)]
Condition = tuple[str, dict[str, Any]]  # SQL, and its parameters


class Filter(Checked):
    """The fields of the search form."""

    text: str | None = Field(default=None, max_length=MAX_TEXT)
    within: Within = "completion"
    whole_words: bool = False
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


def slice_sql(store: Store, column: str) -> str:
    """Return the SQL for a column's value as text, spelt as `slice_of` spells it in the logs."""
    name = quoted(column)
    kind = store.types[column]
    if kind == pa.bool_():
        return f"CASE {name} WHEN true THEN 'True' WHEN false THEN 'False' END"
    if kind == pa.float64():
        return rf"regexp_replace({name}::VARCHAR, '\.0$', '')"
    if kind == pa.int64():
        return f"{name}::VARCHAR"
    return rf"nullif(trim(regexp_replace({name}::VARCHAR, '[\s\pZ]+', ' ', 'g')), '')"


def slice_condition(store: Store, column: str | None, value: str | None) -> Condition:
    """Select the rollouts that have the value in this column, or else in any column of the data."""
    if value is None:
        return "true", {}
    tests = ["false"]
    parameters = {}
    for index, name in enumerate([one_of(column, store.data_columns)] if column else store.data_columns):
        tests.append(f"{slice_sql(store, name)} = $value{index}")
        parameters[f"value{index}"] = _spelt_as(store.types[name], " ".join(value.split()))
    return f"({' OR '.join(tests)})", parameters


def _spelt_as(kind: pa.DataType, typed: str) -> str:
    if kind == pa.bool_():
        return typed.capitalize()
    return typed.removesuffix(".0") if kind in (pa.float64(), pa.int64()) else typed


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
        sql += f" AND regexp_matches({text_sql(store, asked.within)}, $text)"
        parameters["text"] = sql_pattern(asked.text, whole_words=asked.whole_words)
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
    texts = ", ".join(f'{text_sql(store, within)} AS "#{within}"' for within in get_args(Within))
    sql = f"""SELECT {columns}, {texts} FROM (
        SELECT *, list_position($keys, [step, "group", sample, {greedy}::BIGINT]) AS "#place" FROM rollouts
    ) WHERE "#place" IS NOT NULL ORDER BY "#place"
    """
    return store.query(sql, steps=[key[0] for key in keys], keys=keys)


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
    """Summarise each group of a step, with a held-out prompt's greedy rollout apart. The widest ranges come first."""
    greedy = "greedy" if store.is_held_out else "false"
    sampled = f"FILTER (NOT {greedy})"
    sql = f"""
        SELECT "group", first(prompt) AS prompt, first({store.or_null("prompt_images")}) AS prompt_images,
            first({slice_sql(store, column) if column else "NULL"}) AS slice,
            avg(reward) {sampled} AS mean, count(reward) {sampled} AS scored, avg(length) {sampled} AS length,
            min(reward) {sampled} AS lowest, max(reward) {sampled} AS highest, avg(reward) FILTER ({greedy}) AS greedy
        FROM rollouts WHERE step = $step GROUP BY "group"
        ORDER BY max(reward) {sampled} - min(reward) {sampled} DESC NULLS LAST, "group"
    """
    return store.query(sql, [step], step=step)


def group_rollouts(store: Store, step: int, group: int) -> list[Record]:
    order = "reward DESC NULLS LAST, sample"
    if store.is_held_out:
        order = f"greedy DESC, {order}"
    sql = f"""SELECT * FROM rollouts WHERE step = $step AND "group" = $number ORDER BY {order}"""
    return store.query(sql, [step], step=step, number=group)


def slice_values(store: Store, column: str) -> list[str]:
    """Return a column's values in a sample of the files, up to one more than a chart can take."""
    value = slice_sql(store, column)
    sql = f"SELECT DISTINCT {value} AS value FROM rollouts WHERE {value} IS NOT NULL"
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
            SELECT step, {slice_sql(store, column)} AS slice, {sums} avg(length) AS length, count(*) AS size,
                avg((finish_reason = 'length')::INTEGER) AS truncated,
                coalesce(min(reward) = max(reward), true) AS is_flat
            FROM rollouts WHERE {quoted(column)} IS NOT NULL {only_sampled}
            GROUP BY 1, 2, "group"
        ) WHERE slice IS NOT NULL GROUP BY step, slice ORDER BY step
    """)
    lines = defaultdict[int, Record](dict)
    for row in rows:
        step = row.pop("step")
        name = row.pop("slice")
        lines[step].update({f"{column}={name}/{key}": value for key, value in row.items()}, step=step)
    return list(lines.values())
