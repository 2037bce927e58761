"""A gateway publishes its zone's record, reads the records of the other zones, and calls them.

It stores nothing of its own. The zone's record store has a few zone records, from which the next gateway
finds the rest. Any contact of a zone can answer for it, so calls get through while its gateway is replaced.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from random import Random

from fogorch.errors import DeniedError, FogorchError, ProtocolError, UnreachableError
from fogorch.records.members import NodeRecord, node_key
from fogorch.records.revocations import Revocation
from fogorch.records.zones import Contact, DirectorySync, FreeCapacity, ZoneRecord, zone_key
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.messages import News, Wanted
from fogorch.security.rotation import Rotation
from fogorch.security.signing import Signed
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.gossip import broadcast
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.opaque import FleetWideOpaque
from node_agent.store.records import Entry, RecordStore, turn_of
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.transport.interface import Peer
from node_agent.transport.peers import Peers
from node_agent.zones import summary
from node_agent.zones.directory import ZoneDirectory

ZONES_IN_STORE = 8
_PARTNERS = 3
_PAGES_AT_ONCE = 16
_IDLE = 10
_LONGEST_GAP = 60
"""These two are multiples of `Timing.retry_s`."""

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Gateway:
    """Any node does this work when it is asked to, but only the zone's gateway does it all the time."""

    _zone: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _records: RecordStore
    _zone_tasks: ZoneTasks
    _membership: Membership
    _peers: Peers

    def __post_init__(self) -> None:
        self._is_synced = False
        """Whether it has read another gateway's log to the end."""
        self._directory: ZoneDirectory | None = None
        self._cursors: dict[str, DirectorySync] = {}
        self._silent_at: dict[str, float] = {}
        self._answered: dict[str, str] = {}
        self._ask_again = ""
        """A zone that had much news last time, and so stays a partner for one more turn."""
        self._published_at, self._gap_s = 0.0, 0.0
        self._wakeup = Wakeup()

    @property
    def directory(self) -> ZoneDirectory:
        if not self._directory:
            self._directory = ZoneDirectory(self._rng)
            for key, entry in self._records.entries.items():
                self._directory.add(key, entry)
            # This adds the zones whose records are void.
            self._directory.zone_records = self._records.other_zones | self._directory.zone_records
        return self._directory

    async def synced_directory(self) -> ZoneDirectory:
        """Reads from other gateways first, if this node has not done so yet."""
        if not self._is_synced:
            await self.read_partners()
        return self.directory

    async def run(self, each_turn: Callable[[], Awaitable[None]]) -> None:
        pause = 0
        while True:
            await sleep(self._timing.retry_s)  # While a zone forms, many nodes rank first for a moment.
            self._wakeup.clear()
            if not self._membership.is_gateway:
                self._directory, self._cursors, self._is_synced = None, {}, False
                while not self._membership.is_gateway:
                    await self._wakeup.wait()
                continue
            await self._introduce_to_contacts()
            is_busy = self._publish()
            is_busy |= await self.read_partners()
            await each_turn()
            pause = 0 if is_busy else min(pause + 1, _IDLE)  # News comes in bursts.
            if pause:
                await self._wakeup.wait_for(pause * self._timing.retry_s)

    async def call(self, zone: str, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        """Turns to the zone's next contact when one fails or is slow, and takes the first answer."""
        contacts = await self.contacts(zone)
        head_start_s = self._timing.call_timeout_s
        if zone in self._silent_at:
            head_start_s, timeout_s = 0, min(timeout_s, self._timing.call_timeout_s)

        async def attempt(contact: Contact) -> R:
            reply = await self._peers.call(Peer(contact.name, contact.address), call, argument, timeout_s)
            self._answered[zone] = contact.name
            self._silent_at.pop(zone, None)
            return reply

        try:
            return await _first_answer([partial(attempt, contact) for contact in contacts], head_start_s)
        except UnreachableError:
            self._silent_at[zone] = self._clock.now()
            if zone_key(zone) not in self.directory.entries and {c.name for c in contacts} <= self._removed:
                self.directory.forget(zone)
                self._records.other_zones.pop(zone, None)
            raise UnreachableError(f"zone {zone} does not answer") from None

    async def contacts(self, zone: str) -> list[Contact]:
        """The contact that answered last comes first. Any with the name of a removed node comes last."""
        if zone not in self.directory.zone_records and not self._is_synced:
            await self.read_partners()
        if zone not in self.directory.zone_records:
            raise UnreachableError(f"{self._membership.me} knows no zone {zone[:63]}")
        removed = self._removed
        contacts, last = self.directory.zone_records[zone].contacts, self._answered.get(zone)
        return sorted(contacts, key=lambda contact: (contact.name in removed, contact.name != last))

    def is_silent(self, zone: str) -> bool:
        """Says whether the zone has failed to answer so recently that another try is not worthwhile."""
        pause_s = 3 * _IDLE * self._timing.retry_s
        return zone in self._silent_at and self._clock.now() - self._silent_at[zone] < pause_s

    def zone_records(self) -> list[Signed]:
        """A new node is given these. For the first node of a zone, they are the only way to the fleet."""
        if not self._records.all(ZoneRecord):
            self._publish()
        return [entry.signed for entry in self._records.all(ZoneRecord)]

    async def read_partners(self) -> bool:
        """Returns whether there was news."""
        zone, partners = self._zone, [self._ask_again] if self._ask_again else []
        # The ring keeps the fleet in one piece, and the other partners make it a few hops across.
        for key in (zone, *(f"{zone} {number}" for number in range(1, _PARTNERS))):
            others = (z for z in self.directory.successors(key) if z not in (zone, *partners))
            partners += islice((z for z in others if not self.is_silent(z)), 1)
        partners = partners or list(islice(self._records.other_zones, _PARTNERS))
        self._ask_again, self._cursors = "", {z: self._cursors.get(z, DirectorySync()) for z in partners}
        has_news = any(await asyncio.gather(*map(self._read, partners)))
        self._store_zones()
        return has_news

    async def on_sync_directory(self, caller: str, question: DirectorySync) -> DirectorySync:
        if self._merge(question):
            self._store_zones()
            self._wakeup.set()
        return self.directory.answer(question, self._capacities())

    def on_member(self, *_: object) -> None:
        self._wakeup.set()

    def on_entry(self, entry: Entry, source: str) -> None:
        if isinstance(entry.record, Rotation):
            self._cursors = {}  # It may have read past records that it could not verify yet.
        if isinstance(entry.record, Revocation | Rotation) and self._directory:
            self._directory.drop(self._records.is_void)
        if self._directory and self._directory.add(entry.key, entry):
            self._wakeup.set()

    @property
    def _removed(self) -> set[str]:
        return {each.record.name for known in self._records.revoked.values() for each in known.values()}

    async def _read(self, zone: str) -> bool:
        """Reads pages while they bring news, but only so many, since the other partners have to wait."""
        news = 0
        own = self._records.get(ZoneRecord, zone_key(self._zone))
        timeout_s = self._peers.timeout_s(broadcast.PAGE_BYTES)
        with suppress(FogorchError):
            for _ in range(_PAGES_AT_ONCE):
                last = (cursors := self._cursors).get(zone, DirectorySync())
                question = self.directory.question(last, own, self._capacities())
                answer = await self.call(zone, calls.SYNC_DIRECTORY, question, timeout_s)
                news += (fresh := self._merge(answer))
                cursors[zone] = replace(answer, records={}, capacities=())
                self._is_synced |= not answer.has_more
                if not answer.has_more or (last.has_more and not fresh):
                    break
        if news > _PARTNERS:
            self._ask_again = zone
        return bool(news)

    def _merge(self, message: DirectorySync) -> int:
        directory, news = self.directory, 0
        for _, signed in sorted(directory.unseen(message), key=lambda pair: turn_of(pair[1].kind.lower())):
            try:
                entry = self._records.verify_any(signed)
            except (DeniedError, ProtocolError) as error:
                log.warning("dropped a record from another zone: %s", error)
                continue
            if isinstance(
                entry.record, FleetWideOpaque
            ):  # The store has the budget, and `on_entry` follows it.
                held = self._records.entries.get(entry.key)
                self._records.add(entry)
                news += self._records.entries.get(entry.key) is not held
            elif directory.add(entry.key, entry):
                news += 1
                stored = (self._zone, *self._records.other_zones)
                if not isinstance(entry.record, ZoneRecord) or entry.record.zone in stored:
                    self._records.add(entry)
        directory.hear(message.capacities, self._clock.now())
        return news

    def _store_zones(self) -> None:
        """Stores the records of the next few zones on the ring, and one more if all of those are silent."""
        known, entries = self._records.other_zones, self.directory.entries
        wanted = max(ZONES_IN_STORE - len(known), 1 if all(map(self.is_silent, known)) else 0)
        unknown = (z for z in self.directory.successors(self._zone) if z != self._zone and z not in known)
        usable = (z for z in unknown if not self.is_silent(z) and zone_key(z) in entries)
        for zone in list(islice(usable, wanted)):
            self._records.add(entries[zone_key(zone)])

    def _capacities(self) -> tuple[FreeCapacity, ...]:
        own = summary.free_capacity_of(self._zone, self._membership, self._zone_tasks)
        return self.directory.capacities_to_tell(own, self._clock.now())

    def _publish(self) -> bool:
        """Returns whether the zone record was out of date.

        The two halves of a split zone overwrite each other's record, so the gap between writes grows.
        """
        now = self._clock.now()
        held = self._records.get(ZoneRecord, zone_key(self._zone))
        zone_record = summary.record_of(self._zone, self._membership, held.record.number if held else 0)
        if held and held.record == zone_record:
            return False
        if now >= self._published_at + self._gap_s:
            is_soon = now < self._published_at + 3 * self._gap_s
            retry_s = self._timing.retry_s
            self._gap_s = min(2 * self._gap_s, _LONGEST_GAP * retry_s) if is_soon else retry_s
            self._published_at = now
            self._records.add(self._records.sign(replace(zone_record, number=zone_record.number + 1)))
        return True

    async def _introduce_to_contacts(self) -> None:
        """A node that joined through another zone knows its own zone only from that zone's record."""
        held = self._records.get(ZoneRecord, zone_key(self._zone))
        own = self._records.get(NodeRecord, node_key(self._membership.me))
        if not held or not own:
            return
        for contact in (c for c in held.record.contacts if c.name not in self._membership.members):
            peer = Peer(contact.name, contact.address)
            with suppress(FogorchError):
                await self._peers.call(peer, calls.PUSH, News((own.signed,)))
                news = await self._peers.call(peer, calls.FETCH, Wanted((node_key(peer.name),)))
                self._records.receive(news.records, peer.name)


async def _first_answer(attempts: Iterable[Callable[[], Awaitable[R]]], head_start_s: float) -> R:
    """A refusal counts as an answer. Raises `UnreachableError` if all attempts meet silence."""
    waiting, started = list(attempts), list[asyncio.Future[R]]()
    try:
        while waiting or not all(attempt.done() for attempt in started):
            if waiting:
                started.append(asyncio.ensure_future(waiting.pop(0)()))
            pending = [attempt for attempt in started if not attempt.done()]
            timeout_s = head_start_s if waiting else None
            await asyncio.wait(pending, timeout=timeout_s, return_when="FIRST_COMPLETED")
            for attempt in started:
                if attempt.done() and not isinstance(attempt.exception(), UnreachableError):
                    return attempt.result()
        raise UnreachableError("no contact answers")
    finally:
        for attempt in started:
            if not attempt.cancel() and not attempt.cancelled():
                attempt.exception()
