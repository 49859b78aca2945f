"""The speedup between two sets of times, by ranks, so that neither outliers nor skew mislead it."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# The chance that the true speedup lies below an interval, and likewise above it. A tuning looks at
# up to three, so the last one holds with more than 95% confidence.
_TAIL = 0.005
# With fewer times on each side, not even the widest interval has that confidence.
FEWEST_TIMES = 5


class Speedup(NamedTuple):
    estimate: float
    low: float
    high: float


def speedup(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """The Hodges-Lehmann estimate, with the exact interval of the Mann-Whitney test."""
    ratios = sorted(old / new for old in before for new in after)
    orders = math.comb(len(before) + len(after), len(after))
    tails = itertools.accumulate(_orders_by_inversions(len(before), len(after)))
    outside = sum(count / orders <= _TAIL for count in tails) - 1
    assert outside >= 0
    return Speedup(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def _orders_by_inversions(m: int, n: int) -> list[int]:
    """How many orders of m and n times have each value of U: the Gaussian binomial's terms."""
    counts = [1] + [0] * (m * n)
    for step in range(1, m + 1):
        for u in range(m * n, n + step - 1, -1):
            counts[u] -= counts[u - n - step]
        for u in range(step, m * n + 1):
            counts[u] += counts[u - step]
    return counts
