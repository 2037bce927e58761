"""`ps`, `nodes` and `events`. All but the events are read from this node's own record store."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fogorch.records.bindings import Stage, is_bound_to
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import Course
from fogorch.records.taints import Taint
from fogorch.records.tasks import Slot, State
from fogorch.rpc import calls
from fogorch.rpc.messages import Contacts, EventQuery, Nothing, Query
from fogorch.rpc.reports import Event, EventReport, NodeInfo, NodeReport, TaskInfo, TaskReport
from fogorch.spec.ranking import rank
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.gossip.broadcast import Gossip
from node_agent.gossip.loads import Loads
from node_agent.membership.members import Membership
from node_agent.scheduler.exclusions import check_global
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.slots import Copy, copies_by_replica, fills, is_leaving, view_of
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.transport.peers import Peers

_MAX_EVENTS = 5000
NOWHERE = "constraints or taints rule out every node"
DISPUTED = "an `rm --volumes` lost to another change; `fogorch move --force` finds what is left of the data"
_ABSENCE = {
    Liveness.SUSPECT: "is not answering",
    Liveness.AWAY: "has stopped",
    Liveness.LOST: "is down or cut off",
}


def latest(events: Iterable[Event]) -> tuple[Event, ...]:
    return tuple(sorted(events, key=lambda event: (event.time, event.node, event.number))[-_MAX_EVENTS:])


@dataclass(eq=False, repr=False)
class Status:
    _me: str
    _zone: str
    _events: EventLog
    _records: RecordStore
    _instances: Instances
    _zone_tasks: ZoneTasks
    _membership: Membership
    _peers: Peers
    _gossip: Gossip
    _loads: Loads

    def rows(self, request: Request) -> Iterator[TaskInfo]:
        """For this zone's slots, and for the copies that are still here of other zones'."""
        jobs = {name for name, service in request.stack.services.items() if service.is_job}
        updates = self._instances.updates_of(request.stack.name)
        setbacks = {
            u.group: f"version {request.counter} {u}" for u in updates if u.course is not Course.FORWARD
        }
        for row in self._plain_rows(request):
            yield replace(row, is_job=row.service in jobs, detail=row.detail or setbacks.get(row.group, ""))

    def _plain_rows(self, request: Request) -> Iterator[TaskInfo]:
        stack, instance = request.stack, Instance(self._instances, request)
        for group in stack.groups:
            copies = copies_by_replica(self._zone_tasks, stack.name, group.name)
            if group.everywhere:
                yield from (
                    self._global_rows(instance, group, copies.get(0, [])) if instance.takes_part else ()
                )
                continue
            for replica in range(group.replicas):
                if instance.has(group, replica):
                    yield from self._slot_rows(instance, group, replica, copies.get(replica, []))
                    continue
                for copy in copies.get(replica, ()):
                    if self._membership.state_of(copy.node) is not Liveness.LOST:
                        yield from self._copy_rows(copy, is_current=False)
        homes = {(e.record.node, e.record.replica) for e in self._instances.bindings_of(stack.name).values()}
        for node, tasks in sorted(self._zone_tasks.of(stack.name).items()):
            for task in tasks:
                wanted = stack.group(task.group)
                if wanted and task.replica < (1 if wanted.everywhere else wanted.replicas):
                    continue
                # Whoever stopped work with data may be about to copy that, and must not think it safe.
                has_data = (wanted or request.deleted) and (node, task.replica) in homes
                if has_data or self._membership.state_of(node) is not Liveness.LOST:
                    yield from self._copy_rows(Copy(node, task), is_current=False, is_stopping=True)

    def _slot_rows(
        self, instance: Instance, group: Group, replica: int, copies: list[Copy]
    ) -> Iterator[TaskInfo]:
        request = instance.request
        slot = Slot(request.stack.name, group.name, replica)
        bindings = [entry.record for entry in self._instances.bindings_for(slot.stack, group.claims, replica)]
        is_filled = False
        for copy in copies:
            if group.claims:
                counts = not copy.task.stopping and all(binding.usable_by(copy.node) for binding in bindings)
            else:
                counts = fills(copy, request, group, self._membership)
            is_current = (
                counts and copy.task.revision == group.revision and not is_leaving(copy.task, request)
            )
            is_offered = bool(copy.task.shed) and self._membership.state_of(copy.node) is not Liveness.LOST
            is_queued = not instance.may_update(group, copy.node, replica)
            is_filled |= is_current or (counts and (is_queued or not group.claims)) or is_offered
            if counts or self._membership.state_of(copy.node) is not Liveness.LOST:
                yield from self._copy_rows(copy, is_current=is_current)
        if not is_filled:
            # The copy on a node that is cut off may well be the one to fill the slot again.
            ended = {s.service for copy in copies for s in copy.task.services if request.awaits_deploy(s)}
            for row in waiting_rows(slot, group, self._zone, "", self._why_waiting(request, group, slot)):
                yield replace(row, awaits_deploy=row.service in ended)

    def _global_rows(self, instance: Instance, group: Group, copies: list[Copy]) -> Iterator[TaskInfo]:
        request = instance.request
        slot = Slot(request.stack.name, group.name, 0)
        by_node = {copy.node: copy for copy in copies}
        eligible = [
            node
            for node, member in sorted(self._membership.members.items())
            if member.state is not Liveness.LOST
            and not check_global(view_of(self._zone_tasks, self._membership, node, slot.stack), group)
        ]
        for node in sorted({*eligible, *by_node}):
            copy = by_node.get(node)
            is_current = copy is not None and not copy.task.stopping and copy.task.revision == group.revision
            if copy and self._membership.state_of(node) is not Liveness.LOST:
                yield from self._copy_rows(copy, is_current=is_current)
            is_queued = copy and not instance.may_update(group, node, 0)
            if (
                node in eligible
                and not is_current
                and not is_queued
                and self._membership.state_of(node) is Liveness.ALIVE
            ):
                yield from waiting_rows(slot, group, self._zone, node, self._delay(node, slot, local=True))
        if not eligible and request.home == self._zone:
            yield from waiting_rows(slot, group, self._zone, "", NOWHERE)

    def _copy_rows(self, copy: Copy, *, is_current: bool, is_stopping: bool = False) -> Iterator[TaskInfo]:
        node, task = copy
        liveness, request = self._membership.state_of(node), self._instances.requests[task.stack].record
        for status in task.services:
            state, detail = (
                status.state,
                status.detail or task.trouble or "offered to other nodes" * bool(task.shed),
            )
            if request.resumes(status):
                state = State.RESTARTING  # Its host has yet to say so.
            if task.stopping or is_stopping:
                state, detail = State.STOPPING, ""
            if liveness is not Liveness.ALIVE and not task.is_finished:
                state, detail = (
                    State.UNKNOWN if liveness is Liveness.LOST else state,
                    f"{node} {_ABSENCE[liveness]}",
                )
            yield TaskInfo(
                task.stack,
                status.service,
                task.group,
                task.replica,
                state,
                node,
                task.attempt,
                is_current,
                status.restarts,
                detail,
                status.ports,
                self._zone,
                found_volumes=status.found_volumes,
                is_image_outdated=is_current and liveness is Liveness.ALIVE and status.is_image_outdated,
                awaits_deploy=is_current and request.awaits_deploy(status),
            )

    def _why_waiting(self, request: Request, group: Group, slot: Slot) -> str:
        if not group.claims:
            return self._delay(rank(slot.stack, self._membership.present)[0], slot, local=False)
        known = self._instances.bindings_for(slot.stack, group.claims, slot.replica)
        if any(entry.record.is_disputed(request.purge) for entry in known):
            return DISPUTED
        bindings = [entry.record for entry in known if entry.record.stage is not Stage.RELEASED]
        homes = sorted({binding.node for binding in bindings})
        if leaving := [binding.previous for binding in bindings if binding.stage is Stage.MOVING]:
            return f"it moves once {leaving[0]} has stopped it"
        if len(homes) > 1:
            return f"its data is spread over {' and '.join(homes)}; bring it together with `fogorch move`"
        is_bound = bool(homes) and is_bound_to(homes[0], group.claims, bindings)
        node = homes[0] if is_bound else request.binder
        if absence := _ABSENCE.get(self._membership.state_of(node)):
            duty = "holds" if is_bound else "chooses the node for"
            return f"{node}, which {duty} its data, {absence}; `fogorch move --force` does without it"
        return self._delay(node, slot, local=is_bound)

    def _delay(self, node: str, slot: Slot, *, local: bool) -> str:
        published = self._zone_tasks.lists.get(node)
        delays = published.record.delays if published else ()
        return next((d.reason for d in delays if (d.stack, d.group, d.local) == (*slot[:2], local)), "")

    async def on_list_tasks(self, caller: str, query: Query) -> TaskReport:
        if query.is_fresh:
            await self._gossip.pull(self._zone_tasks.of(query.stack), calls.SURVEY_TASKS, query)
        if query.stack:
            request = self._instances.find(query.stack)
            updates = self._instances.updates_of(query.stack) if request.record.home == self._zone else ()
            rows = tuple(self.rows(request.record))
            return TaskReport(rows, request.record.counter, request.digest, updates=updates)
        requests = sorted(self._instances.requests.items())
        return TaskReport(tuple(row for _, request in requests for row in self.rows(request.record)))

    async def on_list_contacts(self, caller: str, _: Nothing) -> Contacts:
        members = self._membership.members.values()
        ranked = sorted(members, key=lambda member: (member.state is not Liveness.ALIVE, member.record.node))
        elsewhere = (
            contact for node_record in self._records.other_zones.values() for contact in node_record.contacts
        )
        return Contacts(
            (*(member.record.address for member in ranked), *(contact.address for contact in elsewhere))
        )

    async def on_list_nodes(self, caller: str, _: Nothing) -> NodeReport:
        return NodeReport(tuple(map(self._describe, sorted(self._membership.members))))

    def _describe(self, node: str) -> NodeInfo:
        member, published = self._membership.members[node], self._zone_tasks.lists.get(node)
        tasks = published.record.tasks if published else ()
        return NodeInfo(
            name=node,
            address=member.record.address,
            state=member.state,
            zone=member.identity.zone,
            labels=member.identity.labels,
            signer=member.identity.signer,
            arch=member.record.arch,
            runtime=member.record.runtime,
            tasks=len(tasks),
            capacity=member.record.capacity,
            reserved=published.record.reserved if published else Resources(),
            used=None if member.state is Liveness.LOST else self._loads.of(node),
            taints=self._taints(node),
            accelerators=member.record.accelerators,
            expires_at=member.identity.expires_at,
            release=member.record.release,
        )

    def _taints(self, node: str) -> tuple[Taint, ...]:
        published = self._zone_tasks.lists.get(node)
        return published.record.taints if published else ()

    async def on_list_events(self, caller: str, query: EventQuery) -> EventReport:
        if query.stack:
            self._instances.find(query.stack)
        nodes = list(self._membership.present)
        questions = {node: EventQuery(query.stack, {node: query.after.get(node, 0)}) for node in nodes}
        reports = await asyncio.gather(
            *(self._peers.try_call(n, calls.READ_EVENTS, questions[n]) for n in nodes)
        )
        answered = {node: report for node, report in zip(nodes, reports, strict=True) if report}
        events = latest(event for report in answered.values() for event in report.events)
        return EventReport(events, tuple(sorted(self._membership.members.keys() - answered.keys())))

    async def on_read_events(self, caller: str, query: EventQuery) -> EventReport:
        return EventReport(self._events.read(query.stack, query.after.get(self._me, 0)))


def waiting_rows(slot: Slot, group: Group, zone: str, node: str, reason: str) -> Iterator[TaskInfo]:
    for service in group.services:
        yield TaskInfo(
            slot.stack, service.name, slot.group, slot.replica, State.WAITING, node, detail=reason, zone=zone
        )
