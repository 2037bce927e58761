"""The default detector. `docs/how-it-works/detectors.md` gives the reason for each part.

A row's strength is a weighted product of three pieces of evidence: how far its metrics are from their means,
how far they have jumped from their recent medians, and the forest's score of both together. It is judged
against the peaks of strength in the week that the model learnt from. A second rule catches what grows too
slowly to jump.
"""

from collections.abc import Sequence
from typing import NamedTuple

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

_PEAKS_PER_DAY = range(1, 8)
_KNEE, _KNEE_BELOW_MEAN = 20, 2
"""In standard deviations. Beyond it one metric counts less and less, so that several at once count more."""
_VARIANCE_S = 8 * 3600
_MOST_VARIANCE = 100.0**2
"""Of one row, so that no single reading can deafen a metric for days."""
_DRIFT = 10
_DRIFT_MARGIN = 3
_RELATIVE_NOISE = 0.005
_TREES, _SAMPLE_SIZE = 25, 4096
"""A tree tells rare rows apart only if its sample has some."""
_MAX_DEVIATION = 1e12
_LONGEST_STEP_S = 300
"""Longer rows are allowed as many peaks per row as these, or every other row would count as a peak."""


class Tuning(NamedTuple):
    """What `make bench NAME=anomalies` chooses."""

    powers: tuple[float, float, float]
    """Of the levels' distance, the jumps' distance and the forest's score."""
    margin: float
    """The threshold is this many times the usual peak of strength."""


TUNING = Tuning((0.5, 0.25, 0.75), 1.26)


class DefaultDetector(Detector):
    """A score above 1 raises an alarm."""

    name = "default"
    model_name = "default-2"

    def __init__(self, step_s: float, learn_rows: int = 0) -> None:
        super().__init__(step_s, learn_rows or rows_in(LEARN_S, step_s), rows_in(HISTORY_S, step_s))
        self._recent: Floats | None = None
        self._variances = self._drift_bars = np.zeros(0)
        self._held_rows = 0

    @staticmethod
    def fit(training_input: Arrays) -> Arrays:
        model, evidence = fit_evidence(training_input)
        peak = usual_peak(strengths_of(evidence, TUNING.powers), float(training_input["step_s"]))
        return model | {"threshold": np.array(TUNING.margin * peak)}

    def adopt(self, model: Arrays) -> None:
        super().adopt(model)
        self._variances, self._drift_bars = model["variances"], model["drift_bars"]

    def observe(self, rows: Floats) -> Verdicts:
        medians, self._recent = _recent_medians(rows, self._recent, self.step_s)
        if not self.model:
            return self._unjudged(rows)
        model, deviations = self.model, deviations_of(rows, self.model)
        sudden, changes = self._sudden(_views(rows, medians, model))
        slow = np.array([self._drift(row) for row in self._drifts(deviations_of(medians, model), deviations)])
        scores = np.maximum(sudden, slow.max(axis=1))
        scores[np.isnan(deviations).all(axis=1)] = 0
        raised = scores > 1
        blame = np.where((sudden > 1)[:, None], np.hypot(*np.hsplit(changes, 2)), slow)
        alarms = np.array([self._hold(is_raised) for is_raised in raised])
        return Verdicts(scores, raised, alarms, deviations, blame)

    def _sudden(self, views: Floats) -> tuple[Floats, Floats]:
        """Returns the scores, and the views as they were judged."""
        views, self._variances = rescaled(views, self._variances, self.step_s)
        return strengths_of(evidence_of(views, self.model), TUNING.powers) / self.model["threshold"], views

    def _drift(self, drifts: Floats) -> Floats:
        """A metric that crosses its bar doubles it, so a leak is reported each time that it doubles."""
        scores = np.nan_to_num(drifts) / self._drift_bars
        bars = np.where(drifts > self._drift_bars, 2 * drifts, self._drift_bars)
        self._drift_bars = np.where(drifts < _DRIFT / 2, self.model["drift_bars"], bars)
        return scores

    @staticmethod
    def _drifts(of_medians: Floats, of_values: Floats) -> Floats:
        """A metric has grown only as far as both its median and its present value say."""
        return np.minimum(of_medians, of_values)

    def _hold(self, is_raised: bool) -> bool:
        self._held_rows = rows_in(HOLD_S, self.step_s) + 1 if is_raised else max(0, self._held_rows - 1)
        return self._held_rows > 0


