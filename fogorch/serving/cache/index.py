"""Finds the entries whose codes are nearest. When it is full, the one unused for longest makes room."""

from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fogorch.serving.cache.encoder import BITS, Code

MAX_BYTES = 512 * 2**20

_ROUGH_WORDS, _CANDIDATES = 3, 256

V = TypeVar("V")


class Neighbour(NamedTuple, Generic[V]):
    distance: int
    value: V


class Index(Generic[V]):
    """Entries fill the first rows without gaps, so a search reads no empty ones."""

    def __init__(self, capacity: int) -> None:
        self._codes = np.zeros((capacity, BITS // 64), np.uint64)
        self._rough = np.zeros((_ROUGH_WORDS, capacity), np.uint64)
        self._values: list[tuple[V, int]] = []
        self._rows: OrderedDict[bytes, int] = OrderedDict()
        self._size_bytes = 0

    def __len__(self) -> int:
        return len(self._values)

    def nearest(self, code: Code, count: int) -> list[Neighbour[V]]:
        """The nearest first. An exact match comes alone. Among many entries, a near one may be overlooked."""
        if (row := self._rows.get(code.tobytes())) is not None:
            rows = np.array([row])
        else:
            rows = self._candidates(code) if len(self) > 8 * _CANDIDATES else np.arange(len(self))
        distances = np.bitwise_count(self._codes[rows] ^ code).sum(axis=1)
        best = np.argsort(distances, kind="stable")[:count]
        for row in rows[best[::-1]]:
            self._rows.move_to_end(self._codes[row].tobytes())
        return [Neighbour(int(distances[at]), self._values[rows[at]][0]) for at in best]

    def add(self, code: Code, value: V, size_bytes: int) -> None:
        if (key := code.tobytes()) in self._rows:
            self._remove(key)
        while self._rows and (len(self) == len(self._codes) or self._size_bytes + size_bytes > MAX_BYTES):
            self._remove(next(iter(self._rows)))
        self._place(code, len(self))
        self._values.append((value, size_bytes))
        self._size_bytes += size_bytes

    def _candidates(self, code: Code) -> np.typing.NDArray[np.intp]:
        rough = np.zeros(len(self), np.uint8)
        for words, own in zip(self._rough, code, strict=False):
            rough += np.bitwise_count(words[: len(self)] ^ own)
        radius = np.searchsorted(np.bincount(rough[::8]).cumsum(), _CANDIDATES // 8)
        return np.flatnonzero(rough <= np.uint8(radius))

    def _remove(self, key: bytes) -> None:
        row, last = self._rows.pop(key), len(self) - 1
        self._size_bytes -= self._values[row][1]
        if row != last:
            self._place(self._codes[last], row)
            self._values[row] = self._values[last]
        self._values.pop()

    def _place(self, code: Code, row: int) -> None:
        self._codes[row], self._rough[:, row] = code, code[:_ROUGH_WORDS]
        self._rows[code.tobytes()] = row
