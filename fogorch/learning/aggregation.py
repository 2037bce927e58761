"""Makes one model of many, while some of those who took part are broken or lie.

A leader does this for its zone and the controller for the zones. Each level withstands a minority.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fogorch.core.errors import ProtocolError
from fogorch.learning import models
from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.messages import MAX_COUNT, Update

STALE = "a stale round"
OUTLIER = "far from the others"

_WEIGHT_CAP = 2
_FARTHEST = 2.5
_LONGEST = 1.5


class Contribution(NamedTuple):
    weights: Arrays
    samples: int


class Merged(NamedTuple):
    weights: Arrays
    samples: int
    outliers: tuple[str, ...]


def contribution_of(update: Update, base: Arrays) -> Contribution | None:
    """None if it has nothing to give. Raises `ProtocolError`, with the reason to count it under."""
    if update.model and not update.samples:
        raise ProtocolError("no samples")
    return Contribution(models.unpack(update.model, base), update.samples) if update.model else None


def merge(base: Arrays, contributions: Mapping[str, Contribution]) -> Merged:
    """The mean of the steps away from `base`, weighted by samples.

    A step far from the median step is left out, a long one is shortened, and no claim of samples counts for
    more than twice the median one. Of an even number the lower median is taken, so one of two cannot set it.
    """
    names = sorted(contributions)
    steps = np.array([_flat(contributions[name].weights, base) - _flat(base, base) for name in names])
    samples = np.array([contributions[name].samples for name in names], float)
    lengths, distances = (np.linalg.norm(rows, axis=1) for rows in (steps, steps - np.median(steps, axis=0)))
    usual = _median(lengths)
    is_kept = (distances <= _FARTHEST * _median(distances)) | (distances <= usual)
    shares = np.minimum(samples, _WEIGHT_CAP * _median(samples)) * is_kept
    scales = np.divide(_LONGEST * usual, lengths, out=np.ones(len(names)), where=lengths > _LONGEST * usual)
    merged = _flat(base, base) + (shares * scales / shares.sum()) @ steps
    parts = np.split(merged, np.cumsum([array.size for array in base.values()]))
    weights = {
        name: part.reshape(a.shape).astype(a.dtype)
        for (name, a), part in zip(base.items(), parts, strict=False)
    }
    return Merged(weights, int(min(shares.sum(), MAX_COUNT)), tuple(np.array(names)[~is_kept].tolist()))


def _flat(arrays: Arrays, order: Arrays) -> Floats:
    return np.concatenate([arrays[name].ravel() for name in order], dtype=float)


def _median(figures: Floats) -> float:
    return float(np.quantile(figures, 0.5, method="lower"))
