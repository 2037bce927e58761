"""Trains an estimator from nothing on traces. This is how the starting model is made."""

from collections.abc import Sequence

import numpy as np

from fogorch.learning.estimator import network
from fogorch.learning.estimator.charts import DEFAULT_LEVEL, LEVEL_0, STEP, Chart
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.training import UsageHistory, examples_from, joined
from fogorch.spec.resources import AXES
from fogorch.spec.stack import MAX_LEVEL
from sim.replay.traces import Trace

_MOMENTS = 200_000
_COPIES = 1200
_MOMENTS_OF_COPY = 40
_STEPS, _RATE = 12_000, 5e-3
_SMALL = np.array([3, 2.5, MAX_LEVEL, MAX_LEVEL, MAX_LEVEL])
"""The levels up to which the published traces say next to nothing."""


def train(traces: Sequence[Trace]) -> StartingModel:
    rng = np.random.default_rng(0)
    parts = [examples_from(UsageHistory(t.series, t.chart), -(-_MOMENTS // len(traces)), rng) for t in traces]
    copies = [_small_copy(traces[number], rng) for number in rng.integers(len(traces), size=_COPIES)]
    parts += [examples_from(copy, _MOMENTS_OF_COPY, rng) for copy in copies]
    charts = [*(trace.chart_at(-1) for trace in traces), *(copy.chart for copy in copies)]
    return StartingModel.trained_on(
        charts, network.train(network.untrained(), joined(parts), _STEPS, _RATE, rng)
    )


def _small_copy(trace: Trace, rng: np.random.Generator) -> UsageHistory:
    """A trace scaled down to a container, with a chart that is a fair guess of its busy times.

    The traces are of large, mostly idle machines. From them alone the model would take every chart for ten
    times too high, and would know nothing of limits or of disks. Memory's running peak stands in for those.
    """
    size, series = len(AXES), trace.series.copy()
    cpu, memory, disk = 0, 1, 2
    stand_ins = np.where(np.arange(size) == disk, np.fmax.accumulate(series[:, [memory]]), series[:, [cpu]])
    series = np.where(np.isnan(series).all(axis=0), stand_ins, series)
    is_stated = rng.random(size) < 0.7
    levels = np.where(is_stated, rng.uniform(0, _SMALL), DEFAULT_LEVEL)
    asked = LEVEL_0 * STEP**levels
    error = STEP ** rng.normal(-0.3, np.where(is_stated, 0.5, 0.8))
    busy = np.quantile(np.nan_to_num(series), 0.95, axis=0)
    limits = np.where(rng.random(size) < 0.25, asked * rng.uniform(1, STEP, size), np.inf)
    series = np.minimum(limits, series * asked * error / np.where(busy > 0, busy, np.nan))
    return UsageHistory(series, Chart(np.where(is_stated, levels, np.nan), np.zeros(size), limits))
