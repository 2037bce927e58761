"""Merges the answers of a picture's neighbours into one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fogorch.serving.cache.hit_policy import FARTHEST, Evidence
from fogorch.serving.cache.index import Neighbour
from fogorch.serving.models.base import Tensors, are_scores, probabilities

NEIGHBOURS = 8

_FADE_BITS, _SURPRISE_FADE_BITS = 10, 30
_DUPLICATES = 10
_BITS_TO_MOVE_BY_E = 370
_LEAST_CHANCE, _LEAST_SPREAD = 1e-9, 0.01


class Entry(NamedTuple):
    """Only a classifier's answer has a `label`, and only one that was guessed at has a `surprise`."""

    outputs: Tensors
    label: int | None = None
    confidence: float = 1
    surprise: float | None = None

    @classmethod
    def of(cls, outputs: Tensors) -> "Entry":
        if not (outputs and are_scores(scores := _first(outputs))):
            return cls(outputs)
        return cls(outputs, int(scores.argmax()), float(probabilities(scores).max()))


class Guess(NamedTuple):
    entry: Entry
    distance: int
    evidence: Evidence | None = None

    def surprise_at(self, truth: Entry) -> float | None:
        """How far the best classes' odds have moved, as a logarithm that is 0 if usual for the distance."""
        if not self.evidence or truth.label is None or self.distance > FARTHEST:
            return None
        guessed, real = (probabilities(_first(each.outputs)) + _LEAST_CHANCE for each in (self.entry, truth))
        if guessed.shape != real.shape:
            return None
        spread = np.log(real / guessed)[np.argsort(-guessed)[:_DUPLICATES]].std()
        return math.log(spread + _LEAST_SPREAD) - (self.distance - _BITS_TO_MOVE_BY_E) / 100


def guess_from(neighbours: Sequence[Neighbour[Entry]]) -> Guess:
    """Scores are averaged by confidence and nearness. All other outputs are the nearest one's."""
    distance, nearest = neighbours[0]
    if nearest.label is None or not distance:
        return Guess(nearest, distance)
    name, like = next(iter(nearest.outputs.items()))
    alike = [
        n for n in neighbours if n.value.label is not None and _first(n.value.outputs).shape == like.shape
    ]
    weights = np.array([n.value.confidence * np.exp((distance - n.distance) / _FADE_BITS) for n in alike])
    scores = weights / weights.sum() @ np.array([_first(n.value.outputs).ravel() for n in alike])
    second, best = np.partition(probabilities(scores), -2)[-2:].tolist()
    outputs = {**nearest.outputs, name: scores.astype(like.dtype).reshape(like.shape)}
    evidence = Evidence(distance, best, second, _mean_surprise(alike))
    return Guess(Entry(outputs, int(scores.argmax()), best), distance, evidence)


def _mean_surprise(neighbours: Sequence[Neighbour[Entry]]) -> float:
    """It is weighted by nearness, and drawn towards 0 while there are few."""
    total, weights = 0.0, 0.5
    for distance, entry in neighbours:
        if entry.surprise is not None:
            weight = math.exp((neighbours[0].distance - distance) / _SURPRISE_FADE_BITS)
            total, weights = total + weight * entry.surprise, weights + weight
    return total / weights


def _first(outputs: Tensors) -> np.typing.NDArray[np.floating]:
    return next(iter(outputs.values()))
