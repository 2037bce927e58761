"""A small quantile network. It sees one axis of one service at a time, and its CPU and memory chart.

It works on logarithms, and outputs no amount as such. For each quantile it outputs a shift and a mix of
four marks: the last sample, the week's mean, the week's peak and what was asked for. So it can say "back at
its peak" exactly, and stays sensible for services of a size that it has never seen.
"""

from __future__ import annotations  # Or they would load numpy.random, which only the worker needs.

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fogorch.learning import models
from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator.charts import CPU, LEVEL_0, MEMORY, Chart
from fogorch.learning.estimator.summaries import Stat
from fogorch.learning.messages import Model
from fogorch.learning.reasons import DropReason, InvalidModelError
from fogorch.spec.resources import AXES

QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.85, 0.92, 0.96, 0.98, 0.99, 0.997, 0.999])
SOON, LATER = 0, 1
"""The horizons: a sample of the next hour, and one of the next week."""

Singles = NDArray[np.float32]

_LEAST = 1 / 8
"""A share of level 0. Differences smaller than this do not matter."""
_ASKED, _LIMIT = Stat.COUNT, Stat.COUNT + 1
_MARKS = [Stat.LAST, Stat.MEAN, Stat.PEAK, _ASKED]
_FLAGGED = [Stat.LAST, Stat.YESTERDAY, Stat.MEAN, _LIMIT]
_SIZES = [CPU, MEMORY]
_INPUTS = _LIMIT + 1 + len(_FLAGGED) + 4 + len(AXES) + len(_SIZES)
_OUTPUTS = 2 * len(QUANTILES)
_WIDTHS = (_INPUTS, 32, 32, _OUTPUTS * (1 + len(_MARKS)))
_FORMS = {
    f"{kind}{layer}": (shape, np.dtype(np.float32))
    for layer, sizes in enumerate(pairwise(_WIDTHS))
    for kind, shape in (("weights", sizes), ("bias", sizes[1:]))
}
_SHIFT = 0.25
_FARTHEST = 30
_BATCH = 256
_STEEPEST = 0.25
_LEVELS = np.tile(QUANTILES, 2).astype(np.float32)
_EMPHASIS = 1 / np.sqrt(_LEVELS * (1 - _LEVELS))
"""Without it the high quantiles, which matter most, would hardly count in the loss."""


class Examples(NamedTuple):
    """One row each. `targets` has a later sample for each horizon, on the scale of the network's output."""

    features: Singles
    targets: Singles

    def where(self, chosen: NDArray[Any]) -> Examples:
        return Examples(self.features[chosen], self.targets[chosen])


def untrained(seed: int = 0) -> Arrays:
    rng, weights = np.random.default_rng(seed), {}
    for layer, (inputs, outputs) in enumerate(pairwise(_WIDTHS)):
        scale = np.sqrt(2 / inputs) * (0.1 if outputs == _WIDTHS[-1] else 1)
        weights[f"weights{layer}"] = (scale * rng.normal(size=(inputs, outputs))).astype(np.float32)
        weights[f"bias{layer}"] = np.zeros(outputs, np.float32)
    return weights


def weights_in(model: Model) -> Arrays:
    """Raises `InvalidModelError`. One of 0.1.0 lacks the last inputs, and goes on ignoring them."""
    weights = models.unpack(model, like=None)
    if np.shape(weights.get("weights0", ())) == (_INPUTS - len(_SIZES), _WIDTHS[1]):
        weights["weights0"] = np.pad(weights["weights0"], ((0, len(_SIZES)), (0, 0)))
    if {name: (array.shape, array.dtype) for name, array in weights.items()} != _FORMS:
        raise InvalidModelError(DropReason.WRONG_SHAPES)
    return weights


def predict(weights: Arrays, summaries: Floats, chart: Chart) -> Floats:
    """Amounts, in the shape (..., axis, horizon, quantile)."""
    features, anchors = _encode(summaries, chart)
    logs = outputs_for(weights, features) + anchors[..., None, None]
    return np.asarray(np.maximum(0, np.exp(logs) - _LEAST) * LEVEL_0[:, None, None])


def outputs_for(weights: Arrays, features: Singles) -> Singles:
    """On the scale of targets, in the shape (..., horizon, quantile)."""
    with np.errstate(all="ignore"):  # Weights from a stranger may overflow.
        outputs = _Pass(weights, features.reshape(-1, features.shape[-1])).outputs
    outputs = np.fmax(-_FARTHEST, np.fmin(outputs, _FARTHEST))
    return np.sort(outputs.reshape(*features.shape[:-1], 2, len(QUANTILES)))


def examples_of(summaries: Floats, chart: Chart, outcomes: Floats) -> Examples:
    """`outcomes` has the shape (..., axis, horizon), and so a target is NaN where it is unknown."""
    features, anchors = _encode(summaries, chart)
    return Examples(features, (_logs(outcomes) - anchors[..., None]).astype(np.float32))


def loss(weights: Arrays, examples: Examples) -> float:
    """The pinball loss. It is infinite for weights that overflow."""
    with np.errstate(all="ignore"):
        errors = examples.targets.repeat(len(QUANTILES), axis=1) - _Pass(weights, examples.features).outputs
        mean = (errors * (_LEVELS - (errors < 0)) * _EMPHASIS).mean(dtype=float)
    return float(mean) if np.isfinite(mean) else np.inf


