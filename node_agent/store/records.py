"""This node's copy of the zone's signed records.

For each key the highest (version, digest) wins, in whatever order records arrive, so record stores that have
seen the same records are equal. A removed stack stays as a record that says so. Only a revocation drops
records.
"""

import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from fogorch.codec.tags import TAGS
from fogorch.errors import DeniedError, ProtocolError, RevokedError
from fogorch.learning.messages import RELEASE_KEY, Release
from fogorch.learning.profiles import NodeProfiles
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bindings import Binding, binding_key
from fogorch.records.invitations import Invitation
from fogorch.records.members import ControllerRecord, NodeLabels, NodeRecord
from fogorch.records.requests import Request, request_key
from fogorch.records.revocations import Revocation
from fogorch.records.rollouts import (
    Course,
    GroupUpdate,
    PastVersion,
    Rollout,
    in_effect,
    rollout_key,
    updates_of,
)
from fogorch.records.taints import TaintOrder
from fogorch.records.tasks import Task, TaskList
from fogorch.records.topology import Pulse, Topology
from fogorch.records.users import Account
from fogorch.records.zones import HomeRecord, ZoneRecord
from fogorch.rpc.messages import Stamp
from fogorch.security.identity import Credentials, Identity
from fogorch.security.signing import Signed, Trust, Verified
from fogorch.spec.stack import Pace
from node_agent.store.tables import Changes, Table
from node_agent.store.tombstones import blank_of
from node_agent.store.write_buffer import WriteBuffer

BUCKETS = 32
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

_KINDS: dict[str, type[Record]] = {
    TAGS[kind]: kind
    for kind in (
        NodeRecord,
        Request,
        Rollout,
        PastVersion,
        Binding,
        TaskList,
        Invitation,
        TaintOrder,
        ControllerRecord,
        NodeProfiles,
        Release,
        ZoneRecord,
        HomeRecord,
        ZoneAssignment,
        Topology,
        Pulse,
        Account,
        NodeLabels,
        Revocation,
    )
}
_OF_MEMBERS = (NodeRecord, TaskList, NodeProfiles)
_FLEETING = (TaskList, Topology, ZoneRecord)
"""These change often, and their authors can always say them again."""
_OF_THE_PRESENT = (*_OF_MEMBERS, ControllerRecord, ZoneRecord, Topology, Pulse)
"""No revocation keeps these."""
_TURNS = {"revocation": 0, "request": 2, "rollout": 3}


