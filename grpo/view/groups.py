"""The queries for a step's groups, for one group, for one held-out prompt, and for curves by slice."""

from collections import defaultdict

from grpo.data.slices import MAX_SLICES
from grpo.errors import InputError
from grpo.reporting.rollout_table import Record
from grpo.reporting.run_logs import Log
from grpo.view.store import Store, quoted


def nearby_steps(store: Store, step: int) -> tuple[int | None, int | None, int | None]:
    """Return the stored step that is nearest to this one, between the stored steps before and after it."""
    firsts = list(store.files)
    around = [first for first in firsts if first <= step][-2:] + [first for first in firsts if first > step][:2]
    steps = [row["step"] for row in store.query("SELECT DISTINCT step FROM rollouts ORDER BY step", around)]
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
    order = "greedy DESC, " * store.is_held_out + "reward DESC NULLS LAST, sample"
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
    return sorted(row["value"] for row in store.query(f"{sql} LIMIT {MAX_SLICES + 1}", store.spaced_steps()))


def slice_log(store: Store, column: str) -> Log:
    """Work out the keys that `group_metrics_by` would have logged for this column."""
    if column not in store.data_columns:
        return []
    if len(slice_values(store, column)) > MAX_SLICES:
        raise InputError(f"The column '{column}' has more than {MAX_SLICES} values. Choose one with a few.")
    scores = ["reward", *store.functions]
    sums = "".join(f"sum({quoted(name)}) AS s{n}, count({quoted(name)}) AS c{n}, " for n, name in enumerate(scores))
    means = "".join(f"sum(s{n}) / sum(c{n}) AS {quoted(name)}, " for n, name in enumerate(scores))
    rows = store.query(f"""
        SELECT step, slice, {means} avg(length) AS completion_length, avg(truncated) AS truncated,
            avg(is_flat::INTEGER) FILTER (size > 1) AS flat_groups
        FROM (
            SELECT step, {quoted(column)}::VARCHAR AS slice, {sums} avg(length) AS length, count(*) AS size,
                avg((finish_reason = 'length')::INTEGER) AS truncated,
                coalesce(min(reward) = max(reward), true) AS is_flat
            FROM rollouts WHERE {quoted(column)} IS NOT NULL {"AND NOT greedy" * store.is_held_out}
            GROUP BY 1, 2, "group"
        ) GROUP BY step, slice ORDER BY step
    """)
    lines = defaultdict[int, Record](dict)
    for row in rows:
        step, name = row.pop("step"), row.pop("slice")
        lines[step].update({f"{column}={name}/{key}": value for key, value in row.items()}, step=step)
    return list(lines.values())
