"""`ps`, `nodes` and `events`. All but the events are read from this node's own record store."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from fogorch.records.members import Liveness
from fogorch.records.rollouts import Direction, FailedCopy, GroupUpdate
from fogorch.records.tasks import SOUND, Slot, State, Task, UpdateHealth, UpdateStage
from fogorch.rpc import calls
from fogorch.rpc.messages import Contacts, EventQuery, Nothing, Query
from fogorch.rpc.relaying import latest
from fogorch.rpc.reports import EventReport, NodeInfo, NodeReport, TaskInfo, TaskReport
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from fogorch.spec.windows import waits_for
from node_agent.gossip.broadcast import Gossip
from node_agent.gossip.loads import Loads
from node_agent.membership.members import Membership
from node_agent.rollout.pacing import Hosted, failed_copy
from node_agent.scheduler.copies import Copy, describe_distance, is_too_far
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import ABSENCES
from node_agent.scheduler.planners.steps import Running
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instance, Instances
from node_agent.transport.peers import Peers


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
        failed = {each.group: each.node for each in self._failures(instance, ())}
        version_of = cache(instance.version_of)
        for row in self._plain_rows(instance):
            detail, version = row.detail or setbacks.get(row.group, ""), version_of(row.group, row.revision)
            if not (detail or row.current) and row.state in SOUND and row.group in failed:
                detail = f"version {instance.request.counter} has failed on {failed[row.group]}"
            yield replace(row, is_job=row.service in jobs, detail=detail, version=version)

    async def on_list_tasks(self, caller: str, query: Query) -> TaskReport:
        if query.is_fresh:
            await self._gossip.pull(self._instances.zone_tasks.of(query.stack), calls.SURVEY_TASKS, query)
        if query.stack:
            instance = self._instances.find(query.stack)
            rows, updates = tuple(self.rows(instance)), instance.updates if instance.is_home else ()
            report = TaskReport(rows, instance.request.counter, instance.entry.digest, updates=updates)
            return replace(report, failures=self._failures(instance, updates))
        instances = [self._instances[name] for name in sorted(self._instances)]
        rows = tuple(
            row for instance in instances for row in (*self.rows(instance), *rows_of_silent(instance))
        )
        return TaskReport(rows)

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

    def _failures(self, instance: Instance, updates: Iterable[GroupUpdate]) -> tuple[FailedCopy, ...]:
        hosted = (Hosted(self._zone, node, task) for node, tasks in instance.tasks.items() for task in tasks)
        failures = (*(u.culprit for u in updates), *(failed_copy(instance.request, copy) for copy in hosted))
        return tuple(dict.fromkeys(filter(None, failures)))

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
                    is_staying = task.yields or (task.pending and not task.is_due(task.pending.revision))
                    yield from self._copy_rows(Copy(node, task), is_current=False, is_stopping=not is_staying)

    def _copy_rows(self, copy: Copy, *, is_current: bool, is_stopping: bool = False) -> Iterator[TaskInfo]:
        node, task = copy
        liveness, instance = self._membership.state_of(node), self._instances[task.stack]
        request, group, update = (
            instance.request,
            instance.stack.group(task.group),
            _describe_update(instance, task),
        )
        far = describe_distance(task, group) if group and is_too_far(task, group) else ""
        for status in task.services:
            state = status.state
            detail = "; ".join(
                filter(None, [status.detail or update or task.trouble or self._describe_offer(task), far])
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
                awaits_deploy=(is_current and request.awaits_deploy(status))
                or _has_gone_back(instance, task),
                is_too_far=bool(far),
                revision=task.revision,
                is_on_trial=status.service in task.on_trial and status.update_health is UpdateHealth.PENDING,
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


def _has_gone_back(instance: Instance, task: Task) -> bool:
    return task.undone is not None and instance.request.failure_of(task) is task.undone


def _describe_update(instance: Instance, task: Task) -> str:
    """Why a copy does not have the newest version."""
    version, group, pending = (
        f"version {instance.request.counter}",
        instance.stack.group(task.group),
        task.pending,
    )
    if task.undone and _has_gone_back(instance, task):
        return f"{version} failed here, and was undone: {task.undone.service}: {task.undone.reason}"
    if not pending or pending.revision != (group.revision if group else ""):
        return ""
    match pending.stage:
        case UpdateStage.FETCHING | UpdateStage.UNSUPPLIED if pending.detail:
            return f"{version}: {pending.detail}"
        case UpdateStage.OUTSIDE_WINDOW:
            return f"{version} {waits_for(instance.stack.window)}"
        case UpdateStage.HELD:
            return f"{version} waits for the hold of {pending.service}"
        case _:
            return ""


def rows_of_silent(instance: Instance, zones: Iterable[str] | None = None) -> Iterator[TaskInfo]:
    """Yields what zones ran when they were last heard: by default, the followers that the home misses."""
    for zone in instance.assignment.followers if zones is None else zones:
        sighting = instance.sighting_of(zone)
        if zones is None and not (sighting and sighting.is_silent):
            continue
        for copy in (copy for copy in (sighting.copies if sighting else ()) if not copy.task.stopping):
            task, version = copy.task, instance.version_of(copy.task.group, copy.task.revision)
            for row in offline_rows(task.slot, (status.service for status in task.services), zone):
                yield replace(
                    row,
                    node=copy.node,
                    attempt=task.attempt,
                    current=False,
                    revision=task.revision,
                    version=version,
                )


def offline_rows(slot: Slot, services: Iterable[str], zone: str) -> Iterator[TaskInfo]:
    for service in services:
        row = TaskInfo(
            slot.stack, service, slot.group, slot.replica, State.UNKNOWN, zone=zone, is_offline=True
        )
        yield replace(row, detail=f"zone {zone} does not answer")


def waiting_rows(slot: Slot, group: Group, zone: str, node: str, reason: str) -> Iterator[TaskInfo]:
    for service in group.services:
        yield TaskInfo(
            slot.stack, service.name, slot.group, slot.replica, State.WAITING, node, detail=reason, zone=zone
        )
