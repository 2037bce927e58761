"""Asks the zones for their reports, and merges these into one.

A question about one stack goes to its home, which asks the zones that follow it.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Generic

from fogorch.errors import UnreachableError
from fogorch.learning.calls import ADVISE, LIST_LEARNERS
from fogorch.learning.reports import AdviceReport
from fogorch.records.tasks import Slot
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, R
from fogorch.rpc.reports import (
    EventReport,
    MoveReport,
    NodeReport,
    Placement,
    PlacementReport,
    SilentZone,
    TaskInfo,
    TaskReport,
)
from fogorch.spec.stack import ClaimKind
from node_agent.api.audit import in_order
from node_agent.api.status import latest, offline_rows, rows_of_silent, waiting_rows
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.global_service import NOWHERE
from node_agent.store.instances import Instance, Instances
from node_agent.zones.client import ZoneClient
from node_agent.zones.homes import HomeLocator


@dataclass(frozen=True, slots=True)
class Answers(Generic[R]):
    """The zones' reports. Those about one stack come with this zone's instance of it, and its planners."""

    replies: Mapping[str, R]
    silent: tuple[str, ...]
    instance: Instance | None = None
    planners: Sequence[Planner] = ()


@dataclass(eq=False, repr=False)
class FleetReports:
    _zone: str
    _instances: Instances
    _zone_client: ZoneClient
    _homes: HomeLocator
    _planners: Planners

    async def on_report(self, call: Call[Any, R], caller: str, query: Any) -> R:
        if not getattr(query, "stack", ""):
            zones = list(await self._zone_client.other_zones())
            own, (replies, silent) = await asyncio.gather(
                self._zone_client.call(self._zone, call, query), self._ask(zones, call, query)
            )
            return _merge(call, Answers(dict(sorted({self._zone: own, **replies}.items())), silent))
        home, silent = await self._homes.home_of(query.stack)
        home = home or getattr(query, "zone", "")  # The user may know what this zone has yet to hear.
        if not home and silent:
            raise UnreachableError(
                f"zone {silent[0]} does not answer, and no other knows a stack {query.stack[:80]!r}"
            )
        try:
            return await self._zone_client.call_slow(home, call, query, for_stack=True)
        except UnreachableError:
            if query.stack not in self._instances:
                raise
            return await self.on_stack_report(call, caller, query)  # A follower knows much without its home.

    async def on_stack_report(self, call: Call[Any, R], caller: str, query: Any) -> R:
        instance = self._instances.find(query.stack)
        planners = [self._planners.of(instance, group) for group in instance.stack.groups]
        own = await self._zone_client.call(self._zone, call, query)
        zones = sorted({instance.home, *instance.assignment.followers} - {self._zone})
        replies, silent = await self._ask(zones, call, query)
        return _merge(call, Answers({self._zone: own, **replies}, silent, instance, planners))

    async def _ask(
        self, zones: list[str], call: Call[Any, R], query: Any
    ) -> tuple[dict[str, R], tuple[str, ...]]:
        is_slow = getattr(query, "over_s", 0) or call in (
            calls.EXPLAIN,
            calls.CUT_OFF,
            calls.FIND_CERTIFICATES,
            calls.PLAN_MOVES,
            calls.REBALANCE,
        )
        slow_s = self._zone_client.slow_s if is_slow else 0
        return await self._zone_client.ask_each(zones, call, query, slow_s)


def _merge(call: Call[Any, R], answers: Answers[R]) -> R:
    """Each list of the report gets the rows of all zones, and the silent ones count as unreachable."""
    reports: list[Any] = list(answers.replies.values())
    if len(reports) == 1 and not answers.silent and not (answers.instance and answers.instance.is_shared):
        return answers.replies[next(iter(answers.replies))]
    names = [field.name for field in fields(reports[0]) if isinstance(getattr(reports[0], field.name), tuple)]
    lists = {name: tuple(row for report in reports for row in getattr(report, name)) for name in names}
    if "unreachable" in lists:
        lists["unreachable"] += tuple(f"zone {zone}" for zone in answers.silent)
    merged: R = MERGES[call](replace(reports[0], **lists), answers)
    return merged


def _tasks(report: TaskReport, answers: Answers[TaskReport]) -> TaskReport:
    instance, rows = answers.instance, list[TaskInfo]()
    for zone, reply in answers.replies.items():
        # A zone speaks for another only if that is silent. One with another digest runs another version.
        told = (row for row in reply.tasks if row.zone == zone or row.zone in answers.silent)
        rows += (row if reply.digest == report.digest else replace(row, current=False) for row in told)
    if instance:
        version_of = cache(instance.version_of)
        rows = [replace(row, version=version_of(row.group, row.revision) or row.version) for row in rows]
        last_heard = list(rows_of_silent(instance, answers.silent))
        rows += _unheard(answers, instance, last_heard)
        silent = tuple(_silent_zone(instance, zone, last_heard) for zone in answers.silent)
        failures = (
            each for r in answers.replies.values() if r.digest == report.digest for each in r.failures
        )
        report = replace(report, silent=silent, failures=tuple(dict.fromkeys(failures)))
    hosted = {(row.stack, row.group) for row in rows if row.node or row.is_offline}
    rows = [row for row in rows if row.detail != NOWHERE or (row.stack, row.group) not in hosted]
    rows += _missing(answers, {(row.group, row.replica, row.zone) for row in rows})
    return replace(report, tasks=tuple(sorted(rows, key=lambda row: (row.stack, row.group, row.replica))))


def _unheard(
    answers: Answers[TaskReport], instance: Instance, last_heard: list[TaskInfo]
) -> Iterator[TaskInfo]:
    """Yields rows for what silent zones may run, but for the slots that the home has numbered."""
    numbered = {planner.group.name for planner in answers.planners if planner.is_auctioned}
    yield from (row for row in last_heard if row.group not in numbered)
    for group in (planner.group for planner in answers.planners if not planner.is_auctioned):
        for zone in (zone for zone in answers.silent if not instance.sighting_of(zone)):
            yield from offline_rows(
                Slot(instance.name, group.name, 0), (s.name for s in group.services), zone
            )


def _silent_zone(instance: Instance, zone: str, last_heard: list[TaskInfo]) -> SilentZone:
    sighting, versions = instance.sighting_of(zone), (row.version for row in last_heard if row.zone == zone)
    return SilentZone(zone, sighting.seen_at if sighting else 0, min(versions, default=0))


def _missing(answers: Answers[Any], shown: set[tuple[str, int, str]]) -> Iterator[TaskInfo]:
    """Yields rows for the slots that their zones have said nothing about."""
    if not (instance := answers.instance):
        return
    stack = instance.stack
    covered = {(group, replica) for group, replica, zone in shown if zone == instance.assignment.standby}
    for planner in (planner for planner in answers.planners if planner.is_auctioned):
        group = planner.group
        for slot in (Slot(stack.name, group.name, replica) for replica in range(group.replicas)):
            zone = planner.zone_of(slot.replica)
            if (*slot[1:], zone) in shown or (zone in answers.silent and slot[1:] in covered):
                continue
            if zone in answers.silent:
                yield from offline_rows(slot, (service.name for service in group.services), zone)
            else:
                yield from waiting_rows(slot, group, zone, "", f"it is on its way to zone {zone}")
    # Whoever removed work with data may be about to copy that, and must not think it safe.
    for binding in (entry.record for entry in instance.bindings.values() if instance.request.deleted):
        is_listed = any((replica, zone) == (binding.replica, binding.zone) for _, replica, zone in shown)
        if (
            (service := ClaimKind.SERVICE.name_in(binding.claim))
            and binding.zone in answers.silent
            and not is_listed
        ):
            rows = offline_rows(Slot(stack.name, service, binding.replica), [service], binding.zone)
            yield from (replace(row, node=binding.node, current=False) for row in rows)


def _placements(report: PlacementReport, answers: Answers[PlacementReport]) -> PlacementReport:
    found = [replace(p, summary=f"{p.summary} (zone {p.zone})") for p in report.placements]
    shown = {(p.group, replica, p.zone) for p in found for replica in p.replicas}
    missing: dict[tuple[str, int], Placement] = {}
    for row in _missing(answers, shown):
        slot = (row.group, row.replica)
        services = (*missing[slot].services, row.service) if slot in missing else (row.service,)
        missing[slot] = Placement(row.group, services, (row.replica,), "", row.detail, zone=row.zone)
    return PlacementReport(tuple(sorted([*found, *missing.values()], key=lambda p: (p.group, p.replicas))))


def _advice(report: AdviceReport, _: Answers[AdviceReport]) -> AdviceReport:
    """For each service, keeps the advice of the zone that has measured it for longest."""
    longest = {advice.service: advice for advice in sorted(report.services, key=lambda a: a.measured_s)}
    names = dict.fromkeys(advice.service for advice in report.services)
    return replace(report, services=tuple(longest[name] for name in names))


def _moves(report: MoveReport, _: Answers[MoveReport]) -> MoveReport:
    moves = sorted(report.moves, key=lambda move: (move.stack, move.group, move.replica))
    return MoveReport(tuple(moves), tuple(sorted({*report.unreachable})))


def _nodes(report: NodeReport, _: Answers[NodeReport]) -> NodeReport:
    return replace(report, nodes=tuple(sorted(report.nodes, key=lambda node: (node.zone, node.name))))


def _events(report: EventReport, _: Answers[EventReport]) -> EventReport:
    return replace(report, events=latest(report.events))


MERGES: dict[Call[Any, Any], Callable[[Any, Answers[Any]], Any]] = {
    calls.LIST_TASKS: _tasks,
    calls.EXPLAIN: _placements,
    calls.PLAN_MOVES: _moves,
    calls.REBALANCE: _moves,
    calls.LIST_NODES: _nodes,
    calls.LIST_EVENTS: _events,
    calls.LIST_AUDIT: lambda report, _: replace(report, deeds=in_order(report.deeds)),
    calls.LIST_ACCOUNTS: lambda report, _: replace(report, accounts=tuple(dict.fromkeys(report.accounts))),
    **dict.fromkeys(
        (calls.LIST_USAGE, calls.FIND_CERTIFICATES, calls.CUT_OFF, LIST_LEARNERS), lambda report, _: report
    ),
    ADVISE: _advice,
}
