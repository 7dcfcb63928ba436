"""Find a held-out prompt in other evaluations and in other runs, and compare two evaluations prompt by prompt."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from grpo.reporting.rollouts import Record
from grpo.view.queries import slice_sql
from grpo.view.store import Store, quoted
from grpo.view.visit import Run

NOT_CONTENT = ("eval_set", "image", "images")  # an image counts by its pixels, and not by the name of its file


def identities(first: Run, second: Run) -> list[str]:
    """Return the SQL, for each of two runs, of a number that is equal for the same held-out row.

    Within one run, that is the row's place. Across runs, it is the prompt, its images, and the data's columns that
    both have. The samples in a log lack most of that, so they must also have the same place in their data.
    """
    stores = [first.store(held_out=True), second.store(held_out=True)]
    place = """regexp_replace("row", '.*/', '')"""
    if first is second:
        return [f'hash({place}, "group")'] * 2
    shared = set(stores[0].data_columns) & set(stores[1].data_columns)
    columns = sorted(name for name in shared if name not in NOT_CONTENT and not name.startswith("extras/"))
    messages = "prompt_messages"
    if first.logs.settings.get("system_prompt") != second.logs.settings.get("system_prompt"):
        messages = "list_filter(prompt_messages, lambda _turn: _turn.role != 'system')"

    def identity(store: Store) -> str:
        parts = ["prompt", f"nullif({store.or_null('prompt_images')}::VARCHAR, '[]')"]
        if stores[0].samples or stores[1].samples:
            parts.append(place)
        else:
            parts += [f"{messages}::VARCHAR", *(slice_sql(store, name) for name in columns)]
        return f"hash([{', '.join(parts)}])"

    return list(map(identity, stores))


def follow(run: Run, rollout: Record, other: Run) -> dict[int, list[Record]]:
    """Return the other run's rollouts of the prompt of one of `run`'s rollouts, by step, the greedy one first."""
    own_sql, other_sql = identities(run, other)
    sql = f"""SELECT {own_sql} AS identity FROM rollouts WHERE step = $step AND "group" = $number AND greedy"""
    [own] = run.store(held_out=True).query(sql, [rollout["step"]], step=rollout["step"], number=rollout["group"])
    return _history(other.store(held_out=True), other_sql, own["identity"], rollout["row"])


def _history(store: Store, identity_sql: str, identity: int, location: str) -> dict[int, list[Record]]:
    """Of several rows with this content, follow the one at `location`, or else the first."""
    sql = f"""SELECT * FROM rollouts WHERE (step, "group") IN (
            SELECT (step, arg_min("group", ("row" != $location, "group"))) FROM rollouts
            WHERE greedy AND {identity_sql} = $identity GROUP BY step
        ) ORDER BY step, greedy DESC, sample"""
    by_step = defaultdict[int, list[Record]](list)
    for own in store.query(sql, identity=identity, location=location):
        by_step[own["step"]].append(own)
    return by_step


class Evaluation(NamedTuple):
    run: Run
    step: int
    has_sampled: bool  # the samples in a log are only the greedy ones


def evaluations(run: Run) -> list[Evaluation]:
    sql = "SELECT step, bool_or(NOT greedy) AS has_sampled FROM rollouts GROUP BY step ORDER BY step"
    return [Evaluation(run, **row) for row in run.store(held_out=True).query(sql)]


class Pair(NamedTuple):
    """One prompt in two evaluations."""

    first: Record
    second: Record

    @property
    def difference(self) -> float:
        return self.second["score"] - self.first["score"]


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    left_out: int  # the prompts that lack a stored score in either evaluation
    shares_prompts: bool


def compare(first: Evaluation, second: Evaluation, score: str, *, greedy: bool) -> Comparison:
    sides = zip((first, second), identities(first.run, second.run), strict=True)
    before, after = (_scores(evaluation, identity, score, greedy) for evaluation, identity in sides)
    pairs = [Pair(before[key], after[key]) for key in before if key in after]
    pairs = [pair for pair in pairs if all(side["score"] is not None for side in pair)]
    return Comparison(pairs, len(before | after) - len(pairs), bool(before.keys() & after.keys()))


def _scores(evaluation: Evaluation, identity: str, score: str, greedy: bool) -> dict[tuple[int, int], Record]:
    """Return each prompt's mean score, by its identity and the number of equal rows up to it."""
    store = evaluation.run.store(held_out=True)
    sql = f"""SELECT "group", first({identity}) FILTER (greedy) AS identity, first(prompt) AS prompt,
            first({store.or_null("prompt_images")}) AS prompt_images,
            avg({quoted(score)}) FILTER (greedy = $is_greedy) AS score
        FROM rollouts WHERE step = $step GROUP BY "group" ORDER BY "group" """
    seen = Counter[int]()
    scores = {}
    for row in store.query(sql, [evaluation.step], step=evaluation.step, is_greedy=greedy):
        seen[row["identity"]] += 1
        scores[row["identity"], seen[row["identity"]]] = row
    return scores
