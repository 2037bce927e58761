"""Named NumPy arrays, which are all that models are made of. Nothing is ever pickled."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]


def to_bytes(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Arrays:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def mean_of_known(rows: Floats) -> Floats:
    """Down the rows, leaving out NaN. Unlike `nanmean`, it does not warn of a column with nothing else."""
    is_known = np.isfinite(rows)
    counts = is_known.sum(axis=0)
    return np.asarray(np.where(is_known, rows, 0).sum(axis=0) / np.where(counts, counts, np.nan))
