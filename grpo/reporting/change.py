"""The change of a mean between the start of a run and its end, with a 95% confidence interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, variance

from grpo.types import Score

TAIL = 0.025  # the chance on each side of the interval
MIN_ROWS = 4
MIN_STEPS = 3  # on each side


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    margin: float  # half of the interval's width

    @property
    def size(self) -> float:
        return self.after - self.before

    @property
    def is_rise(self) -> bool:
        return self.size > self.margin

    @property
    def is_fall(self) -> bool:
        return self.size < -self.margin

    def __str__(self) -> str:
        interval = f"{self.size - self.margin:+.2g} to {self.size + self.margin:+.2g}"
        return f"from {self.before:.3g} to {self.after:.3g} ({self.size:+.2g}; 95% interval {interval})"


def change_of_rows(before: Sequence[Score], after: Sequence[Score], candidates: int = 1) -> Change | None:
    """Compare two scores of each row, by a paired t-test. Return None if too few rows have both.

    If `after` was picked as the best of several `candidates`, the interval widens by Bonferroni's rule.
    """
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old is not None and new is not None]
    if len(pairs) < MIN_ROWS:
        return None
    error = math.sqrt(variance([new - old for old, new in pairs]) / len(pairs))
    margin = _t_quantile(len(pairs) - 1, TAIL / candidates) * error
    return Change(fmean(old for old, _ in pairs), fmean(new for _, new in pairs), margin)


def change_of_steps(before: Sequence[float], after: Sequence[float]) -> Change | None:
    """Compare the means of two stretches of steps, by a t-test. Return None if either has too few."""
    if min(len(before), len(after)) < MIN_STEPS:
        return None
    error = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
    return Change(fmean(before), fmean(after), _t_quantile(len(before) + len(after) - 2, TAIL) * error)


def _t_quantile(degrees: int, tail: float) -> float:
    """Return the value that Student's t exceeds with this chance, by the Cornish-Fisher expansion."""
    z = NormalDist().inv_cdf(1 - tail)
    first = (z**3 + z) / 4
    second = (5 * z**5 + 16 * z**3 + 3 * z) / 96
    third = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + first / degrees + second / degrees**2 + third / degrees**3
