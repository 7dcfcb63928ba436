"""Rewards that tests name as `file.py:function`."""

import math
import os
import time
from pathlib import Path


def letters(completions):
    """The share of the characters that are among the first letters of the alphabet."""
    texts = [own if isinstance(own, str) else own[0]["content"] for own in completions]
    return [sum(character in "abcdefgh" for character in text) / (len(text) + 1) for text in texts]


def scatter(completion_ids):
    """Differs between almost any two completions."""
    return [(sum(ids) * 37 + len(ids)) % 101 / 100 for ids in completion_ids]


def constant(completions):
    return [0.35] * len(completions)


def flat_on_rank_1(completion_ids):
    return constant(completion_ids) if os.environ["RANK"] == "1" else scatter(completion_ids)


def nan_on_row_3(completion_ids, n):
    """For the first completion of that row's group."""
    scores = scatter(completion_ids)
    if 2 in n:
        scores[n.index(2)] = math.nan
    return scores


def raises_on_rank_1(completion_ids, step):
    if step == 2 and os.environ["RANK"] == "1":
        raise ZeroDivisionError("the judge is away")
    return scatter(completion_ids)


def stalls_in_step_3(completion_ids, step):
    """Until a file named `go` stands in TOY_FOLDER; it says that it has begun with one named `stalled`."""
    folder = Path(os.environ["TOY_FOLDER"])
    if step == 3 and not (folder / "go").exists():
        (folder / "stalled").touch()
        time.sleep(600)
    return scatter(completion_ids)


def falls_after_step_2(completion_ids, step):
    return [score - 10 * abs(step - 2) for score in scatter(completion_ids)]


def one_score(completions):
    return [1.0]


def needs_a_column(completions, solution):
    return solution


def flat_on_even_rows(completion_ids, n):
    return [score * (own % 2) for own, score in zip(n, scatter(completion_ids), strict=True)]


def distance_from_step_2(completions, step):
    return [abs(step - 2)] * len(completions)


def large_on_odd_rows(completion_ids, n):
    return [score * 1000 ** (own % 2) for own, score in zip(n, scatter(completion_ids), strict=True)]


def only_on_odd_rows(completion_ids, n):
    return [1000 * score if own % 2 else None for own, score in zip(n, scatter(completion_ids), strict=True)]


def is_long(completion_ids):
    return [float(len(ids) > 8) for ids in completion_ids]