class RecordStore:
    def __init__(self, trust: Trust, credentials: Credentials, buffer: WriteBuffer) -> None:
        self._identity = credentials.identity
        self.zone = self._identity.zone
        self.entries: dict[str, Entry] = {}
        self.requests: dict[str, Verified[Request]] = {}
        """As they are in effect: a group that is rolled back has its earlier spec, whatever was signed."""
        self.task_lists: dict[str, Verified[TaskList]] = {}
        self.other_zones: dict[str, ZoneRecord] = {}
        """A few, by which a new gateway finds the rest. With none, this zone is the whole fleet."""
        self.revoked: dict[str, dict[str, Verified[Revocation]]] = {}
        """By the fingerprint of the key, and then by that of their authors'."""
        self.buckets = [0] * BUCKETS
        self.digest = 0
        self.on_entry: list[Callable[[Entry, str], None]] = []
        """Told of each new entry, and of the node that it came from."""
        self.on_void: list[Callable[[Entry], None]] = []
        """Told of each entry that a revocation has dropped."""
        self.credentials = credentials
        self._trust = trust
        self._buffer = buffer
        self._voided: set[str] = set()
        self._signatures: set[bytes] = set()
        self._tasks: dict[str, dict[str, list[Task]]] = {}
        self._bindings: dict[str, dict[str, Verified[Binding]]] = {}
        self._watchers: dict[type, list[Callable[[Any, Any], None]]] = {}

    def watch(self, kind: type[R], watcher: Callable[[Verified[R] | None, Verified[R]], None]) -> None:
        """`watcher` is given the old and the new entry whenever a record of this kind changes."""
        self._watchers.setdefault(kind, []).append(watcher)

    def load(self) -> None:
        for key, signed in self._buffer.load(VOIDED).items():
            with suppress(DeniedError, ProtocolError):
                entry: Verified[Any] = self._trust.verify(Request, signed)
                self._index(None, replace(entry, record=blank_of(entry.record)))
                self._voided.add(key)
        for key, signed in self._buffer.load(RECORDS).items():
            try:
                self._enter(self.verify(signed), source="")
            except (DeniedError, ProtocolError):
                log.warning("the stored %s is damaged, and will be fetched again", key)
                self._buffer.put(RECORDS, key, None)
                if key != RELEASE_KEY:
                    self._buffer.note_loss(f"its record {key} is damaged")

    def all(self, kind: type[R]) -> list[Verified[R]]:
        entries: Iterable[Verified[Any]] = self.entries.values()
        return [entry for entry in entries if isinstance(entry.record, kind)]

    def follow(self, kind: type[R], watcher: Callable[[Verified[R] | None, Verified[R]], None]) -> None:
        """As `watch`, and `watcher` is first given the entries that are there already."""
        for entry in self.all(kind):
            watcher(None, entry)
        self.watch(kind, watcher)

    def get(self, kind: type[R], key: str) -> Verified[R] | None:
        entry: Verified[Any] | None = self.entries.get(key)
        return entry if entry and isinstance(entry.record, kind) else None

    def updates_of(self, stack: str) -> tuple[GroupUpdate, ...]:
        request = self.requests[stack]
        rollout = self.get(Rollout, rollout_key(stack)) if request.record.earlier else None
        return updates_of(request.record, request.digest, rollout.record if rollout else None)

    def pace_of(self, stack: str, update: GroupUpdate) -> Pace:
        """The way back, too, is as the newest file says."""
        signed = self.get(Request, request_key(stack))
        group = signed.record.stack.group(update.group) if signed else None
        return (group.rollback if update.course is Course.BACK else group.update) if group else Pace()

    def tasks_of(self, stack: str) -> Mapping[str, list[Task]]:
        """By node, as each last published them."""
        return self._tasks.get(stack, {})

    def bindings_of(self, stack: str) -> Mapping[str, Verified[Binding]]:
        """As they are in effect."""
        return self._bindings.get(stack, {})

    def bindings_for(self, stack: str, claims: Iterable[str], replica: int) -> list[Verified[Binding]]:
        """Leaves out the claims that were never bound."""
        known = self.bindings_of(stack)
        return [known[key] for claim in claims if (key := binding_key(stack, claim, replica)) in known]

    def stamps(self, buckets: Iterable[int]) -> Iterator[Stamp]:
        wanted = set(buckets)
        return (Stamp(key, entry.order) for key, entry in self.entries.items() if _bucket(key) in wanted)

    def verify(self, signed: Signed) -> Entry:
        if signed.kind not in _KINDS:
            raise ProtocolError(f"there is no kind of record called {signed.kind[:40]!r}")
        entry = self._trust.verify(_KINDS[signed.kind], signed)
        entry.record.check_author(entry.author, self._trust)
        if self.is_void(entry):
            raise DeniedError(f"the key with which {entry.author.name} signed that has been revoked")
        return entry

    def vouch(self, kind: type[T], signed: Signed) -> Verified[T]:
        """For what is signed to be acted on now, and not to be kept: its key must not be revoked at all."""
        entry = self._trust.verify(kind, signed)
        if entry.author.key in self.revoked:
            raise RevokedError.of(entry.author.role, entry.author.name)
        return entry

    def is_void(self, entry: Entry) -> bool:
        """A revoked node keeps its own records, so that it can wind down."""
        revocations = self.revoked.get(entry.author.key)
        if not revocations or entry.author.key == self._identity.key or isinstance(entry.record, Revocation):
            return False
        is_kept = all(each.record.allows(entry.digest, self.zone) for each in revocations.values())
        return isinstance(entry.record, _OF_THE_PRESENT) or not is_kept

    def receive(self, records: Iterable[Signed], source: str) -> None:
        """Takes what a peer passed on. A bad record is dropped, and does not spoil the rest."""
        for signed in sorted(records, key=lambda signed: turn_of(signed.kind.lower())):
            if signed.signature not in self._signatures:
                try:
                    self.add(self.verify(signed), source)
                except (DeniedError, ProtocolError) as error:
                    log.warning("dropped a record from %s: %s", source, error)

    def sign(self, record: R) -> Verified[R]:
        signed = self._trust.sign(record, self.credentials)
        return Verified(record, self._trust.holder_of(signed.certificate), signed, signed.digest)

    def add(self, entry: Entry, source: str = "") -> None:
        if self._enter(entry, source) and not isinstance(entry.record, Pulse):
            self._buffer.put(
                RECORDS,
                entry.key,
                entry.signed,
                lazy=isinstance(entry.record, _FLEETING)
                or (isinstance(entry.record, NodeProfiles) and bool(source)),
            )

    async def keep(self, entries: Sequence[Entry], source: str = "") -> None:
        """Adds what a user has just signed: disk first, so that nothing acts on what no disk holds."""
        before: dict[str, Entry | None] = {}

        def changes() -> Changes:
            before.update((entry.key, self.entries.get(entry.key)) for entry in entries)
            fresh = (e for e in entries if not (old := before[e.key]) or e.order > old.order)
            return {(RECORDS, entry.key): entry.signed for entry in fresh if not self.is_void(entry)}

        await self._buffer.flush(changes)
        for entry in entries:
            if self.entries.get(entry.key) is not before[entry.key]:
                self.add(entry, source)  # What came meanwhile is on its way to the disk, and may be older.
            else:
                self._enter(entry, source)

    async def promise(self, records: Iterable[Record]) -> None:
        """Adds records that must never be forgotten once another node has seen them: disk first, then memory.

        Adds none if one of their keys changed meanwhile, since they were decided on what was there before.
        """
        entries = [self.sign(record) for record in records]
        before = [self.entries.get(entry.key) for entry in entries]
        for entry in entries:
            self._buffer.put(RECORDS, entry.key, entry.signed)
        await self._buffer.flush()
        if all(self.entries.get(entry.key) is old for entry, old in zip(entries, before, strict=True)):
            for entry in entries:
                self._enter(entry, source="")

    def _enter(self, entry: Verified[Any], source: str) -> bool:
        record, key = entry.record, entry.key
        old: Verified[Any] | None = self.entries.get(key)
        if (old and entry.order <= old.order) or (self.revoked and self.is_void(entry)):
            return False
        if entry.author.zone != self.zone and isinstance(record, _OF_MEMBERS):
            return False
        if isinstance(record, Rollout) and not self._is_grounded(entry):
            return False
        self.entries[key] = entry
        if old:
            self._toggle(old)
        if key in self._voided:
            self._voided.remove(key)
            self._buffer.put(VOIDED, key, None)
        self._toggle(entry)
        self._index(old, entry)
        for listener in self.on_entry:
            listener(entry, source)
        self._tell(old, entry)
        return True

    def _void(self, key: str) -> None:
        """To watchers, its stack seems removed and its list empty, until a valid record takes its place."""
        entry: Verified[Any] = self.entries.pop(key)
        self._toggle(entry)
        self._buffer.put(RECORDS, key, None)
        if blank := blank_of(entry.record):
            self._index(entry, replace(entry, record=blank))
            self._tell(entry, replace(entry, record=blank))
        match record := entry.record:
            case Request():
                self._voided.add(key)
                self._buffer.put(VOIDED, key, entry.signed)
                if rollout_key(record.stack.name) in self.entries:
                    self._void(rollout_key(record.stack.name))
            case TaskList():
                del self.task_lists[record.node]
            case Binding():
                del self._bindings[record.stack][key]
        for listener in self.on_void:
            listener(entry)

    def _toggle(self, entry: Entry) -> None:
        """Counts it in, or out again."""
        self.buckets[_bucket(entry.key)] ^= entry.digest
        self.digest ^= entry.digest
        self._signatures ^= {entry.signed.signature}

    def _tell(self, old: Verified[Any] | None, entry: Verified[Any]) -> None:
        for watcher in self._watchers.get(type(entry.record), ()):
            watcher(old, entry)

    def _index(self, old: Verified[Any] | None, entry: Verified[Any]) -> None:
        match record := entry.record:
            case Request():
                stack = record.stack.name
                purge_before = self._purge_of(stack)
                self.requests[stack] = entry
                self._give_effect(stack)
                if record.purge != purge_before:
                    for key in self.bindings_of(stack):
                        self._index_binding(self.entries[key])
            case Rollout():
                self._give_effect(record.stack)
            case Binding():
                self._index_binding(entry)
            case ZoneRecord() if record.zone != self.zone:
                self.other_zones[record.zone] = record
            case TaskList():
                self.task_lists[record.node] = entry
                self._index_tasks(record.node, old.record.tasks if old else (), record.tasks)
            case Revocation():
                self.revoked.setdefault(record.holder, {})[record.by] = entry
                for key in [key for key, held in self.entries.items() if self.is_void(held)]:
                    if key in self.entries:
                        self._void(key)

    def _is_grounded(self, rollout: Verified[Rollout]) -> bool:
        """One for a version to come would outrank all others. If it is only early, it will be sent again."""
        request = self.requests.get(rollout.record.stack)
        return bool(
            request
            and request.record.home == rollout.author.zone
            and request.record.counter >= rollout.record.counter
        )

    def _give_effect(self, stack: str) -> None:
        """The entry stays the same object unless its content changes."""
        signed = self.get(Request, request_key(stack))
        if signed and signed.record.earlier:
            effective = in_effect(signed.record, self.updates_of(stack))
            if effective != self.requests[stack].record:
                self.requests[stack] = replace(signed, record=effective)

    def _purge_of(self, stack: str) -> int:
        request = self.requests.get(stack)
        return request.record.purge if request else 0

    def _index_binding(self, entry: Verified[Any]) -> None:
        record = entry.record.after(self._purge_of(entry.record.stack))
        effective = entry if record is entry.record else replace(entry, record=record)
        self._bindings.setdefault(record.stack, {})[entry.key] = effective

    def _index_tasks(self, node: str, old: Iterable[Task], new: Iterable[Task]) -> None:
        for task in old:
            self._tasks.get(task.stack, {}).pop(node, None)
            if not self._tasks.get(task.stack):
                self._tasks.pop(task.stack, None)
        for task in new:
            self._tasks.setdefault(task.stack, {}).setdefault(node, []).append(task)


def tasks_changed(old: Verified[TaskList] | None, new: Verified[TaskList]) -> tuple[list[Task], list[Task]]:
    """Those that only the old list of a host has, and those that only its new one has."""
    before = {id(task): task for task in old.record.tasks} if old else {}
    unknown = [task for task in new.record.tasks if not before.pop(id(task), None)]
    same = {*before.values()}.intersection(unknown) if before else ()
    return [task for task in before.values() if task not in same], [
        t for t in unknown if not same or t not in same
    ]


def stacks_changed(old: Verified[TaskList] | None, new: Verified[TaskList]) -> list[str]:
    gone, come = tasks_changed(old, new)
    return list(dict.fromkeys(task.stack for task in (*come, *gone)))


def turn_of(kind: str) -> int:
    """Revocations come first, and nothing acts on a request before it knows the tasks and the data."""
    return _TURNS.get(kind, 1)


def _bucket(key: str) -> int:
    return zlib.crc32(key.encode()) % BUCKETS
