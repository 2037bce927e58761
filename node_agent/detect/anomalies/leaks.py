"""Finds a leak that was there from the start, and that a detector has therefore learnt as normal."""

import numpy as np

from fogorch.learning.arrays import Floats

_PARTS = 6
_LEAST_GROWTH = 16
"""In units of noise."""


def grows_steadily(amounts: Floats, noise: float) -> bool:
    """It has grown by half and in every part of its history, and is not levelling off as a cache would."""
    known = amounts[np.isfinite(amounts)]
    if len(known) < _PARTS:
        return False
    lows = np.array([part.min() for part in np.array_split(known, _PARTS)])
    steps = np.diff(lows)
    is_large = steps.sum() > max(lows[0] / 2, _LEAST_GROWTH * noise)
    return bool(is_large and steps.min() > steps.mean() / 2)
