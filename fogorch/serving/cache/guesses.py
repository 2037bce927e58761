"""Merges the answers of a picture's neighbours into one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fogorch.serving.cache.index import Neighbour
from fogorch.serving.cache.judge import Evidence
from fogorch.serving.models.base import Tensors, are_scores, probabilities

NEIGHBOURS = 8

_FADE_BITS = 10


class Entry(NamedTuple):
    """One that is no classifier's answer has no `label`."""

    outputs: Tensors
    label: int | None = None
    confidence: float = 1

    @classmethod
    def of(cls, outputs: Tensors) -> "Entry":
        if not (outputs and are_scores(scores := _first(outputs))):
            return cls(outputs)
        return cls(outputs, int(scores.argmax()), float(probabilities(scores).max()))


class Guess(NamedTuple):
    entry: Entry
    distance: int
    evidence: Evidence | None = None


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
    return Guess(
        Entry(outputs, int(scores.argmax()), best), distance, Evidence(distance, best, second, len(alike))
    )


def _first(outputs: Tensors) -> np.typing.NDArray[np.floating]:
    return next(iter(outputs.values()))
