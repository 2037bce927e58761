"""What every anomaly detector has in common: its pace, when it is fitted, and its verdicts.

A row holds one number for each metric, and NaN for one that is unknown. Time is counted in rows and never
read from a clock.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fogorch.learning.arrays import Arrays, Floats, mean_of_known

DAY_S = 86400
LEARN_S = 6 * 3600
LEAST_ROWS = 20


class Verdicts(NamedTuple):
    """Each array has one entry for each row.

    `deviations` has each metric's distance from its mean, in standard deviations.
    """

    scores: Floats
    raised: NDArray[np.bool_]
    """The row itself is anomalous."""
    alarms: NDArray[np.bool_]
    """The row is anomalous, or an earlier row's alarm still holds."""
    deviations: Floats
    blame: Floats
    """For each metric. The highest belongs to the one that did most to make the row anomalous."""


def rows_in(duration_s: float, step_s: float) -> int:
    """A row that is shorter than a minute counts as one, so that a trial can run faster than life."""
    return max(1, round(duration_s / max(step_s, 60)))


class Detector(ABC):
    """Watches one host or container. Until it has adopted a model, every score is 0."""

    name: ClassVar[str]
    model_name: ClassVar[str]
    """What its models are stored under. It changes with their meaning, and they are then fitted anew."""

    def __init__(self, step_s: float, learn_rows: int, history_rows: int) -> None:
        self.step_s = step_s
        self.learn_rows = max(LEAST_ROWS, learn_rows)
        self.history_rows = max(self.learn_rows, history_rows)
        self.model: Arrays = {}

    def rows_to_learn(self, history: Floats) -> int:
        """Returns how many more rows it needs before it can be fitted."""
        return max(0, self.learn_rows - int(np.isfinite(history).any(axis=1).sum()))

    def rows_to_refit(self) -> int:
        """A model lasts a day, or until there is twice as much to learn from as it had."""
        return min(rows_in(DAY_S, self.step_s), int(self.model["rows"]))

    def training_input(self, history: Floats, noise: Floats) -> Arrays:
        """The argument of `fit`. `noise` is the change in each metric that is too small to matter."""
        return {"history": history, "noise": noise, "step_s": np.array(self.step_s)}

    @staticmethod
    @abstractmethod
    def fit(training_input: Arrays) -> Arrays:
        """Makes a model, with at least what `describe` gives. This is the part that runs in the worker."""

    def adopt(self, model: Arrays) -> None:
        self.model = model

    @abstractmethod
    def observe(self, rows: Floats) -> Verdicts:
        """Judges the next rows. How they are split between calls makes no difference."""

    def _unjudged(self, rows: Floats) -> Verdicts:
        quiet = np.zeros(len(rows), bool)
        return Verdicts(np.zeros(len(rows)), quiet, quiet, np.full_like(rows, np.nan), np.zeros_like(rows))


def describe(history: Floats) -> Arrays:
    """A metric that is constant, or seldom known, has no `spread`: it is NaN, and so are its deviations."""
    mean = mean_of_known(history)
    spread = np.sqrt(mean_of_known((history - mean) ** 2))
    is_usable = (np.isfinite(history).sum(axis=0) >= LEAST_ROWS / 2) & (spread > 1e-9 * np.abs(mean))
    return {"mean": mean, "spread": np.where(is_usable, spread, np.nan), "rows": np.array(len(history))}


def deviations_of(rows: Floats, model: Arrays) -> Floats:
    return np.asarray((rows - model["mean"]) / model["spread"])
