"""Rewards and metrics with bootstrap intervals. All systems get the same resamples, so differences are paired."""

from collections.abc import Callable, Sequence

import numpy as np

from grpo.rollout.rewards import Answer, Score, Scorer

Metrics = dict[str, dict[str, Score]]  # name -> value, low, high


def compare(
    systems: dict[str, list[Answer]], compared: list[str], rewards: Scorer, metrics: Scorer, resamples: int, seed: int
) -> dict[str, Metrics]:
    """Each system's figures, and for each `compared` one after the first, its difference from the first."""
    count = len(systems[compared[0]])
    draws = [np.arange(count), *np.random.RandomState(seed).randint(count, size=(resamples, count))]
    series = {}
    for name, answers in systems.items():
        measure = _measurer(answers, rewards, metrics)
        measured = [measure(rows) for rows in draws]
        series[name] = {key: np.array([own.get(key) for own in measured], dtype=float) for key in measured[0]}
    first = series[compared[0]]
    for name in compared[1:]:
        series[f"{name} - {compared[0]}"] = {key: own - first[key] for key, own in series[name].items() if key in first}
    return {name: {key: _interval(values) for key, values in own.items()} for name, own in series.items()}


def _measurer(answers: list[Answer], rewards: Scorer, metrics: Scorer) -> Callable[[np.ndarray], dict[str, Score]]:
    """Scores of single answers are computed once. Only figures of the whole set are computed for each resample."""
    scores = rewards.score(answers, step=0)
    columns: dict[str, Sequence[Score]] = {"reward": [own.total for own in scores]}
    columns |= {f"rewards/{name}": [own.parts[name] for own in scores] for name in rewards.functions}
    results = {name: metrics.apply(name, answers, step=0) for name in metrics.functions}
    columns |= {name: result for name, result in results.items() if isinstance(result, list)}
    arrays = {name: np.array(values, dtype=float) for name, values in columns.items()}

    def measure(rows: np.ndarray) -> dict[str, Score]:
        known = {name: values[rows][np.isfinite(values[rows])] for name, values in arrays.items()}
        figures: dict[str, Score] = {name: values.mean() if len(values) else None for name, values in known.items()}
        for name in (name for name in results if name not in columns):
            figures.update(metrics.apply(name, [answers[row] for row in rows], step=0))  # type: ignore[arg-type]
        return figures

    return measure


def _interval(values: np.ndarray) -> dict[str, Score]:
    """The first value is that of the rows as they are."""
    resampled = values[1:][np.isfinite(values[1:])]
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist() if len(resampled) else (None, None)
    return {"value": float(values[0]) if np.isfinite(values[0]) else None, "low": low, "high": high}
