"""Hashes a picture to bits, whose Hamming distance grows with the logarithm of the difference in colour.

Each bit says in which of alternating stripes a random projection of a thumbnail falls. The stripes' widths
span three decades, so the code tells a sensor's noise from a passing car, and that from another scene.
Nothing is trained, so it suits any camera.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BITS = 1024

Code = NDArray[np.uint64]

_SIDE = 56
_NUMBERS = 3 * _SIDE * _SIDE
_NARROWEST, _WIDEST = 1e-3, 1.0

_rng = np.random.default_rng(0)
_SIGNS = _rng.choice([-1.0, 1.0], _NUMBERS) * np.sqrt(2 / _NUMBERS)
_SHIFTS = 2 * _rng.random(BITS)
# Each word of the code has stripes of all widths, so any part of it gives a rough distance.
_WIDTHS = np.geomspace(_NARROWEST, _WIDEST, BITS).reshape(64, -1).T.ravel()


def thumbnail(planes: NDArray[Any]) -> NDArray[np.float64]:
    """The mean of each cell of a grid, by channel, row and column."""
    for axis in (1, 2):
        edges = np.arange(_SIDE + 1) * planes.shape[axis] // _SIDE
        cells = np.maximum(np.diff(edges), 1).reshape(-1, *[1] * (2 - axis))
        planes = np.add.reduceat(planes, edges[:-1], axis, np.float32) / cells
    return np.broadcast_to(planes, (3, _SIDE, _SIDE))


def encode(colours: NDArray[Any]) -> Code:
    """Hashes a `thumbnail` whose colours are from 0 to 1."""
    # Random signs and a Fourier transform project as a random matrix would, in a hundredth of the time.
    projections = np.fft.rfft(colours.ravel() * _SIGNS)[1 : BITS + 1].real
    return np.packbits((projections / _WIDTHS + _SHIFTS) % 2 >= 1).view(np.uint64)
