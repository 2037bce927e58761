"""An extended isolation forest in flat form: a few arrays that NumPy alone can score."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fogorch.learning.arrays import Arrays, Floats

Indices = NDArray[np.integer[Any]]
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, slots=True)
class Forest:
    """The nodes of all trees, numbered through. A node cuts along a mix of two columns.

    A row goes to the first of a node's `children` if that mix is at most its `cut`, and else to the second. A
    leaf is its own child, and its `cut` holds its path length over that of an average row.
    """

    roots: Indices
    columns: Indices
    weights: NDArray[np.float32]
    cuts: NDArray[np.float32]
    children: Indices

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Forest:
        return cls(*(arrays[field.name] for field in fields(cls)))

    def to_arrays(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def score(self, rows: Floats) -> Floats:
        """Near 1 for a row that few cuts isolate, and below 0.5 for an ordinary one."""
        parts = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return np.concatenate([2.0 ** -self.cuts[self._leaves(part)].mean(1, float) for part in parts])

    def _leaves(self, rows: Floats) -> Indices:
        nodes = np.tile(self.roots, (len(rows), 1))
        row = np.arange(len(rows))[:, None, None]
        while True:
            terms = rows[row, self.columns[nodes]] * self.weights[nodes]
            goes_right = terms[..., 0] + terms[..., 1] > self.cuts[nodes]
            below = self.children[nodes, goes_right.view(np.int8)]
            if np.array_equal(below, nodes):
                return nodes
            nodes = below
