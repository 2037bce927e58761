"""How a stack's home and its followers tell each other what they know. Either side may call, at any time."""

from dataclasses import replace
from functools import reduce
from operator import xor

from fogorch.errors import DeniedError, FogorchError
from fogorch.records.assignments import PlacedTask, ZoneAssignment, ZoneStatus, assignment_key
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout, rollout_key
from fogorch.rpc import calls
from node_agent.membership.knowledge import Knowledge
from node_agent.store.records import Entry
from node_agent.zones.client import ZoneClient


class StatusExchange:
    def __init__(self, knowledge: Knowledge, zone_client: ZoneClient) -> None:
        self._k = knowledge
        self._zone_client = zone_client
        knowledge.for_zone.add(calls.CONFER, self._on_confer)

    def own(self, stack: str) -> ZoneStatus:
        k = self._k
        copies = (
            PlacedTask(k.membership.members[node].record.address, task, node)
            for node, tasks in sorted(k.records.tasks_of(stack).items())
            if node in k.membership.members
            for task in tasks
            if task.is_finished or k.membership.state_of(node) is not Liveness.LOST
        )
        return ZoneStatus(stack, self.digest(stack), (), tuple(copies), k.stuck_groups(stack))

    def digest(self, stack: str) -> int:
        return reduce(xor, (entry.digest for entry in self._entries(stack)), 0)

    async def confer(self, zone: str, stack: str, last: ZoneStatus | None) -> ZoneStatus | None:
        """None if the zone does not answer. Records go along unless its `last` answer showed them."""
        digest = self.digest(stack)
        records = () if last and last.digest == digest else tuple(e.signed for e in self._entries(stack))
        try:
            answer = await self._zone_client.call(zone, calls.CONFER, ZoneStatus(stack, digest, records))
            self._take_in(replace(answer, stack=stack))
        except FogorchError:
            return None
        return replace(answer, records=())

    async def _on_confer(self, caller: str, zone_status: ZoneStatus) -> ZoneStatus:
        self._take_in(zone_status)
        own = self.own(zone_status.stack)
        differing = self._entries(zone_status.stack) if own.digest != zone_status.digest else ()
        return replace(own, records=tuple(entry.signed for entry in differing))

    def _take_in(self, zone_status: ZoneStatus) -> None:
        store, stack = self._k.records, zone_status.stack
        entries, held = list(map(store.verify, zone_status.records)), store.requests.get(stack)
        for record in (entry.record for entry in entries):
            is_request = isinstance(record, Request) and record.stack.name == stack
            if not is_request and not (
                isinstance(record, ZoneAssignment | Binding | Rollout) and record.stack == stack
            ):
                raise DeniedError(f"that is no record of {stack[:63]}")
            if isinstance(record, Request) and held and held.record.home != record.home:
                raise DeniedError(f"zone {store.zone} has another stack named {stack}")
        for entry in entries:
            store.add(entry)

    def _entries(self, stack: str) -> list[Entry]:
        """Nothing must act on the request before it knows the rest. Only a rollout has to follow it."""
        store = self._k.records
        if not (request := store.requests.get(stack)):
            return []
        assignment = store.get(ZoneAssignment, assignment_key(stack, request.record.home))
        rollout = store.get(Rollout, rollout_key(stack))
        return [*store.bindings_of(stack).values(), *filter(None, [assignment, request, rollout])]
