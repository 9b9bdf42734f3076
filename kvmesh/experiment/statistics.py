"""Figures from raw samples, each with a 95% bootstrap interval."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_TAIL = 0.025
_VALUES_AT_ONCE = 1 << 21


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    """None where there are too few samples to say."""


def bootstrap(
    statistic: Callable[..., np.ndarray],
    *series: Sequence[float],
    run: int = 1,
    resamples: int = 1000,
) -> Estimate:
    """`statistic` reduces the last axis. The series are resampled together, `run` in a row."""
    arrays, count = [np.asarray(values, float) for values in series], len(series[0])
    value = float(statistic(*arrays))
    if count < 2:
        return Estimate(value, None, None)
    random, results = np.random.default_rng(0), []
    rows = max(_VALUES_AT_ONCE // count, 1)
    for done in range(0, resamples, rows):
        starts = random.integers(count, size=(min(rows, resamples - done), -(-count // run), 1))
        picks = (starts + np.arange(run)).reshape(len(starts), -1)[:, :count] % count
        results.append(statistic(*(values[picks] for values in arrays)))
    low, high = np.quantile(np.concatenate(results), [_TAIL, 1 - _TAIL]).tolist()
    return Estimate(value, low, high)


def mean(times: Sequence[float]) -> Estimate:
    return bootstrap(lambda values: values.mean(-1), times, run=_run(times))


def percentile(times: Sequence[float], rank: float) -> Estimate:
    share, count = rank / 100, len(times)
    value, low, high = bootstrap(
        lambda values: np.quantile(values, share, axis=-1), times, run=_run(times)
    )
    # Resampling never passes the largest sample, but the true percentile may well.
    return Estimate(
        value,
        None if (1 - share) ** count > _TAIL else low,
        None if share**count > _TAIL else high,
    )


def ratio_of_means(above: Sequence[float], below: Sequence[float]) -> Estimate:
    return bootstrap(lambda a, b: a.mean(-1) / b.mean(-1), above, below, run=_run(above))


def _run(times: Sequence[float]) -> int:
    """Neighbours wait in one queue, so drawing them singly would make an interval too narrow."""
    return math.ceil(math.sqrt(len(times)) / 2)
