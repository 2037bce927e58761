"""Corrects a node's estimates by its own errors, so that the risk holds even if the model is poor.

This is adaptive conformal prediction (Gibbs and Candès, 2021), as it tracks a quantile: a scale on the pooled
estimate rises with each sample that exceeds it, and sinks a little with each that does not. Nothing in it
comes from another node, or goes to one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fogorch.learning.arrays import Floats, Mask
from fogorch.learning.estimator.charts import IS_AMOUNT
from fogorch.learning.estimator.summaries import WEEK

FIRST_SCALE = np.where(IS_AMOUNT, 1, 1.1)
_LOWEST, _HIGHEST = 1, 2
_STEP = 0.02
_AIM = 0.5
"""A share of the risk. Work that was admitted stays, so a node has to stop short of its promise."""
_NEGLIGIBLE = 0.05
"""A share of the node. To be wrong about a service that is nearly idle says little about the others."""


@dataclass(frozen=True, slots=True)
class Calibration:
    """Of the `samples` in which the node had work, the shares in which it `exceeded` and was `short`.

    It exceeded its estimate for that work, or was short of CPU or memory. Both cover about the last week.
    """

    scale: tuple[float, ...] = tuple(FIRST_SCALE.tolist())
    samples: int = 0
    exceeded: float = 0.0
    short: float = 0.0

    def misses(self, load: Floats, estimate: Floats, is_short: Mask) -> Mask:
        """`load` and `estimate` are shares of the node. What is wanted beyond it cannot be measured."""
        promised = self.scale * estimate
        return np.asarray((load > promised + _NEGLIGIBLE) | (is_short & (promised <= 1)))

    def after(self, load: Floats, estimate: Floats, is_short: Mask, risk: float) -> Calibration:
        misses = self.misses(load, estimate, is_short)
        scale = np.minimum(np.maximum(self.scale * np.exp(_STEP * (misses - _AIM * risk)), _LOWEST), _HIGHEST)
        samples = min(self.samples + 1, WEEK)
        exceeded = self.exceeded + (bool(misses.any()) - self.exceeded) / samples
        short = self.short + (bool(is_short.any()) - self.short) / samples
        return Calibration(tuple(scale.tolist()), samples, exceeded, short)
