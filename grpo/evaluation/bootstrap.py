"""Rewards and metrics with bootstrap intervals. All systems get the same resamples, so differences are paired."""

from collections.abc import Callable, Sequence

import numpy as np

from grpo.data.slices import slice_of
from grpo.rollout.rewards import Scorer
from grpo.types import Group, Score

Metrics = dict[str, dict[str, Score]]  # name -> value, low, high


def compare(
    systems: dict[str, list[Group]],
    compared: list[str],
    metrics: Scorer,
    resamples: int,
    seed: int,
    by_row: dict[str, dict[str, list[Score]]],  # further metrics of some systems, with one value for each row
    slice_column: str | None = None,
    total: str = "reward",  # the name of the total. Its parts are under the plural, as in `rewards/NAME`
) -> dict[str, Metrics]:
    """Return each system's metrics, and the difference of each later `compared` system from the first."""
    count = len(systems[compared[0]])
    row_samples = [np.arange(count), *np.random.RandomState(seed).randint(count, size=(resamples, count))]
    series = {}
    for name, groups in systems.items():
        measure = _measurer(groups, metrics, by_row.get(name, {}), slice_column, total)
        measured = [measure(rows) for rows in row_samples]
        series[name] = {key: np.array([resample.get(key) for resample in measured], dtype=float) for key in measured[0]}
    first = series[compared[0]]
    for name in compared[1:]:
        series[f"{name} - {compared[0]}"] = {
            key: values - first[key] for key, values in series[name].items() if key in first
        }
    return {name: {key: _interval(values) for key, values in system.items()} for name, system in series.items()}


def _measurer(
    groups: list[Group], metrics: Scorer, by_row: dict[str, list[Score]], slice_column: str | None, total: str
) -> Callable[[np.ndarray], dict[str, Score]]:
    """Return a function from row indices to metrics. Only corpus-level metrics are recomputed for each resample."""
    rollouts = [group.rollouts[0] for group in groups]
    columns: dict[str, Sequence[Score]] = {total: [rollout.reward for rollout in rollouts]}
    columns |= {f"{total}s/{name}": [rollout.rewards[name] for rollout in rollouts] for name in rollouts[0].rewards}
    columns |= {name: [rollout.counts[name] for rollout in rollouts] for name in rollouts[0].counts}
    columns |= by_row
    by_slice = _by_slice(groups, columns, slice_column)
    for name in [name for name in columns if name != total]:  # report the rows that each mean leaves out
        unscored = np.isnan(np.array(columns[name], dtype=float))
        if unscored.any():
            columns[f"unscored/{name.removeprefix(f'{total}s/')}"] = unscored.tolist()
    results = {name: metrics.apply(name, groups, step=0) for name in metrics.functions}
    columns |= {name: result for name, result in results.items() if isinstance(result, list)}
    arrays = {name: np.array(values, dtype=float) for name, values in (columns | by_slice).items()}
    corpus_metrics = [name for name in results if name not in columns]

    def measure(rows: np.ndarray) -> dict[str, Score]:
        known = {name: values[rows][np.isfinite(values[rows])] for name, values in arrays.items()}
        means: dict[str, Score] = {name: values.mean() if len(values) else None for name, values in known.items()}
        for name in corpus_metrics:
            result = metrics.apply(name, [groups[row] for row in rows], step=0)
            means.update(result if isinstance(result, dict) else {})  # a resample may hold only lost rollouts
        return means

    return measure


def _by_slice(groups: list[Group], columns: dict[str, Sequence[Score]], column: str | None) -> dict[str, list[Score]]:
    """Return each slice's copy of the columns, in which other rows have no value. Empty copies are left out."""
    rollouts = [group.rollouts[0] for group in groups]
    names = [slice_of(group.example.row, column) for group in groups]
    columns = columns | {
        "completion_length": [sum(rollout.loss_mask) for rollout in rollouts],
        "truncated": [rollout.finish_reason == "length" for rollout in rollouts],
    }
    sliced = {
        f"{name}/{key}": [value if own == name else None for value, own in zip(values, names, strict=True)]
        for name in sorted(set(filter(None, names)))
        for key, values in columns.items()
    }
    return {key: values for key, values in sliced.items() if any(value is not None for value in values)}


def _interval(values: np.ndarray) -> dict[str, Score]:
    """Return the estimate, which is `values[0]`, with the 95% percentile interval of the resamples that follow it."""
    resampled = values[1:][np.isfinite(values[1:])]
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist() if len(resampled) else (None, None)
    return {"value": float(values[0]) if np.isfinite(values[0]) else None, "low": low, "high": high}
