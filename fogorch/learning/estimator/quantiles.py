"""A distribution of use, as the network's quantiles. Each stands for the band of time around it."""

from __future__ import annotations  # Or they would load numpy.random, which only the worker needs.

from collections.abc import Sequence

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.network import QUANTILES, Singles

_EDGES = np.concatenate([[0], (QUANTILES[1:] + QUANTILES[:-1]) / 2, [1]])
CHANCES = np.diff(_EDGES)
"""How much of the time each quantile stands for."""


def index_of(share: float) -> int:
    """Of the lowest quantile that covers that share of the time, or else of the highest."""
    return min(int(np.searchsorted(QUANTILES, share - 1e-9)), len(QUANTILES) - 1)


def mixture(parts: Sequence[Floats], weights: Sequence[Floats]) -> Floats:
    """The weights add up to 1. Each band gets the mean of what falls into it, so no rare peak is lost."""
    values = np.concatenate(parts, axis=-1)
    chances = np.concatenate([weight[..., None] * CHANCES for weight in weights], axis=-1)
    order = values.argsort(axis=-1)
    values, chances = (np.take_along_axis(each, order, axis=-1) for each in (values, chances))
    starts = chances.cumsum(axis=-1) - chances
    below_edges = np.clip(_EDGES[:, None] - starts[..., None, :], 0, chances[..., None, :])
    return np.asarray((np.diff(below_edges, axis=-2) @ values[..., None])[..., 0] / CHANCES)


def quantiles_of(series: Floats) -> Floats:
    """Of the known samples, by axis. With none they are 0."""
    ordered, counts = np.sort(series.T), np.isfinite(series).sum(axis=0)
    if not counts.any():
        return np.zeros((len(counts), len(QUANTILES)))
    return np.fmax(0, np.take_along_axis(ordered, (QUANTILES * counts[:, None]).astype(int), axis=1))


def drawn(quantiles: Singles, rng: np.random.Generator) -> Singles:
    """One value for each row, so that the row's quantiles are those of the draw. The ends run on straight."""
    shares = rng.random(len(quantiles))
    below = np.clip(np.searchsorted(QUANTILES, shares) - 1, 0, len(QUANTILES) - 2)
    low, high = (quantiles[np.arange(len(quantiles)), index] for index in (below, below + 1))
    return np.asarray(
        low + (high - low) * (shares - QUANTILES[below]) / np.diff(QUANTILES)[below], np.float32
    )
