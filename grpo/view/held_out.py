"""Find a held-out prompt in other evaluations and in other runs, and compare two evaluations prompt by prompt."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from grpo.reporting.rollouts import Record
from grpo.view.queries import slice_sql
from grpo.view.store import Store, quoted

NOT_CONTENT = ("eval_set", "image", "images")  # an image counts by its pixels, and not by the name of its file


def identities(stores: list[Store]) -> list[str]:
    """Return the SQL, for each store, of a number that is equal for rows with the same content.

    The content is the prompt, its images, and the data's columns that all stores have. The samples in a log lack
    most of that, so they must also have the same place in their data.
    """
    filled = [store for store in stores if store.files]
    has_samples = any(store.samples for store in filled)
    shared = set.intersection(*(set(store.data_columns) for store in filled)) if filled else set()
    columns = sorted(name for name in shared if name not in NOT_CONTENT and not name.startswith("extras/"))

    def identity(store: Store) -> str:
        images = f"nullif({store.or_null('prompt_images')}::VARCHAR, '[]')"
        content = ["prompt_messages::VARCHAR", *(slice_sql(store, name) for name in columns)]
        place = ["""regexp_replace("row", '.*/', '')"""]
        return f"hash([{', '.join(['prompt', images, *(place if has_samples else content)])}])"

    return [identity(store) if store.files else "NULL" for store in stores]


def follow(stores: list[Store], index: int, rollout: Record) -> list[dict[int, list[Record]]]:
    """Return each store's rollouts of a prompt by step, the greedy one first. `rollout` is from the store `index`."""
    sqls = identities(stores)
    place = """step = $step AND "group" = $number ORDER BY greedy DESC LIMIT 1"""
    sql = f"SELECT {sqls[index]} AS identity FROM rollouts WHERE {place}"
    [own] = stores[index].query(sql, [rollout["step"]], step=rollout["step"], number=rollout["group"])
    return [_history(store, sql, own["identity"], rollout["row"]) for store, sql in zip(stores, sqls, strict=True)]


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
    run: int
    store: Store
    step: int
    has_sampled: bool  # the samples in a log are only the greedy ones


def evaluations(run: int, store: Store) -> list[Evaluation]:
    rows = store.query("SELECT step, bool_or(NOT greedy) AS has_sampled FROM rollouts GROUP BY step ORDER BY step")
    return [Evaluation(run, store, **row) for row in rows]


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
    left_out: int  # the prompts that only one of the evaluations has scored


def compare(first: Evaluation, second: Evaluation, score: str, *, greedy: bool) -> Comparison:
    sides = zip((first, second), identities([first.store, second.store]), strict=True)
    before, after = (_scores(evaluation, identity, score, greedy) for evaluation, identity in sides)
    pairs = [Pair(before[key], after[key]) for key in before if key in after]
    pairs = [pair for pair in pairs if all(side["score"] is not None for side in pair)]
    return Comparison(pairs, len(before | after) - len(pairs))


def _scores(evaluation: Evaluation, identity: str, score: str, greedy: bool) -> dict[tuple[int, int], Record]:
    """Return each prompt's mean score, by its identity and the number of equal rows up to it."""
    store = evaluation.store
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
