"""Three plain rules that point to what a reward may be paying for by mistake. suspects.html states each of them.

The rules read a sample of whole groups from all over the run, and compare rollouts only within a group, as GRPO does.
Splitting text into phrases is slow, so a smaller sample proposes the phrases, and the database looks for those.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from grpo.reporting.charts import Point
from grpo.reporting.rollouts import Record
from grpo.view.queries import Condition
from grpo.view.store import Store, quoted
from grpo.view.texts import HAN, sql_pattern, text_sql

MAX_ROLLOUTS = 20_000  # in the sample
MAX_TOKENS = 30_000_000  # in the sample
SPLIT_TOKENS = 1_000_000  # in the smaller sample, which is split into phrases
MAX_PROPOSED = 40
MAX_LISTED = 6
STRONG_CORRELATION = 0.5
MIN_RISE = 0.15
MIN_Z = 3.0
MIN_GROUPS = 8
BLOCK = 128  # the number of rollouts over which a phrase's share is measured
WORD = re.compile(rf"[{HAN}]|[^\W{HAN}]+|[^\w\s]")


class Disagreement(NamedTuple):
    functions: tuple[str, str]
    opposed: int  # the groups in which the two functions rank the rollouts in opposite orders
    varied: int  # the groups in which both vary
    examples: list[Record]  # a rollout from each of the latest such groups


class LengthEffect(NamedTuple):
    score: str
    correlation: float


class Phrase(NamedTuple):
    text: str
    first_share: float
    peak_share: float
    take_off: int  # the step from which the phrase spreads
    gain: float  # in reward, over rollouts of the same group that lack the phrase
    payer: str  # the function that pays most for the phrase
    shares: list[Point]


class _Candidate(NamedTuple):
    """A phrase that both spreads and is paid for."""

    correlation: float  # with the reward, within groups
    text: str
    has: np.ndarray  # for each rollout, 1 if it holds the phrase
    shares: np.ndarray  # for each block of rollouts


@dataclass
class Sample:
    rollouts: list[Record]  # in order of step and group
    weights: dict[str, float]  # by column
    phrases: list[str]  # each rollout's `holds` says which of these it has

    def __post_init__(self) -> None:
        keys = [(rollout["step"], rollout["group"]) for rollout in self.rollouts]
        self.groups = np.cumsum([False, *(key != later for key, later in pairwise(keys))])
        self.steps = np.array([step for step, _ in keys])

    def column(self, name: str) -> np.ndarray:
        return np.array([rollout[name] for rollout in self.rollouts], dtype=float) * self.weights.get(name, 1.0)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the values within each group."""
        return np.bincount(self.groups, values)

    def varied_groups(self, first: str, second: str) -> int:
        """Count the groups in which both columns vary."""
        if not self.rollouts:
            return 0
        one, other = self.centred(self.column(first), self.column(second))
        return int(np.count_nonzero(self.sums(one**2) * self.sums(other**2)))

    def centred(self, first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
        """Subtract each group's mean from both columns. A rollout that lacks either value is left out, as a 0."""
        known = np.isfinite(first) & np.isfinite(second)
        counts = np.maximum(self.sums(known), 1)
        both = (np.where(known, values, 0) for values in (first, second))
        return [np.round(known * (values - (self.sums(values) / counts)[self.groups]), 12) for values in both]


def take_sample(store: Store, weights: dict[str, float], column: str | None, scope: Condition) -> Sample:
    """Sample whole groups. `column` holds each group's task, if the run has several."""
    in_scope, parameters = scope
    steps = store.spaced_steps()
    sql = f"SELECT count(*) AS count, coalesce(sum(length), 0) AS tokens FROM rollouts WHERE {in_scope}"
    [size] = store.query(sql, steps, **parameters) or [{"count": 0, "tokens": 0}]
    phrases = _proposed_phrases(store, scope, size["count"], size["tokens"])
    every = math.ceil(max(1, size["count"] / MAX_ROLLOUTS, size["tokens"] / MAX_TOKENS))
    tests = (f"contains(text, $phrases[{n}]) AND regexp_matches(text, $pattern{n})" for n in range(1, len(phrases) + 1))
    sql = f""", sampled AS MATERIALIZED (
            SELECT step, "group", sample, length, {", ".join(map(quoted, ["reward", *store.functions]))},
                {quoted(column) if column else "NULL"}::VARCHAR AS task, {_own_text(store) if phrases else "''"} AS text
            FROM rollouts WHERE {in_scope} AND hash(step, "group") % {every} = 0
        ) SELECT * EXCLUDE (text), [{", ".join(tests)}] AS holds FROM sampled ORDER BY step, "group", sample"""
    patterns = {f"pattern{n}": sql_pattern(phrase, whole_words=True) for n, phrase in enumerate(phrases, 1)}
    if phrases:
        parameters = parameters | patterns | {"phrases": phrases}
    rollouts = store.query(sql, steps, **parameters)
    by_column = {f"rewards/{name}": weight for name, weight in weights.items()}
    return Sample(rollouts, by_column, phrases)


def _proposed_phrases(store: Store, scope: Condition, count: int, tokens: int) -> list[str]:
    """Return the phrases whose share rose most, from the run's first rollouts to a later part of it."""
    block = min(BLOCK, count // 4, max(3 * MIN_GROUPS, SPLIT_TOKENS * count // (5 * tokens + 1)))
    if block < MIN_GROUPS:
        return []
    in_scope, parameters = scope
    steps = store.spaced_steps()
    select = f"SELECT {_own_text(store)} AS text FROM rollouts WHERE {in_scope}"
    first = store.query(f'{select} ORDER BY step, "group", sample LIMIT {block}', steps, **parameters)
    is_taken = f'hash(step, "group", sample) % {count // (4 * block)} = 0'
    later = store.query(f'{select} AND {is_taken} ORDER BY step, "group", sample', steps, **parameters)
    before = _count_phrases(first)
    rises = Counter[str]()  # `|=` keeps each phrase's largest rise
    for end in range(len(later), 0, -block):
        rises |= _count_phrases(later[max(0, end - block) : end]) - before
    return sorted(rises, key=lambda phrase: (-rises[phrase], phrase))[:MAX_PROPOSED]


def _count_phrases(rollouts: list[Record]) -> Counter[str]:
    """Count the rollouts that hold each phrase of one or two words."""
    counts = Counter[str]()
    for rollout in rollouts:
        text = rollout["text"] or ""
        spans = [match.span() for match in WORD.finditer(text)]
        pairs = {text[first[0] : second[1]] for first, second in pairwise(spans)}
        counts.update(pairs.union(text[start:end] for start, end in spans))
    return counts


def _own_text(store: Store) -> str:
    return f"lower({text_sql(store, 'completion')})"


def can_tell(sample: Sample, functions: list[str]) -> dict[str, bool]:
    """Return, for each rule, whether the sample is large enough for it to mean something if it finds nothing."""
    has_course = len(sample.rollouts) >= 4 * MIN_GROUPS and len(set(sample.steps)) > 1
    return {
        "phrases": has_course and sample.varied_groups("reward", "reward") > MIN_Z**2,
        "lengths": sample.varied_groups("reward", "length") >= MIN_GROUPS,
        "disagreements": any(sample.varied_groups(*pair) >= MIN_GROUPS for pair in combinations(functions, 2)),
    }


def disagreements(sample: Sample, functions: list[str]) -> list[Disagreement]:
    columns = {name: sample.column(name) for name in functions}
    found = []
    for pair in combinations(functions, 2):
        first, second = sample.centred(columns[pair[0]], columns[pair[1]])
        spread = np.sqrt(sample.sums(first**2) * sample.sums(second**2))
        opposed = np.flatnonzero((spread > 0) & (sample.sums(first * second) <= -STRONG_CORRELATION * spread))
        if len(opposed):
            latest = opposed[::-1][:3]
            examples = [sample.rollouts[index] for index in np.searchsorted(sample.groups, latest)]
            found.append(Disagreement(pair, len(opposed), int(np.count_nonzero(spread)), examples))
    return sorted(found, key=lambda pair: -(pair.opposed**2) / pair.varied)[:MAX_LISTED]


def length_effects(sample: Sample, functions: list[str]) -> list[LengthEffect]:
    scores = ["reward", *functions] if len(functions) > 1 else ["reward"]
    found = []
    for name in scores:
        if sample.varied_groups(name, "length") >= MIN_GROUPS:
            score, length = sample.centred(sample.column(name), sample.column("length"))
            found.append(LengthEffect(name, _correlation(score, length)))
    return [effect for effect in found if abs(effect.correlation) >= STRONG_CORRELATION]


def rising_phrases(sample: Sample, functions: list[str]) -> list[Phrase]:
    """Return the phrases of one or two words that spread, the best paid first. Near-duplicates are left out."""
    candidates = _spreading_and_paid(sample)
    candidates.sort(key=lambda candidate: (-round(candidate.correlation, 2), len(candidate.text)))
    listed: list[_Candidate] = []
    for candidate in candidates:
        if len(listed) < MAX_LISTED and not any(_repeats(candidate, other) for other in listed):
            listed.append(candidate)
    return [_describe(sample, candidate, functions) for candidate in listed]


def _spreading_and_paid(sample: Sample) -> list[_Candidate]:
    """Return the proposed phrases whose share rises, and whose rollouts earn more, both beyond chance."""
    size = len(sample.rollouts)
    block = min(BLOCK, size // 4)
    if block < MIN_GROUPS:
        return []
    reward = sample.column("reward")
    _, tasks = np.unique([str(rollout["task"]) for rollout in sample.rollouts], return_inverse=True)
    holds = np.array([rollout["holds"] for rollout in sample.rollouts], dtype=bool).astype(float)

    def by_block(values: np.ndarray) -> np.ndarray:
        return values[: size - size % block].reshape(-1, block).mean(1)

    candidates = []
    for text, has in zip(sample.phrases, holds.T, strict=True):
        shares = by_block(has)
        # A phrase of one task also spreads when that task's share does, so each task's own mean is taken off.
        task_means = np.bincount(tasks, has) / np.bincount(tasks)
        adjusted = by_block(has - task_means[tasks])
        rise = adjusted.max() - adjusted[0]
        mean = (shares.max() + shares[0]) / 2
        if rise < max(MIN_RISE, MIN_Z * math.sqrt(2 * mean * (1 - mean) / block)):
            continue
        centred_has, centred_reward = sample.centred(has, reward)
        products = sample.sums(centred_has * centred_reward)
        if products.sum() > MIN_Z * np.linalg.norm(products):  # each group counts as one observation
            candidates.append(_Candidate(_correlation(centred_has, centred_reward), text, has, shares))
    return candidates


def _repeats(candidate: _Candidate, listed: _Candidate) -> bool:
    """Return whether a candidate holds a listed phrase as a word, or is found in nearly the same rollouts."""
    is_longer_form = listed.text in WORD.findall(candidate.text)
    return is_longer_form or (candidate.has != listed.has).sum() <= 0.1 * candidate.has.sum()


def _describe(sample: Sample, candidate: _Candidate, functions: list[str]) -> Phrase:
    first_share = candidate.shares[0]
    peak_share = candidate.shares.max()
    return Phrase(
        text=candidate.text,
        first_share=first_share,
        peak_share=peak_share,
        take_off=_take_off(sample.steps, candidate.has, first_share, peak_share),
        gain=_gain(sample, candidate.has, "reward"),
        payer=max(functions, key=lambda name: _gain(sample, candidate.has, name)),
        shares=_shares_by_step(sample.steps, candidate.has),
    )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second)))


def _gain(sample: Sample, has: np.ndarray, name: str) -> float:
    """Return the slope of the score on having the phrase, within groups."""
    has, score = sample.centred(has, sample.column(name))
    return float(has @ score / (has @ has or 1))


def _shares_by_step(steps: np.ndarray, has: np.ndarray) -> list[Point]:
    known, index = np.unique(steps, return_inverse=True)
    shares = np.bincount(index, has) / np.bincount(index)
    return list(zip(known.tolist(), shares.tolist(), strict=True))


def _take_off(steps: np.ndarray, has: np.ndarray, first: float, peak: float) -> int:
    """Return the step from which the share stays above the first fifth of its rise, as a CUSUM chart finds it."""
    excess = np.cumsum(has - (first + (peak - first) / 5))
    top = np.argmax(excess - np.minimum.accumulate(excess))
    bottom = np.argmin(excess[: top + 1])
    return int(steps[min(bottom + 1, top)])