def train(weights: Arrays, examples: Examples, steps: int, rate: float, rng: np.random.Generator) -> Arrays:
    """Adam, with a rate that falls to 0."""
    weights = {name: array.copy() for name, array in weights.items()}
    means, squares = ({name: np.zeros_like(array) for name, array in weights.items()} for _ in range(2))
    for step in range(1, steps + 1):
        pace = rate * min(1, step / 10) * (1 - step / (steps + 1)) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        for name, gradient in _gradients(weights, examples, rng).items():
            means[name] += 0.1 * (gradient - means[name])
            squares[name] += 0.01 * (gradient**2 - squares[name])
            weights[name] -= pace * means[name] / (np.sqrt(squares[name]) + 1e-8)
    return weights


def descend(
    weights: Arrays, examples: Examples, lean: Arrays, steps: int, rate: float, rng: np.random.Generator
) -> Arrays:
    """For a node's part of a round, with `lean` added along the way.

    It has momentum alone. Adam scales each node's steps in another way, and their mean then leads nowhere.
    """
    weights = {name: array.copy() for name, array in weights.items()}
    speeds = {name: np.zeros_like(array) for name, array in weights.items()}
    for step in range(1, steps + 1):
        fall = 1 - step / (steps + 1)
        gradients = _gradients(weights, examples, rng)
        excess = max(1, sum(float(np.square(each).sum()) for each in gradients.values()) ** 0.5 / _STEEPEST)
        for name, gradient in gradients.items():
            speeds[name] = 0.9 * speeds[name] + gradient / excess
            weights[name] += fall * (2 / steps * lean.get(name, 0) - rate * speeds[name])
    return weights


def _gradients(weights: Arrays, examples: Examples, rng: np.random.Generator) -> Arrays:
    batch = examples.where(rng.integers(len(examples.targets), size=_BATCH))
    return dict(_Pass(weights, batch.features).gradients(batch.targets))


def _logs(amounts: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(amounts, 0) / LEVEL_0[:, None] + _LEAST))


def _encode(summaries: Floats, chart: Chart) -> tuple[Singles, Floats]:
    """Features, and the anchor that they and the outputs are relative to: the best guess that there is."""
    shape = (*summaries.shape[:-1], 1)
    asked, limits, levels = (
        np.broadcast_to(a[..., None], shape) for a in (chart.asked, chart.limits, chart.levels)
    )
    logs = _logs(np.concatenate([summaries[..., : Stat.COUNT], asked, limits], axis=-1))
    known, anchors = np.isfinite(logs), logs[..., _ASKED]
    for stat in (Stat.MEAN, Stat.HOUR_MEAN, Stat.LAST):
        anchors = np.where(known[..., stat], logs[..., stat], anchors)
    features = [
        np.arcsinh(4 * np.where(known, logs - anchors[..., None], 0)) / 2,  # Fine near 0, and coarse far off.
        known[..., _FLAGGED],
        np.isfinite(levels),
        np.log1p(np.fmax(0, summaries[..., [Stat.COUNT]])) / 4,
        anchors[..., None] / 4,
        logs[..., [_ASKED]] / 4,
        np.broadcast_to(np.eye(len(AXES)), (*anchors.shape, len(AXES))),
        np.broadcast_to(logs[..., None, _SIZES, _ASKED] / 4, (*anchors.shape, len(_SIZES))),
    ]
    return np.concatenate(features, axis=-1, dtype=np.float32), anchors


class _Pass:
    """One pass forward, which keeps what the way back needs."""

    def __init__(self, weights: Arrays, features: Singles) -> None:
        self._weights, self._inputs = weights, [features]
        for layer in range(len(_WIDTHS) - 1):
            sums = self._inputs[-1] @ weights[f"weights{layer}"] + weights[f"bias{layer}"]
            self._inputs.append(np.maximum(0, sums))
        # With the marks on the first axis, each step is one pass over memory.
        parts = sums.reshape(len(features), 1 + len(_MARKS), _OUTPUTS).swapaxes(0, 1).copy()
        shifts, votes = parts[0], parts[1:]
        self._shares = np.exp(votes - votes.max(axis=0))
        self._shares /= self._shares.sum(axis=0)
        self._marks = np.sinh(2 * features[:, _MARKS].T[..., None]) / 4
        self._mixes = (self._shares * self._marks).sum(axis=0)
        self.outputs: Singles = self._mixes + _SHIFT * shifts

    def gradients(self, targets: Singles) -> Iterator[tuple[str, Singles]]:
        is_over = self.outputs > targets.repeat(len(QUANTILES), axis=1)
        slopes = ((is_over - _LEVELS) * _EMPHASIS / is_over.size).astype(self.outputs.dtype)
        back = np.hstack([slopes * _SHIFT, *(slopes * self._shares * (self._marks - self._mixes))])
        for layer in reversed(range(len(_WIDTHS) - 1)):
            yield f"weights{layer}", self._inputs[layer].T @ back
            yield f"bias{layer}", back.sum(axis=0)
            back = back @ self._weights[f"weights{layer}"].T * (self._inputs[layer] > 0)