def fit_evidence(training_input: Arrays) -> tuple[Arrays, Floats]:
    """Returns the part of a model that no `Tuning` affects, and the evidence of the history's known rows."""
    model, views = describe_history(training_input)
    views, model["variances"] = rescaled(views, np.ones(views.shape[1]), float(training_input["step_s"]))
    model |= fit_forest(views, _TREES, _SAMPLE_SIZE).to_arrays()
    return model, evidence_of(views, model)


def describe_history(training_input: Arrays) -> tuple[Arrays, Floats]:
    """Returns the part of a model that describes each metric, and the views of the history's known rows."""
    history, step_s = training_input["history"], float(training_input["step_s"])
    # On a container that has done nothing all week, the slightest stir would otherwise be far out.
    noise = np.fmax(training_input["noise"], _RELATIVE_NOISE * np.abs(mean_of_known(history)))
    history = history + noise * np.random.default_rng(0).normal(size=history.shape)
    medians = _recent_medians(history, None, step_s)[0]
    known = np.isfinite(history).any(axis=1)
    history, medians = history[known], medians[known]

    model = describe(history)
    model["jump_spread"] = describe(history - medians)["spread"]
    drifts = np.nan_to_num(np.abs(deviations_of(medians, model)))
    model["drift_bars"] = np.maximum(_DRIFT, _DRIFT_MARGIN * drifts.max(axis=0))
    return model, _views(history, medians, model)


def rescaled(views: Floats, variances: Floats, step_s: float) -> tuple[Floats, Floats]:
    """Shrinks each column that has lately varied more than usual. Also returns the next call's `variances`.

    So a metric that has moved to a new level, or turned restless, soon counts no more than the others.
    """
    weight, before = 1 / rows_in(_VARIANCE_S, step_s), np.empty_like(views)
    for number, squares in enumerate(np.minimum(views**2, _MOST_VARIANCE)):
        before[number] = variances
        variances = variances + weight * (squares - variances)
    return views / np.sqrt(np.maximum(1, before)), variances


def evidence_of(views: Floats, model: Arrays) -> Floats:
    """Returns three columns, as in `Tuning.powers`."""
    metrics = max(1, np.isfinite(model["spread"]).sum())

    def distance(view: Floats, knees: Floats | float) -> Floats:
        """At least 1, which keeps a view that sees nothing from silencing the others."""
        return np.asarray(np.sqrt(1 + (knees**2 * np.log1p((view / knees) ** 2)).sum(axis=1) / metrics))

    levels, jumps = np.hsplit(views, 2)
    distances = distance(levels, np.where(levels > 0, _KNEE, _KNEE_BELOW_MEAN)), distance(jumps, _KNEE)
    return np.column_stack([*distances, Forest.from_arrays(model).score(views)])


def strengths_of(evidence: Floats, powers: tuple[float, float, float]) -> Floats:
    return np.asarray(np.prod(evidence**powers, axis=1))


def usual_peak(strengths: Floats, step_s: float, per_day: Sequence[int] = _PEAKS_PER_DAY) -> float:
    """The geometric mean of the strengths that were reached so many times a day."""
    reach = rows_in(RECENT_S, step_s)
    highest = sliding_window_view(np.pad(strengths, reach), 2 * reach + 1).max(axis=1)
    tops = np.flatnonzero(strengths >= highest)
    peaks = np.sort(strengths[tops[np.diff(tops, prepend=-np.inf) > reach]])[::-1]
    ranks = np.array(per_day) * len(strengths) / rows_in(DAY_S, min(step_s, _LONGEST_STEP_S))
    return float(np.exp(np.log(np.interp(ranks, np.arange(len(peaks)), peaks)).mean()))


def _recent_medians(rows: Floats, before: Floats | None, step_s: float) -> tuple[Floats, Floats]:
    """Returns the median of the known values before each row, and the `before` for the next call."""
    size = max(3, rows_in(RECENT_S, step_s))
    joined = np.vstack([np.full((size, rows.shape[1]), np.nan) if before is None else before, rows])
    windows = np.sort(sliding_window_view(joined[:-1], size, axis=0))  # Unknown values sort last.
    counts = np.isfinite(windows).sum(axis=2, keepdims=True)
    middles = np.take_along_axis(windows, np.concatenate([(counts - 1) // 2, counts // 2], axis=2), axis=2)
    return middles.mean(axis=2), joined[-size:].copy()


def _views(rows: Floats, medians: Floats, model: Arrays) -> Floats:
    """Returns levels beside jumps, in standard deviations. An unknown value is no evidence, so it is 0."""
    views = np.hstack([deviations_of(rows, model), (rows - medians) / model["jump_spread"]])
    return np.asarray(np.clip(np.nan_to_num(views), -_MAX_DEVIATION, _MAX_DEVIATION))
