"""The model that a fleet begins with, and which charts it has had the chance to learn about."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator import network
from fogorch.learning.estimator.charts import Chart, level_of
from fogorch.learning.estimator.summaries import Indices
from fogorch.spec.resources import AXES
from fogorch.spec.stack import MAX_LEVEL

SUPPORT_SHAPE = (len(AXES), 2 * int(MAX_LEVEL) + 1)
_EACH_AXIS = np.arange(len(AXES))


@dataclass(frozen=True, eq=False)
class StartingModel:
    """`support` counts, for each axis and half level, the services that it was trained on."""

    weights: Arrays
    support: Floats

    @classmethod
    def trained_on(cls, charts: Iterable[Chart], weights: Arrays) -> StartingModel:
        support = np.zeros(SUPPORT_SHAPE)
        for chart in charts:
            support[_EACH_AXIS, _half_levels(chart)] += 1
        return cls(weights, support)

    @classmethod
    def untrained(cls) -> StartingModel:
        return cls.trained_on((), network.untrained())

    @property
    def is_trained(self) -> bool:
        return bool(self.support.any())

    def support_for(self, chart: Chart) -> Floats:
        """How many services that asked for about as much it was trained on, by axis."""
        return np.asarray(self.support[_EACH_AXIS, _half_levels(chart)])


def _half_levels(chart: Chart) -> Indices:
    return np.asarray(np.rint(2 * level_of(chart.asked)), int)
