"""The default detector. `docs/how-it-works/detectors.md` gives the reason for each part.

A row's strength is the geometric mean of three views of it: how far its metrics are from their means, how far
they have jumped from their recent medians, and the forest's score of both together. It is judged against the
peaks of strength in the week that the model learnt from. A second rule catches what grows too slowly to jump.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fogorch.learning.arrays import Arrays, Floats, mean_of_known
from node_agent.detect.anomalies.detector import (
    DAY_S,
    LEARN_S,
    Detector,
    Verdicts,
    describe,
    deviations_of,
    rows_in,
)
from node_agent.detect.anomalies.forest import Forest
from node_agent.detect.anomalies.forest_fitting import fit_forest

HISTORY_S = 7 * DAY_S
RECENT_S = 900
HOLD_S = 600
PEAKS_PER_DAY = 4
MARGIN = 1.29
"""The threshold is this many times the strength that history reached `PEAKS_PER_DAY` times a day."""

_POWERS = (1 / 2, 1 / 4, 1 / 4)
_KNEE = 12
"""In standard deviations. Beyond it one metric counts less and less, so that several at once count more."""
_LEAST_DISTANCE = 0.5
"""Keeps a view that sees nothing from silencing the others."""
_DAMPING_S = 8 * 3600
_DAMPING_POWER = 2 / 3
_DRIFT = 10
_DRIFT_MARGIN = 3
_RELATIVE_NOISE = 0.005
_TREES, _SAMPLE_SIZE = 50, 256
_MAX_DEVIATION = 1e12
_LONGEST_STEP_S = 300
"""Longer rows are allowed as many peaks per row as these, or every other row would count as a peak."""


class DefaultDetector(Detector):
    """A score above 1 raises an alarm."""

    name = "default"

    def __init__(self, step_s: float, learn_rows: int = 0) -> None:
        super().__init__(step_s, learn_rows or rows_in(LEARN_S, step_s), rows_in(HISTORY_S, step_s))
        self._recent: Floats | None = None
        self._recent_level = 1.0
        self._drift_bars = np.zeros(0)
        self._held_rows = 0

    @staticmethod
    def fit(training_input: Arrays) -> Arrays:
        history, step_s = training_input["history"], float(training_input["step_s"])
        # On a container that has done nothing all week, the slightest stir would otherwise be far out.
        noise = np.fmax(training_input["noise"], _RELATIVE_NOISE * np.abs(mean_of_known(history)))
        history = history + noise * np.random.default_rng(0).normal(size=history.shape)
        medians = _recent_medians(history, None, step_s)[0]
        known = np.isfinite(history).any(axis=1)
        history, medians = history[known], medians[known]

        model = describe(history)
        model["jump_spread"] = describe(history - medians)["spread"]
        views = _views(history, medians, model)
        model |= fit_forest(np.hstack(views), _TREES, _SAMPLE_SIZE).to_arrays()
        strengths = _strengths(*views, model)
        model["usual"] = strengths.mean()
        damped = _damped(strengths, model, 1.0, step_s)[0]
        model["threshold"] = np.array(MARGIN * _peak_level(damped, step_s))
        drifts = np.nan_to_num(np.abs(deviations_of(medians, model)))
        model["drift_bars"] = np.maximum(_DRIFT, _DRIFT_MARGIN * drifts.max(axis=0))
        return model

    def adopt(self, model: Arrays) -> None:
        super().adopt(model)
        self._drift_bars = model["drift_bars"]

    def observe(self, rows: Floats) -> Verdicts:
        medians, self._recent = _recent_medians(rows, self._recent, self.step_s)
        if not self.model:
            return self._unjudged(rows)
        model, deviations = self.model, deviations_of(rows, self.model)
        strengths = _strengths(*_views(rows, medians, model), model)
        damped, self._recent_level = _damped(strengths, model, self._recent_level, self.step_s)
        # A metric has drifted only as far as both its median and its present value say.
        drifts = np.nan_to_num(np.minimum(np.abs(deviations_of(medians, model)), np.abs(deviations)))
        scores = np.maximum(damped / model["threshold"], [self._drift(drift) for drift in drifts])
        scores[np.isnan(deviations).all(axis=1)] = 0
        raised = scores > 1
        return Verdicts(scores, raised, np.array([self._hold(is_raised) for is_raised in raised]), deviations)

    def _drift(self, drifts: Floats) -> float:
        """A metric that crosses its bar doubles it, so a leak is reported each time that it doubles."""
        score = float((drifts / self._drift_bars).max())
        bars = np.where(drifts > self._drift_bars, 2 * drifts, self._drift_bars)
        is_back = (drifts > 0) & (drifts < _DRIFT / 2)
        self._drift_bars = np.where(is_back, self.model["drift_bars"], bars)
        return score

    def _hold(self, is_raised: bool) -> bool:
        self._held_rows = rows_in(HOLD_S, self.step_s) + 1 if is_raised else max(0, self._held_rows - 1)
        return self._held_rows > 0


def _recent_medians(rows: Floats, before: Floats | None, step_s: float) -> tuple[Floats, Floats]:
    """Returns the median of the known values before each row, and the `before` for the next call."""
    size = max(3, rows_in(RECENT_S, step_s))
    joined = np.vstack([np.full((size, rows.shape[1]), np.nan) if before is None else before, rows])
    windows = np.sort(sliding_window_view(joined[:-1], size, axis=0))  # Unknown values sort last.
    counts = np.isfinite(windows).sum(axis=2, keepdims=True)
    middles = np.take_along_axis(windows, np.concatenate([(counts - 1) // 2, counts // 2], axis=2), axis=2)
    return middles.mean(axis=2), joined[-size:].copy()


def _views(rows: Floats, medians: Floats, model: Arrays) -> tuple[Floats, Floats]:
    """Returns levels and jumps, in standard deviations. An unknown value is no evidence, so it is 0."""
    views = np.nan_to_num([deviations_of(rows, model), (rows - medians) / model["jump_spread"]])
    levels, jumps = np.clip(views, -_MAX_DEVIATION, _MAX_DEVIATION)
    return levels, jumps


def _strengths(levels: Floats, jumps: Floats, model: Arrays) -> Floats:
    metrics = max(1, np.isfinite(model["spread"]).sum())

    def distance(view: Floats) -> Floats:
        squares = _KNEE**2 * np.log1p((view / _KNEE) ** 2)
        return np.asarray(np.sqrt(squares.sum(axis=1) / metrics + _LEAST_DISTANCE**2))

    forest = Forest.from_arrays(model).score(np.hstack([levels, jumps]))
    return np.asarray(
        np.prod(np.column_stack([distance(levels), distance(jumps), forest]) ** _POWERS, axis=1)
    )


def _damped(strengths: Floats, model: Arrays, recent_level: float, step_s: float) -> tuple[Floats, float]:
    """Lowers strengths after hours of high ones: what has been reported need not be again and again."""
    weight, usual, damped = 1 / rows_in(_DAMPING_S, step_s), float(model["usual"]), []
    for strength in strengths.tolist():
        damped.append(strength / max(1.0, recent_level) ** _DAMPING_POWER)
        recent_level += weight * (strength / usual - recent_level)
    return np.array(damped), recent_level


def _peak_level(strengths: Floats, step_s: float) -> float:
    reach = rows_in(RECENT_S, step_s)
    highest = sliding_window_view(np.pad(strengths, reach), 2 * reach + 1).max(axis=1)
    tops = np.flatnonzero(strengths >= highest)
    peaks = np.sort(strengths[tops[np.diff(tops, prepend=-np.inf) > reach]])[::-1]
    rank = PEAKS_PER_DAY * len(strengths) / rows_in(DAY_S, min(step_s, _LONGEST_STEP_S))
    return float(np.interp(rank, np.arange(len(peaks)), peaks))
