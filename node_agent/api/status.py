"""`ps`, `nodes` and `events`. All but the events are read from this node's own record store."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fogorch.records.members import Liveness
from fogorch.records.rollouts import Direction
from fogorch.records.tasks import Slot, State, Task
from fogorch.rpc import calls
from fogorch.rpc.messages import Contacts, EventQuery, Nothing, Query
from fogorch.rpc.reports import Event, EventReport, NodeInfo, NodeReport, TaskInfo, TaskReport
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.gossip.broadcast import Gossip
from node_agent.gossip.loads import Loads
from node_agent.membership.members import Membership
from node_agent.scheduler.copies import Copy, describe_distance, is_too_far
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import ABSENCES
from node_agent.scheduler.planners.steps import Running
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instance, Instances
from node_agent.transport.peers import Peers

_MAX_EVENTS = 5000


def latest(events: Iterable[Event]) -> tuple[Event, ...]:
    return tuple(sorted(events, key=lambda event: (event.time, event.node, event.number))[-_MAX_EVENTS:])


@dataclass(eq=False, repr=False)
class Status:
    _zone: str
    _events: EventLog
    _instances: Instances
    _membership: Membership
    _peers: Peers
    _gossip: Gossip
    _loads: Loads
    _planners: Planners

    def rows(self, instance: Instance) -> Iterator[TaskInfo]:
        """Yields rows for this zone's slots, and for copies that are still here of other zones' slots."""
        jobs = {name for name, service in instance.stack.services.items() if service.is_job}
        stopped = (update for update in instance.updates if update.direction is not Direction.FORWARD)
        setbacks = {update.group: f"version {instance.request.counter} {update}" for update in stopped}
        for row in self._plain_rows(instance):
            yield replace(row, is_job=row.service in jobs, detail=row.detail or setbacks.get(row.group, ""))

    async def on_list_tasks(self, caller: str, query: Query) -> TaskReport:
        if query.is_fresh:
            await self._gossip.pull(self._instances.zone_tasks.of(query.stack), calls.SURVEY_TASKS, query)
        if query.stack:
            instance = self._instances.find(query.stack)
            rows, updates = tuple(self.rows(instance)), instance.updates if instance.is_home else ()
            return TaskReport(rows, instance.request.counter, instance.entry.digest, updates=updates)
        instances = (self._instances[name] for name in sorted(self._instances))
        return TaskReport(tuple(row for instance in instances for row in self.rows(instance)))

    async def on_list_contacts(self, caller: str, _: Nothing) -> Contacts:
        nodes = self._membership.alive_first(sorted(self._membership.members))
        elsewhere = (c.address for zone in self._instances.other_zones.values() for c in zone.contacts)
        return Contacts((*map(self._membership.address_of, nodes), *elsewhere))

    async def on_list_nodes(self, caller: str, _: Nothing) -> NodeReport:
        return NodeReport(tuple(map(self._describe, sorted(self._membership.members))))

    async def on_list_events(self, caller: str, query: EventQuery) -> EventReport:
        if query.stack:
            self._instances.find(query.stack)
        nodes = list(self._membership.present)
        questions = ((node, EventQuery(query.stack, {node: query.after.get(node, 0)})) for node in nodes)
        reports = await asyncio.gather(*(self._peers.try_call(n, calls.READ_EVENTS, q) for n, q in questions))
        answered = {node: report for node, report in zip(nodes, reports, strict=True) if report}
        events = latest(event for report in answered.values() for event in report.events)
        return EventReport(events, tuple(sorted(self._membership.members.keys() - answered.keys())))

    async def on_read_events(self, caller: str, query: EventQuery) -> EventReport:
        return EventReport(self._events.read(query.stack, query.after.get(self._membership.me, 0)))

    def _plain_rows(self, instance: Instance) -> Iterator[TaskInfo]:
        planners = {group.name: self._planners.of(instance, group) for group in instance.stack.groups}
        for planner in planners.values():
            for found in planner.status():
                if isinstance(found, Running):
                    yield from self._copy_rows(found.copy, is_current=found.is_current)
                    continue
                # The copy on a node that is cut off may well be the one to fill the slot again.
                statuses = (status for copy in found.copies for status in copy.task.services)
                ended = {status.service for status in statuses if instance.request.awaits_deploy(status)}
                for row in waiting_rows(found.slot, planner.group, self._zone, found.node, found.reason):
                    yield replace(row, awaits_deploy=row.service in ended)
        homes = {(entry.record.node, entry.record.replica) for entry in instance.bindings.values()}
        for node, tasks in sorted(instance.tasks.items()):
            for task in tasks:
                if task.group in planners and task.replica < planners[task.group].replicas:
                    continue
                # Whoever stopped work with data may be about to copy that, and must not think it safe.
                is_known = task.group in planners or instance.request.deleted
                has_data = is_known and (node, task.replica) in homes
                if has_data or self._membership.state_of(node) is not Liveness.LOST:
                    rows = self._copy_rows(Copy(node, task), is_current=False, is_stopping=not task.yields)
                    yield from rows

    def _copy_rows(self, copy: Copy, *, is_current: bool, is_stopping: bool = False) -> Iterator[TaskInfo]:
        node, task = copy
        liveness, request = self._membership.state_of(node), self._instances[task.stack].request
        group = request.stack.group(task.group)
        far = describe_distance(task, group) if group and is_too_far(task, group) else ""
        for status in task.services:
            state = status.state
            detail = "; ".join(
                filter(None, [status.detail or task.trouble or self._describe_offer(task), far])
            )
            if request.resumes(status):
                state = State.RESTARTING  # Its host has yet to say so.
            if task.stopping or is_stopping:
                state, detail = State.STOPPING, ""
            if liveness is not Liveness.ALIVE and not task.is_finished:
                state = State.UNKNOWN if liveness is Liveness.LOST else state
                detail = f"{node} {ABSENCES[liveness]}"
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
                is_too_far=bool(far),
            )

    def _describe_offer(self, task: Task) -> str:
        if task.shed and (to := task.destination):
            return f"moving to {to.node}" if to.zone == self._zone else f"moving to zone {to.zone}"
        return "offered to other nodes" if task.shed else ""

    def _describe(self, node: str) -> NodeInfo:
        member, published = self._membership.members[node], self._instances.zone_tasks.lists.get(node)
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
            taints=published.record.taints if published else (),
            accelerators=member.record.accelerators,
            expires_at=member.identity.expires_at,
            release=member.record.release,
        )


def waiting_rows(slot: Slot, group: Group, zone: str, node: str, reason: str) -> Iterator[TaskInfo]:
    for service in group.services:
        yield TaskInfo(
            slot.stack, service.name, slot.group, slot.replica, State.WAITING, node, detail=reason, zone=zone
        )
