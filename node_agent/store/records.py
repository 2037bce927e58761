"""This node's copy of the zone's signed records.

For each key the highest (version, hash) wins, in whatever order records arrive, so record stores that have
seen the same records are equal. A removed stack stays as a record that says so. Only a revocation, or a
new key of the authority, drops records. One of a later release is held as `Opaque`, and has no effect.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from fogorch.codec.tags import TAGS
from fogorch.errors import DeniedError, ProtocolError, RevokedError
from fogorch.learning.messages import RELEASE_KEY
from fogorch.learning.profiles import NodeProfiles
from fogorch.records.assignments import Sighting
from fogorch.records.bindings import Binding
from fogorch.records.members import ControllerRecord, NodeLabels, NodeRecord, labels_key
from fogorch.records.requests import Request
from fogorch.records.revocations import Revocation
from fogorch.records.rollouts import Rollout, rollout_key
from fogorch.records.tasks import TaskList
from fogorch.records.topology import Pulse, Topology
from fogorch.records.users import Account, account_key
from fogorch.records.zones import ZoneRecord
from fogorch.security.grants import Grant
from fogorch.security.identity import Identity, Role
from fogorch.security.rotation import ROTATION_KEY, Rotation, holder_in
from fogorch.security.signing import Signed, Trust, Verified, certificates_in, holders_in
from node_agent.signals import Signal
from node_agent.store.digests import HashTree
from node_agent.store.instances import Instances
from node_agent.store.keyring import Keyring
from node_agent.store.opaque import Opaque, OpaqueBudget, is_opaque
from node_agent.store.tables import Changes, Table
from node_agent.store.tombstones import tombstone_of
from node_agent.store.verification import read
from node_agent.store.write_buffer import WriteBuffer

RECORDS = Table("ledger", Signed)
VOIDED = Table("voided", Signed)
"""Requests that have been dropped, and whose stacks count as removed until they have a valid one."""

log = logging.getLogger(__name__)


class Record(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def version(self) -> tuple[int, ...]: ...

    def check_author(self, author: Identity, trust: Trust) -> None: ...


R = TypeVar("R", bound=Record)
T = TypeVar("T")
Entry = Verified[Record]

_OF_MEMBERS = (NodeRecord, TaskList, NodeProfiles)
_STORED_LAZILY = (TaskList, Topology, ZoneRecord, Sighting)
"""These change often, and their authors can always say them again."""
_VOID_ON_REVOCATION = (*_OF_MEMBERS, ControllerRecord, ZoneRecord, Topology, Pulse)
"""A revocation always drops these, since they describe only the present."""
_TURNS = {"rotation": -1, "revocation": 0, "request": 2, "rollout": 3}


class RecordStore:
    def __init__(self, keyring: Keyring, buffer: WriteBuffer, kinds: Iterable[type[Record]]) -> None:
        self.zone = keyring.identity.zone
        self.entries: dict[str, Entry] = {}
        self.other_zones: dict[str, ZoneRecord] = {}
        """A few, by which a new gateway finds the rest. With none, this zone is the whole fleet."""
        self.revoked: dict[str, dict[str, Verified[Revocation]]] = {}
        """By the fingerprint of the key, and then by that of their authors'."""
        self.tree = HashTree()
        self.added: Signal[[Entry, str]] = Signal()
        """With each new entry, and the node that it came from."""
        self.voided: Signal[[Entry]] = Signal()
        """With each entry that a revocation has dropped."""
        self.instances = Instances(self.zone, self.entries, self.other_zones)
        self._keyring = keyring
        self._kinds = {TAGS[kind]: kind for kind in (*kinds, Rotation)}
        self._buffer = buffer
        self._voided: set[str] = set()
        self._held: set[Signed] = set()
        self._budget = OpaqueBudget()
        self._changes: dict[type, Signal[[Any, Any]]] = {}

    @property
    def digest(self) -> bytes:
        return self.tree.root

    def changes(self, kind: type[R]) -> Signal[[Verified[R] | None, Verified[R]]]:
        """Gives the old and the new entry whenever a record of this kind changes."""
        return self._changes.setdefault(kind, Signal())

    def replay(self, kind: type[R], listener: Callable[[None, Verified[R]], None]) -> None:
        """Tells a listener of the entries that were there before it subscribed."""
        for entry in self.all(kind):
            listener(None, entry)

    def load(self) -> None:
        trust, stored, voided = self._keyring.trust, self._buffer.load(RECORDS), self._buffer.load(VOIDED)
        trust.learn_from(filter(None, [rotation := stored.pop(ROTATION_KEY, None)]))
        if trust.rotation:  # All are trusted for now, so that what it drops leaves tombstones.
            trust.tolerated = holders_in((*stored.values(), *voided.values()))
        for key, signed in voided.items():
            with suppress(DeniedError, ProtocolError):
                entry: Verified[Any] = self._keyring.trust.verify(Request, signed)
                self._index(replace(entry, record=tombstone_of(entry.record)))
                self._voided.add(key)
        refiled = []
        for key, signed in stored.items():
            try:
                entry = self.verify_any(signed)
            except (DeniedError, ProtocolError) as error:
                self._buffer.put(RECORDS, key, None)
                if is_opaque(key):
                    log.warning("dropped a record that an earlier release could not check: %s", error)
                    continue
                log.warning("the stored %s is damaged, and will be fetched again", key)
                if key != RELEASE_KEY:
                    self._buffer.note_loss(f"its record {key} is damaged")
                continue
            if entry.key != key:  # This release can read what the last could not, or the other way round.
                self._buffer.put(RECORDS, key, None)
                refiled.append(entry)
            elif self._admits(entry):
                self._insert(entry, source="")
        for entry in sorted(refiled, key=lambda entry: turn_of(entry.signed.kind.lower())):
            self.add(entry)
        if trust.rotation and trust.rotation.signed == rotation:
            self._insert(trust.rotation, source="")
        elif trust.rotation:
            self.add(trust.rotation)

    def all(self, kind: type[R]) -> list[Verified[R]]:
        entries: Iterable[Verified[Any]] = self.entries.values()
        return [entry for entry in entries if isinstance(entry.record, kind)]

    def get(self, kind: type[R], key: str) -> Verified[R] | None:
        entry: Verified[Any] | None = self.entries.get(key)
        return entry if entry and isinstance(entry.record, kind) else None

    def provider(self, name: str) -> Account | None:
        entry = self.get(Account, account_key(name))
        return entry.record if entry and entry.record.role is Role.PROVIDER else None

    def grants_of(self, provider: str) -> tuple[Grant, ...]:
        account = self.provider(provider)
        return account.grants if account else ()

    def labels_of(self, node: str) -> Verified[NodeLabels] | None:
        return self.get(NodeLabels, labels_key(node))

    def verify(self, signed: Signed) -> Entry:
        entry = self.verify_any(signed)
        if isinstance(entry.record, Opaque):
            me = self._keyring.identity.name
            raise ProtocolError(
                f"that {signed.kind[:40]} is of a later release of fogorch; upgrade {me} first"
            )
        return entry

    def verify_any(self, signed: Signed) -> Entry:
        """Like `verify`, for a caller that only stores the record or passes it on."""
        entry: Entry = read(signed, self._kinds.get(signed.kind), self._keyring.trust)
        if self.is_void(entry):
            raise DeniedError(f"the key with which {entry.author.name} signed that has been revoked")
        return entry

    def verify_as(self, kind: type[R], signed: Signed) -> Verified[R]:
        """Like `verify`, for a caller that accepts only one kind of record."""
        entry: Verified[Any] = self.verify(signed)
        if not isinstance(entry.record, kind):
            raise ProtocolError(f"expected a {kind.__name__}, but got a {type(entry.record).__name__}")
        return entry

    def vouch(self, kind: type[T], signed: Signed) -> Verified[T]:
        """Verifies an order that is acted on at once and never stored. Its key must not be revoked at all."""
        entry = self._keyring.trust.verify(kind, signed)
        if entry.author.key in self.revoked:
            raise RevokedError.of(entry.author.role, entry.author.name)
        return entry

    def is_void(self, entry: Entry) -> bool:
        """A revoked node keeps its own records, so that it can wind down."""
        revocations = self.revoked.get(entry.author.key)
        is_own = entry.author.key == self._keyring.identity.key
        if is_own or isinstance(entry.record, Rotation):
            return False
        if self._keyring.trust.rotation and not self._keyring.trust.admits(entry.signed.certificate):
            return True
        if not revocations or isinstance(entry.record, Revocation):
            return False
        is_kept = all(each.record.allows(entry.hash, self.zone) for each in revocations.values())
        return isinstance(entry.record, _VOID_ON_REVOCATION) or not is_kept

    def receive(self, records: Iterable[Signed], source: str) -> None:
        """Takes what a peer passed on. A bad record is dropped, and does not spoil the rest."""
        for signed in sorted(records, key=lambda signed: turn_of(signed.kind.lower())):
            if signed not in self._held:
                try:
                    self.add(self.verify_any(signed), source)
                except (DeniedError, ProtocolError) as error:
                    log.warning("dropped a record from %s: %s", source, error)

    def sign(self, record: R) -> Verified[R]:
        return self._keyring.trust.issue(record, self._keyring.credentials)

    def add(self, entry: Entry, source: str = "") -> None:
        if not self._admits(entry):
            return
        if not isinstance(entry.record, Pulse):
            is_peers = bool(source) and entry.author.role is Role.NODE
            lazy = isinstance(
                entry.record, (*_STORED_LAZILY, NodeProfiles, Opaque) if is_peers else _STORED_LAZILY
            )
            self._buffer.put(RECORDS, entry.key, entry.signed, lazy=lazy)
        self._insert(entry, source)

    async def keep(self, entries: Sequence[Entry], source: str = "") -> None:
        """Adds what a user has just signed: disk first, so that nothing acts on what no disk holds."""
        await self._write_first(lambda: entries, source)

    async def promise(self, records: Iterable[Record]) -> None:
        """Adds records that must never be forgotten once another node has seen them: disk first, then memory.

        They were decided on what is held now. So none is written or added if one of their keys changes before
        the write begins. A record that comes during the write counts as having come after it.
        """
        entries = [self.sign(record) for record in records]
        before = [self.entries.get(entry.key) for entry in entries]

        def if_undisturbed() -> Sequence[Entry]:
            is_same = all(self.entries.get(e.key) is old for e, old in zip(entries, before, strict=True))
            return entries if is_same else ()

        await self._write_first(if_undisturbed, source="")

    async def _write_first(self, choose: Callable[[], Sequence[Entry]], source: str) -> None:
        """`choose` is asked just before the write. However that ends, the disk then follows the memory."""
        chosen: list[Entry] = []
        written: dict[str, Entry] = {}
        before: dict[str, Entry | None] = {}

        def changes() -> Changes:
            chosen.extend(choose())
            written.update((e.key, e) for e in sorted(chosen, key=lambda e: e.order) if self._admits(e))
            before.update((key, self.entries.get(key)) for key in written)
            return {(RECORDS, key): entry.signed for key, entry in written.items()}

        try:
            await self._buffer.flush(changes)
        except asyncio.CancelledError:
            self._rewrite(written)
            raise
        for entry in chosen:
            if written.get(entry.key) is not entry or self.entries.get(entry.key) is not before[entry.key]:
                self.add(entry, source)  # What came meanwhile is on its way to the disk, and may be older.
            elif self._admits(entry):
                self._insert(entry, source)
        self._rewrite(key for key, entry in written.items() if self.entries.get(key) is not entry)

    def _rewrite(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._buffer.put(RECORDS, key, self.entries[key].signed if key in self.entries else None)

    def _admits(self, entry: Verified[Any]) -> bool:
        old = self.entries.get(entry.key)
        if (old and entry.order <= old.order) or self.is_void(entry):
            return False
        if entry.author.zone != self.zone and isinstance(entry.record, _OF_MEMBERS):
            return False
        if isinstance(entry.record, Rotation):
            held = self._keyring.trust.rotation
            return not held or entry.record.may_follow(held.record)
        if isinstance(entry.record, Opaque):
            return self._budget.fits(entry, old)
        return not isinstance(entry.record, Rollout) or self._matches_request(entry)

    def _insert(self, entry: Verified[Any], source: str) -> None:
        key = entry.key
        old, self.entries[key] = self.entries.get(key), entry
        if old:
            self._unlist(old)
        if key in self._voided:
            self._voided.remove(key)
            self._buffer.put(VOIDED, key, None)
        self.tree.add(entry)
        self._held.add(entry.signed)
        self._budget.count(entry, +1)
        self._index(entry)
        self.added.emit(entry, source)
        self._notify(old, entry)

    def _void(self, key: str) -> None:
        """Drops a record. Listeners see a tombstone, such as a removed stack, until a valid record comes."""
        entry: Verified[Any] = self.entries.pop(key)
        self._unlist(entry)
        self._buffer.put(RECORDS, key, None)
        if blank := tombstone_of(entry.record):
            self._index(replace(entry, record=blank))
            self._notify(entry, replace(entry, record=blank))
        match record := entry.record:
            case Request():
                self._voided.add(key)
                self._buffer.put(VOIDED, key, entry.signed)
                if rollout_key(record.stack.name) in self.entries:
                    self._void(rollout_key(record.stack.name))
            case TaskList():
                del self.instances.zone_tasks.lists[record.node]
            case Binding():
                del self.instances.bindings[record.stack][key]
            case Revocation():
                del self.revoked[record.holder][record.by]
                if not self.revoked[record.holder]:
                    del self.revoked[record.holder]
        self.voided.emit(entry)

    def _unlist(self, entry: Entry) -> None:
        self.tree.remove(entry)
        self._held.remove(entry.signed)
        self._budget.count(entry, -1)

    def _notify(self, old: Verified[Any] | None, entry: Verified[Any]) -> None:
        if changes := self._changes.get(type(entry.record)):
            changes.emit(old, entry)

    def _index(self, entry: Verified[Any]) -> None:
        match record := entry.record:
            case Request() | Rollout() | Binding():
                self.instances.index(entry)
            case ZoneRecord() if record.zone != self.zone:
                self.other_zones[record.zone] = record
            case TaskList():
                self.instances.zone_tasks.index(entry)
            case Revocation():
                self.revoked.setdefault(record.holder, {})[record.by] = entry
                self._drop_void()
            case Rotation():
                self._follow(entry)

    def _follow(self, rotation: Verified[Rotation]) -> None:
        """A zone that was not counted may have nodes and stacks that the rotation does not know of."""
        trust, is_counted = self._keyring.trust, self.zone not in rotation.record.uncounted
        trust.learn_from([rotation.signed])
        held = frozenset() if is_counted else holders_in(self._held)
        trust.tolerated = held | {holder_in(self._keyring.identity.certificate)}
        for binding in self.all(Binding):  # It falls with the steps that it rests on.
            if not all(map(trust.admits, certificates_in(binding.signed))):
                self._void(binding.key)
        self._drop_void()

    def _drop_void(self) -> None:
        for key in [key for key, held in self.entries.items() if self.is_void(held)]:
            if key in self.entries:
                self._void(key)

    def _matches_request(self, rollout: Verified[Rollout]) -> bool:
        """A rollout for a future version would outrank all others. An early one is sent again later."""
        instance = self.instances.get(rollout.record.stack)
        if not instance or instance.entry.key in self._voided:
            return False
        return instance.home == rollout.author.zone and instance.request.counter >= rollout.record.counter


def turn_of(kind: str) -> int:
    """Orders records: whom to trust comes first, and a request follows the tasks and bindings it acts on."""
    return _TURNS.get(kind, 1)
