"""How a stack's home and its followers tell each other what they know. Either side may call, at any time.

Each side lists the records that it has, and is sent only those that it lacks.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import xor

from fogorch.errors import DeniedError, FogorchError
from fogorch.records.assignments import PlacedTask, ZoneAssignment, ZoneStatus, assignment_key
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout, rollout_key
from fogorch.records.tasks import Task
from fogorch.rpc import calls
from fogorch.security.signing import Signed
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.digests import hash_of
from node_agent.store.instances import Instances
from node_agent.store.opaque import Opaque
from node_agent.store.records import Entry, RecordStore
from node_agent.zones.client import ZoneClient


@dataclass(slots=True)
class ZoneView:
    """What a stack's steward has heard from the other zones. The next steward finds all of it out again."""

    statuses: dict[str, ZoneStatus] = field(default_factory=dict)
    heard_at: dict[str, float] = field(default_factory=dict)
    """When each of those was asked for."""
    silent_since: dict[str, float] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    """The zones that have been silent for too long."""

    def has_asked(self, zone: str) -> bool:
        return zone in self.statuses or zone in self.silent_since

    def keep_only(self, zones: Collection[str]) -> None:
        self.lost.intersection_update(zones)
        for known in (self.statuses, self.heard_at, self.silent_since):
            for zone in known.keys() - zones:
                del known[zone]


@dataclass(eq=False, repr=False)
class StatusExchange:
    _timing: Timing
    _clock: Clock
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _zone_client: ZoneClient

    def __post_init__(self) -> None:
        self.polled: Signal[[str]] = Signal()
        """With a stack about whose other zones there is news."""
        self._views: dict[str, ZoneView] = defaultdict(ZoneView)

    def view(self, stack: str) -> ZoneView:
        return self._views.get(stack) or ZoneView()

    def forget(self, stack: str) -> None:
        self._views.pop(stack, None)

    def own(self, stack: str) -> ZoneStatus:
        zone_tasks = self._instances.zone_tasks
        copies = (
            PlacedTask(self._membership.address_of(node), self._as_shown(node, task), node)
            for node, tasks in sorted(zone_tasks.of(stack).items())
            if node in self._membership.members
            for task in tasks
            if task.is_finished or self._membership.state_of(node) is not Liveness.LOST
        )
        stuck = zone_tasks.stuck_groups(stack, self._membership.stewards(self._instances.protocol_of(stack)))
        held = tuple(entry.digest for entry in self._entries(stack))
        return ZoneStatus(stack, self.digest(stack), (), tuple(copies), stuck, held)

    def digest(self, stack: str) -> int:
        """Release 0.1.0 takes an XOR, to which an author of many records can give any value."""
        entries = self._entries(stack)
        if self._instances.protocol_of(stack):
            return int.from_bytes(hash_of(entry.hash for entry in entries)[:8])
        return reduce(xor, (entry.digest for entry in entries), 0)

    async def poll(self, stack: str, zones: Sequence[str]) -> list[str]:
        """Brings the view of these zones up to date. Returns those that have the newest records now."""
        if not zones:
            return []
        view, asked_at = self._views[stack], self._clock.now()
        answers = await asyncio.gather(*(self._exchange(z, stack, view.statuses.get(z)) for z in zones))
        # The answer to a later question may have come sooner.
        fresh = [
            pair for pair in zip(zones, answers, strict=True) if view.heard_at.get(pair[0], 0) <= asked_at
        ]
        news = [self._note(view, zone, answer, asked_at) for zone, answer in fresh]
        if any(news):
            self.polled.emit(stack)
        digest = self.digest(stack)
        return [
            zone for zone, answer in zip(zones, answers, strict=True) if answer and answer.digest == digest
        ]

    async def on_exchange(self, caller: str, theirs: ZoneStatus) -> ZoneStatus:
        self._store_records(theirs)
        return replace(self.own(theirs.stack), records=self._lacking(theirs))

    def _note(self, view: ZoneView, zone: str, answer: ZoneStatus | None, asked_at: float) -> bool:
        """Returns whether that is news."""
        last, was_silent, was_lost = view.statuses.get(zone), zone in view.silent_since, zone in view.lost
        if answer:
            view.statuses[zone], view.heard_at[zone] = answer, asked_at
            view.silent_since.pop(zone, None)
            view.lost.discard(zone)
            return was_silent or not last or last.copies != answer.copies
        if self._clock.now() - view.silent_since.setdefault(zone, asked_at) >= self._timing.zone_grace_s:
            view.lost.add(zone)
        return not was_silent or was_lost != (zone in view.lost)

    def _as_shown(self, node: str, task: Task) -> Task:
        """A host that does not answer asks for no turn."""
        return replace(task, pending=None) if task.pending and not self._membership.is_alive(node) else task

    async def _exchange(self, zone: str, stack: str, last: ZoneStatus | None) -> ZoneStatus | None:
        """Returns None if the zone is silent."""
        held, records = (
            tuple(e.digest for e in self._entries(stack)),
            self._lacking(last or ZoneStatus(stack)),
        )
        question = ZoneStatus(stack, self.digest(stack), records, held=held)
        try:
            answer = replace(await self._zone_client.call(zone, calls.EXCHANGE_STATUS, question), stack=stack)
            self._store_records(answer)
        except FogorchError:
            return None
        return replace(answer, records=())

    def _lacking(self, theirs: ZoneStatus) -> tuple[Signed, ...]:
        if theirs.digest == self.digest(theirs.stack):
            return ()
        held, entries = set(theirs.held), self._entries(theirs.stack)
        if held == {entry.digest for entry in entries}:  # Two records have been given one digest.
            held.clear()
        return tuple(entry.signed for entry in entries if entry.digest not in held)

    def _store_records(self, answer: ZoneStatus) -> None:
        stack = answer.stack
        entries = list(map(self._records.verify_any, answer.records))
        held = self._instances.get(stack)
        for record in (entry.record for entry in entries):
            is_request = isinstance(record, Request) and record.stack.name == stack
            is_decision = isinstance(record, ZoneAssignment | Binding | Rollout) and record.stack == stack
            if not (is_request or is_decision or isinstance(record, Opaque)):
                raise DeniedError(f"that is no record of {stack[:63]}")
            if isinstance(record, Request) and held and held.home != record.home:
                raise DeniedError(f"zone {self._records.zone} has another stack named {stack}")
        for entry in entries:
            self._records.add(entry)

    def _entries(self, stack: str) -> list[Entry]:
        """Nothing must act on the request before it knows the rest. Only a rollout has to follow it."""
        if not (instance := self._instances.get(stack)):
            return []
        assignment = self._records.get(ZoneAssignment, assignment_key(stack, instance.home))
        rollout = self._records.get(Rollout, rollout_key(stack))
        return [*instance.bindings.values(), *filter(None, [assignment, instance.entry, rollout])]
