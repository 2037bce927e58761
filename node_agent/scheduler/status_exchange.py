"""How a stack's home and its followers tell each other what they know. Either side may call, at any time."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import xor

from fogorch.errors import DeniedError, FogorchError
from fogorch.records.assignments import PlacedTask, ZoneAssignment, ZoneStatus, assignment_key
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout, rollout_key
from fogorch.rpc import calls
from node_agent.membership.members import Membership
from node_agent.store.instances import Instances
from node_agent.store.records import Entry, RecordStore
from node_agent.zones.client import ZoneClient


@dataclass(eq=False, repr=False)
class StatusExchange:
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _zone_client: ZoneClient

    def own(self, stack: str) -> ZoneStatus:
        zone_tasks = self._instances.zone_tasks
        copies = (
            PlacedTask(self._membership.address_of(node), task, node)
            for node, tasks in sorted(zone_tasks.of(stack).items())
            if node in self._membership.members
            for task in tasks
            if task.is_finished or self._membership.state_of(node) is not Liveness.LOST
        )
        stuck = zone_tasks.stuck_groups(stack, self._membership.present)
        return ZoneStatus(stack, self.digest(stack), (), tuple(copies), stuck)

    def digest(self, stack: str) -> int:
        return reduce(xor, (entry.digest for entry in self._entries(stack)), 0)

    async def exchange_with(self, zone: str, stack: str, last: ZoneStatus | None) -> ZoneStatus | None:
        """Returns None if the zone is silent. Sends the records unless its `last` answer showed them."""
        digest = self.digest(stack)
        records = () if last and last.digest == digest else tuple(e.signed for e in self._entries(stack))
        try:
            answer = await self._zone_client.call(
                zone, calls.EXCHANGE_STATUS, ZoneStatus(stack, digest, records)
            )
            self._store_records(replace(answer, stack=stack))
        except FogorchError:
            return None
        return replace(answer, records=())

    async def on_exchange(self, caller: str, theirs: ZoneStatus) -> ZoneStatus:
        self._store_records(theirs)
        own = self.own(theirs.stack)
        differing = self._entries(theirs.stack) if own.digest != theirs.digest else ()
        return replace(own, records=tuple(entry.signed for entry in differing))

    def _store_records(self, answer: ZoneStatus) -> None:
        stack = answer.stack
        entries = list(map(self._records.verify, answer.records))
        held = self._instances.get(stack)
        for record in (entry.record for entry in entries):
            is_request = isinstance(record, Request) and record.stack.name == stack
            is_decision = isinstance(record, ZoneAssignment | Binding | Rollout) and record.stack == stack
            if not (is_request or is_decision):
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
