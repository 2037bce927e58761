"""Scores a recording under many tunings of a detector, at the cost of one replay."""

from itertools import product

import numpy as np

from node_agent.detect.anomalies import default
from node_agent.detect.anomalies.default import DefaultDetector, strengths_of, usual_peak
from node_agent.detect.anomalies.detector import rows_in
from node_agent.detect.anomalies.forest import Forest
from node_agent.detect.anomalies.forest_fitting import fit_forest
from sim.replay.anomalies import replay

POWERS = [
    (levels, jumps, forest)
    for (levels, jumps), forest in product([(0.6, 0.15), (0.5, 0.25), (0.375, 0.375)], [0.25, 0.75, 1.5])
]
MARGINS = [round(1 + step / 100, 2) for step in range(100)]


class Current(DefaultDetector):
    """Keeps the evidence instead of judging it, so that its own scores are those of the rule for drift."""

    def __init__(self, step_s):
        super().__init__(step_s)
        self.evidence = []

    @staticmethod
    def fit(training_input):
        model, evidence = default.fit_evidence(training_input)
        return model | {"evidence": evidence}

    def ratios(self, past, new, powers):
        """Each new row's strength over the past's usual peak."""
        return strengths_of(new, powers) / usual_peak(strengths_of(past, powers), self.step_s)

    def _evidence_of(self, views):
        views, self._variances = default.rescaled(views, self._variances, self.step_s)
        return default.evidence_of(views, self.model)

    def _sudden(self, views):
        self.evidence.append((self.model["evidence"], self._evidence_of(views)))
        return np.zeros(len(views)), views


class FirstRelease(Current):
    """The detector of 0.1.0, as a baseline.

    Its trees saw 256 rows each, a fall counted as much as a rise, and it damped all metrics together.
    """

    TUNING = default.Tuning((0.5, 0.25, 0.25), 1.29)

    def __init__(self, step_s):
        super().__init__(step_s)
        self._levels = {}

    @staticmethod
    def fit(training_input):
        model, views = default.describe_history(training_input)
        model |= fit_forest(views, 50, 256).to_arrays()
        return model | {"evidence": _first_evidence(views, model), "variances": np.zeros(0)}

    def ratios(self, past, new, powers):
        past, new = strengths_of(past, powers), strengths_of(new, powers)
        damped, self._levels[powers] = self._damped(new, past.mean(), self._levels.get(powers, 1.0))
        return damped / usual_peak(self._damped(past, past.mean(), 1.0)[0], self.step_s, per_day=[4])

    def _evidence_of(self, views):
        return _first_evidence(views, self.model)

    @staticmethod
    def _drifts(of_medians, of_values):
        return np.minimum(np.abs(of_medians), np.abs(of_values))

    def _damped(self, strengths, usual, level):
        weight, usual, levels = 1 / rows_in(8 * 3600, self.step_s), float(usual), []
        for strength in strengths.tolist():
            levels.append(level)
            level += weight * (strength / usual - level)
        return strengths / np.maximum(1, levels) ** (2 / 3), level


def _first_evidence(views, model):
    metrics = max(1, np.isfinite(model["spread"]).sum())
    squares = np.hsplit(12**2 * np.log1p((views / 12) ** 2), 2)
    distances = [np.sqrt(each.sum(axis=1) / metrics + 0.5**2) for each in squares]
    return np.column_stack([*distances, Forest.from_arrays(model).score(views)])


def alarms_by_tuning(detector, rows):
    """Yields each tuning, and the alarms that it would have raised."""
    _, drift_alarms = replay(detector, rows)
    hold = rows_in(default.HOLD_S, detector.step_s)
    for powers in POWERS:
        ratios = np.concatenate([detector.ratios(past, new, powers) for past, new in detector.evidence])
        ratios = np.pad(ratios, (len(rows) - len(ratios) + hold, 0))
        held = np.lib.stride_tricks.sliding_window_view(ratios, hold + 1).max(axis=1)
        for margin in MARGINS:
            yield default.Tuning(powers, margin), drift_alarms | (held > margin)
