"""What the twin knows. All of it is in memory, and bounded."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from fogorch.errors import InputError
from fogorch.serving import protocol

MAX_RESOURCES = 10_000
MAX_VALUE_BYTES = 16 * 1024
MAX_BYTES = 64 * 2**20
CHANGES_KEPT = 2000
LONGEST_NAME = 128

_BYTES_PER_READING = 200


class ResourcePath(NamedTuple):
    provider: str
    service: str
    resource: str


@dataclass(frozen=True, slots=True)
class Update:
    """With no `time`, it is from now."""

    place: ResourcePath
    value: Any
    time: float | None = None
    unit: str = ""


@dataclass(frozen=True, slots=True)
class Reading:
    """Its value is kept as JSON, whose size is known."""

    number: int
    place: ResourcePath
    json: bytes
    time: float
    unit: str

    @property
    def size_bytes(self) -> int:
        return len(self.json) + _BYTES_PER_READING


class Twin:
    """Past its limits it forgets history first, and then the resources that have been silent longest."""

    def __init__(self, history: int) -> None:
        self.first = self.last = time.time_ns() // 1000
        """The latest change's number. It starts from the clock, so a restart uses none again."""
        self._history = history
        self._resources: OrderedDict[ResourcePath, deque[Reading]] = OrderedDict()
        self._with_history: OrderedDict[ResourcePath, deque[Reading]] = OrderedDict()
        self._changes: deque[Reading] = deque(maxlen=CHANGES_KEPT)
        self._size_bytes = 0
        self._lock = threading.Lock()

    def apply(self, updates: Iterable[Update]) -> None:
        """Applies all of the updates, or none if one is refused."""
        encoded = [(update, _encode(update)) for update in updates]
        with self._lock:
            for update, json in encoded:
                self.last += 1
                at = time.time() if update.time is None else update.time
                self._add(Reading(self.last, update.place, json, at, update.unit))

    def latest(self, *names: str) -> list[Reading]:
        """The latest reading of each resource whose path starts with `names`."""
        with self._lock:
            found = [
                readings[-1] for place, readings in self._resources.items() if place[: len(names)] == names
            ]
        return sorted(found, key=lambda reading: reading.place)

    def history(self, place: ResourcePath) -> list[Reading]:
        with self._lock:
            return list(self._resources.get(place, ()))

    def changes(self, after: int) -> tuple[list[Reading], bool]:
        """Also says whether some since then are no longer kept."""
        with self._lock:
            count = self.last - after if after <= self.last else len(self._changes) + 1
            older = len(self._changes) - count
            return list(islice(self._changes, max(0, older), None)), older < 0

    def _add(self, reading: Reading) -> None:
        readings = self._resources.setdefault(reading.place, deque())
        self._resources.move_to_end(reading.place)
        readings.append(reading)
        self._changes.append(reading)
        self._size_bytes += reading.size_bytes
        if len(readings) > self._history:
            self._size_bytes -= readings.popleft().size_bytes
        if len(readings) > 1:
            self._with_history.setdefault(reading.place, readings)
        while self._size_bytes > MAX_BYTES and self._with_history:
            place, older = self._with_history.popitem(last=False)
            self._size_bytes -= older.popleft().size_bytes
            if len(older) > 1:
                self._with_history[place] = older
        while len(self._resources) > MAX_RESOURCES or self._size_bytes > MAX_BYTES:
            place, oldest = self._resources.popitem(last=False)
            self._with_history.pop(place, None)
            self._size_bytes -= sum(each.size_bytes for each in oldest)


def _encode(update: Update) -> bytes:
    for name in update.place:
        if not 0 < len(name) <= LONGEST_NAME or "/" in name or not name.isprintable() or name in (".", ".."):
            raise InputError(
                f"{name[:40]!r} is no name: use up to {LONGEST_NAME} printable characters, and no /"
            )
    if len(json := protocol.dumps(update.value)) > MAX_VALUE_BYTES:
        raise InputError(f"the value of {update.place.resource} takes over {MAX_VALUE_BYTES:,} bytes")
    return json
