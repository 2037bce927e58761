"""Keeps nodes with unlike data from pulling a model apart.

Left alone, each node walks towards its own best model, and the mean of those is not the best for all. So a
node remembers how the merged model differed from what it had sent, and leans that way in its next training.
This is the idea of SCAFFOLD (Karimireddy et al., 2020), in a form that sends nothing extra.
"""

import numpy as np

from fogorch.learning.arrays import Arrays

_GAIN = 0.5
_KEPT = 0.97
_FARTHEST = 2
"""In multiples of the node's own step. A base from further off must be a rollback or a lie."""


class Drift:
    def __init__(self) -> None:
        self._lean: Arrays = {}
        self._last: tuple[int, Arrays, Arrays] | None = None

    def lean_for(self, number: int, base: Arrays) -> Arrays:
        """What to add to the weights in the course of this round's training."""
        gain, sent = 0.0, base
        if self._last and self._last[0] == number - 1:
            _, before, sent = self._last
            if _distance(before, base) and (gap := _distance(sent, base)):
                gain = _GAIN * min(1, _FARTHEST * _distance(before, sent) / gap)
        self._last = None
        self._lean = {
            name: _KEPT * self._lean.get(name, 0) + gain * (array - sent[name])
            for name, array in base.items()
        }
        return self._lean

    def note(self, number: int, base: Arrays, sent: Arrays) -> None:
        self._last = (number, base, sent) if np.isfinite(_distance(base, sent)) else None


def _distance(one: Arrays, other: Arrays) -> float:
    return float(np.sqrt(sum(np.square(one[name] - other[name], dtype=float).sum() for name in one)))
