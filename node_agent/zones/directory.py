"""A gateway's copy of the records that the whole fleet shares: zones, graphs, accounts and revocations.

Gateways read each other's logs of changes, so an idle fleet sends next to nothing however large it is. Zones
sit on a hash ring, which says whom to read from, and which zones keep a stack's home record.
"""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from random import Random
from typing import Any

from fogorch.codec.tags import FLEET_WIDE
from fogorch.records.zones import DirectorySync, FreeCapacity, ZoneRecord
from fogorch.security.signing import Signed, Verified
from fogorch.spec.ranking import weight
from fogorch.spec.resources import Resources
from node_agent.gossip.broadcast import PAGE_BYTES, size_of
from node_agent.store.digests import SALT_BITS, HashTree, checksum, is_checksum_of
from node_agent.store.opaque import FleetWideOpaque
from node_agent.store.records import Entry

_CAPACITIES_PER_MESSAGE = 8
_LOG_SLACK = 1000
_MAX_UNLISTED = 8


class ZoneDirectory:
    def __init__(self, rng: Random) -> None:
        self.entries: dict[str, Entry] = {}
        self.zone_records: dict[str, ZoneRecord] = {}
        self._tree = HashTree()
        self._rng = rng
        self._log_id = rng.getrandbits(64)
        self._log: list[str] = []
        self._ring: list[str] = []
        self._capacities: dict[str, tuple[float, Resources]] = {}

    @property
    def digest(self) -> int:
        return checksum(self._tree.root, self._rng.getrandbits(SALT_BITS))

    def add(self, key: str, entry: Verified[Any]) -> bool:
        old = self.entries.get(key)
        is_shared = type(entry.record) in FLEET_WIDE or isinstance(entry.record, FleetWideOpaque)
        if not is_shared or (old and entry.order <= old.order):
            return False
        self.entries[key] = entry
        self._tree.add(entry)
        if isinstance(entry.record, ZoneRecord):
            self.zone_records[entry.record.zone] = entry.record
        self._log.append(key)
        if len(self._log) > 2 * len(self.entries) + _LOG_SLACK:
            self._start_log()
        return True

    def drop(self, is_void: Callable[[Entry], bool]) -> None:
        """A zone stays in `zone_records` until it has a new record, as its other contacts still answer."""
        void = [key for key, entry in self.entries.items() if is_void(entry)]
        for key in void:
            self._tree.remove(self.entries.pop(key))
        if void:
            self._start_log()

    def forget(self, zone: str) -> None:
        """This is for a zone whose nodes have all been removed."""
        self.zone_records.pop(zone, None)
        self._ring = []

    def unseen(self, message: DirectorySync) -> Iterator[tuple[str, Signed]]:
        for key, signed in message.records.items():
            held = self.entries.get(key)
            if not held or held.signed.signature != signed.signature:
                yield key, signed

    def answer(self, question: DirectorySync, capacities: tuple[FreeCapacity, ...]) -> DirectorySync:
        """Returns one page of what has changed since the caller last read.

        A caller that is far behind in this log has mostly read the same in others. So it must first list
        what it holds, which is about a hundredth of the size.
        """
        position, end = question.position if question.log == self._log_id else 0, len(self._log)
        if is_checksum_of(self._tree.root, question.digest):
            position = end
        held, size, records = set(question.held), 0, {}
        must_list = question.digest and not held and end - position > _MAX_UNLISTED + len(self.entries) // 100
        while not must_list and position < end and size < PAGE_BYTES:
            key, position = self._log[position], position + 1
            if (entry := self.entries[key]).mark not in held:
                records[key] = entry.signed
                size += size_of([entry.signed])
        return DirectorySync(self._log_id, position, records, capacities, position < end, self.digest)

    def question(
        self, last: DirectorySync, own: Entry | None, capacities: tuple[FreeCapacity, ...]
    ) -> DirectorySync:
        """Continues from the partner's `last` answer, and sends the `own` record if their digests differ."""
        records = {own.key: own.signed} if own and not is_checksum_of(self._tree.root, last.digest) else {}
        held = tuple([entry.mark for entry in self.entries.values()]) if last.has_more else ()
        return DirectorySync(last.log, last.position, records, capacities, digest=self.digest, held=held)

    def successors(self, key: str) -> Iterator[str]:
        """Yields every zone, in the order in which they follow `key` on the ring."""
        if len(self._ring) < len(self.zone_records):
            self._ring = sorted(self.zone_records, key=_position)
        ring, start = self._ring, bisect(self._ring, weight("zones", key), key=_position)
        return (ring[(start + step) % len(ring)] for step in range(len(ring)))

    def free_capacity_of(self, zone: str, since: float) -> Resources | None:
        heard_at, largest = self._capacities.get(zone, (since, None))
        return largest if heard_at >= since else None

    def capacities_to_tell(self, own: FreeCapacity, now: float) -> tuple[FreeCapacity, ...]:
        known = list(self._capacities.items())
        others = self._rng.sample(known, min(_CAPACITIES_PER_MESSAGE - 1, len(known)))
        return (own, *(FreeCapacity(zone, largest, now - at) for zone, (at, largest) in others))

    def hear(self, capacities: Iterable[FreeCapacity], now: float) -> None:
        for each in capacities:
            measured_at = now - max(0.0, each.age_s)
            if each.zone in self.zone_records and self.free_capacity_of(each.zone, measured_at) is None:
                self._capacities[each.zone] = (measured_at, each.largest)

    def _start_log(self) -> None:
        self._log_id, self._log = self._rng.getrandbits(64), list(self.entries)


@lru_cache(maxsize=2**16)
def _position(zone: str) -> int:
    return weight("zones", zone)
