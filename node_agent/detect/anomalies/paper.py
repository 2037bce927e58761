"""The detector of Dworzak, Großmann and Le, as written: a forest on 1,000 points and a boxplot's whisker."""

import numpy as np

from fogorch.learning.arrays import Arrays, Floats
from node_agent.detect.anomalies.detector import Detector, Verdicts, describe, deviations_of
from node_agent.detect.anomalies.forest import Forest
from node_agent.detect.anomalies.forest_fitting import fit_forest

POINTS = 1000
_TREES = 100


class PaperDetector(Detector):
    name = model_name = "paper"

    def __init__(self, step_s: float) -> None:
        super().__init__(step_s, learn_rows=POINTS, history_rows=2 * POINTS)  # Twice, to make up for gaps.

    @staticmethod
    def fit(training_input: Arrays) -> Arrays:
        history = training_input["history"]
        points = history[np.isfinite(history).any(axis=1)][-POINTS:]
        model = describe(points)
        model["rows"] = np.array(np.iinfo(int).max)  # So it is refitted daily from the start.
        standard = np.nan_to_num(deviations_of(points, model))
        forest = fit_forest(standard, _TREES, POINTS)
        scores = forest.score(standard)
        lower, upper = np.quantile(scores, [0.25, 0.75])
        whisker = scores[scores <= upper + 1.5 * (upper - lower)].max()
        return model | forest.to_arrays() | {"whisker": whisker}

    def observe(self, rows: Floats) -> Verdicts:
        if not self.model:
            return self._unjudged(rows)
        deviations = deviations_of(rows, self.model)
        scores = Forest.from_arrays(self.model).score(np.nan_to_num(deviations))
        scores[np.isnan(deviations).all(axis=1)] = 0
        raised = scores > self.model["whisker"]
        return Verdicts(scores, raised, raised, deviations, np.nan_to_num(np.abs(deviations)))
