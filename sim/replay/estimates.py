"""The reservations that an agent would have made for a trace, and how they compare with other rules.

Each rule gives cores and bytes of memory for each sample of the series, from the samples before it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.forecasts import Forecaster
from fogorch.learning.estimator.summaries import DAY, HOUR, summarize
from sim.replay.traces import Trace

_VPA_MARGIN = 1.15
_VPA_BUCKETS = 1e-3 * 1.05 ** np.arange(320)


class Outcome(NamedTuple):
    """Slack is the share of all reservations that went unused. `excess` is that of all use above them."""

    slack: float
    violations: float
    excess: float


def learned(trace: Trace, forecaster: Forecaster) -> Floats:
    return forecaster.reservations(summarize(trace.series, np.arange(len(trace.series))), trace.chart)[:, :2]


def as_requested(trace: Trace) -> Floats:
    return np.where(np.isnan(trace.requested), trace.chart.asked, trace.requested)[:, :2]


def like_vpa(used: Floats, requested: Floats) -> Floats:
    """As Kubernetes' Vertical Pod Autoscaler: 15% over the 90th percentile of CPU and of daily memory peaks.

    Each hour it looks at a histogram in which a sample's weight halves in a day.
    """
    series, reserved = used[:, :2] / [1, 2**30], np.broadcast_to(requested, used[:, :2].shape).copy()
    past, peak = np.zeros((2, len(_VPA_BUCKETS) + 1)), np.nan
    for end in range(HOUR, len(series), HOUR):
        cpu, memory = series[end - HOUR : end].T
        past *= 0.5 ** (HOUR / DAY)
        np.add.at(past[0], np.searchsorted(_VPA_BUCKETS, cpu[np.isfinite(cpu)]), 1)
        peak, now = np.fmax.reduce(memory, initial=peak), past.copy()
        now[1, np.searchsorted(_VPA_BUCKETS, peak)] += np.isfinite(peak)
        if end % DAY == 0:
            past, peak = now, np.nan
        totals = now.cumsum(axis=1)
        buckets = (totals >= 0.9 * totals[:, -1:]).argmax(axis=1)
        reserved[end : end + HOUR] = _VPA_MARGIN * _VPA_BUCKETS.take(buckets, mode="clip") * [1, 2**30]
    return reserved


def compare(runs: Sequence[tuple[Trace, Floats]]) -> dict[str, dict[str, Outcome]]:
    """Judges the learned reservations in `runs` beside those of the other rules, by rule and then by axis."""
    return {
        "as_requested": _judge((trace, as_requested(trace)) for trace, _ in runs),
        "like_vpa": _judge((trace, like_vpa(trace.series, as_requested(trace))) for trace, _ in runs),
        "learned": _judge(runs),
    }


def _judge(runs: Iterable[tuple[Trace, Floats]]) -> dict[str, Outcome]:
    """Returns an outcome for each axis, over the files' own rows from the second day on, if there are any."""
    rows = [np.stack([t.used[:, :2], reserved[t.slots]], axis=-1)[t.slots >= DAY] for t, reserved in runs]
    outcomes = {}
    for axis, pairs in zip(("cpu", "memory"), np.concatenate(rows).swapaxes(0, 1), strict=True):
        used, reserved = pairs[np.isfinite(pairs).all(axis=1)].T
        if used.any():
            figures = (
                1 - used.sum() / reserved.sum(),
                (used > reserved).mean(),
                (used - reserved).clip(0).sum() / used.sum(),
            )
            outcomes[axis] = Outcome(*(round(float(figure), 4) for figure in figures))
    return outcomes
