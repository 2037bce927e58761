"""Keeps a transfer from filling the queue at the slowest link, where it would delay probes and leases.

A transfer has one call under way at a time, so no more than one piece of it is ever in that queue. The pieces
grow or shrink until a call takes a set time longer than an empty one, much as LEDBAT's window does.
"""

import math

from fogorch.records.blobs import ChunkRange

MAX_PIECE_BYTES = 2**20

_MIN_PIECE_BYTES, _FIRST_PIECE_BYTES = 512, 4096
_GROWTH = 1.25
"""It is low, since a shaper lets a burst through before it shows its speed."""
_HEADERS = 1.06
"""What TCP and TLS make of a byte. A metered link counts those too."""


class Pacer:
    def __init__(self) -> None:
        self.piece_bytes = _FIRST_PIECE_BYTES
        self._quickest_s = math.inf

    @property
    def is_timed(self) -> bool:
        return self._quickest_s < math.inf

    def note_round_trip(self, took_s: float) -> None:
        self._quickest_s = min(self._quickest_s, took_s)

    def note_piece(self, size_bytes: int, took_s: float, queue_s: float) -> None:
        """`queue_s` is the most that a piece is to add to anyone's round trip."""
        self.note_round_trip(took_s)
        fitting = size_bytes * queue_s / max(took_s - self._quickest_s, 1e-6)
        if fitting < size_bytes or 2 * size_bytes > self.piece_bytes:  # A scrap that is in time says little.
            wanted = max(self.piece_bytes / 2, min(fitting, self.piece_bytes * _GROWTH))
            self.piece_bytes = int(max(_MIN_PIECE_BYTES, min(wanted, MAX_PIECE_BYTES)))

    def note_silence(self) -> None:
        self.piece_bytes = min(_FIRST_PIECE_BYTES, max(_MIN_PIECE_BYTES, self.piece_bytes // 2))

    def take_piece(self, wanted: list[ChunkRange]) -> tuple[ChunkRange, ...]:
        """Takes as much from the start of `wanted` as one call is to carry."""
        taken, room = [], self.piece_bytes
        while wanted and room:
            first = wanted.pop(0)
            if first.length > room:
                wanted.insert(0, ChunkRange(first.digest, first.offset + room, first.length - room))
            taken.append(ChunkRange(first.digest, first.offset, min(first.length, room)))
            room -= taken[-1].length
        return tuple(taken)


class RateLimit:
    """Transfers share it: each waits until all that has been sent is paid for."""

    def __init__(self) -> None:
        self._paid_at = -math.inf

    def pause_s(self, size_bytes: int, bytes_per_s: int, sent_at: float) -> float:
        """Returns how long after `sent_at` the next bytes may follow these. A rate of 0 is no limit."""
        if not bytes_per_s:
            return 0.0
        self._paid_at = max(self._paid_at, sent_at) + _HEADERS * size_bytes / bytes_per_s
        return self._paid_at - sent_at
