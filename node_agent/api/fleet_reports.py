"""Answers a question about one stack: its home asks the zones that follow it, and merges their reports."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic

from fogorch.learning.calls import ADVISE, LIST_LEARNERS
from fogorch.learning.reports import AdviceReport
from fogorch.records.tasks import Slot
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, R
from fogorch.rpc.relaying import merge, rows_told_by, task_table
from fogorch.rpc.reports import (
    Placement,
    PlacementReport,
    SilentZone,
    TaskInfo,
    TaskReport,
)
from fogorch.spec.stack import ClaimKind
from node_agent.api.status import offline_rows, rows_of_silent, waiting_rows
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.store.instances import Instance, Instances
from node_agent.zones.client import ZoneClient


@dataclass(frozen=True, slots=True)
class Answers(Generic[R]):
    """The zones' reports on a stack, with this zone's instance of it and its planners."""

    replies: Mapping[str, R]
    silent: tuple[str, ...]
    instance: Instance
    planners: Sequence[Planner]


@dataclass(eq=False, repr=False)
class FleetReports:
    _zone: str
    _instances: Instances
    _zone_client: ZoneClient
    _planners: Planners

    async def on_stack_report(self, call: Call[Any, R], caller: str, query: Any) -> R:
        instance = self._instances.find(query.stack)
        planners = [self._planners.of(instance, group) for group in instance.stack.groups]
        own = await self._zone_client.call(self._zone, call, query)
        zones = sorted({instance.home, *instance.assignment.followers} - {self._zone})
        slow_s = self._zone_client.slow_s if is_slow(call, query) else 0
        replies, silent = await self._zone_client.ask_each(zones, call, query, slow_s)
        if not (replies or silent or instance.is_shared):
            return own
        answers = Answers({self._zone: own, **replies}, silent, instance, planners)
        merged = merge(answers.replies, silent)
        report: R = _COMPLETIONS[call](merged, answers) if call in _COMPLETIONS else merged
        return report


def is_slow(call: Call[Any, Any], query: object) -> bool:
    slow = (calls.EXPLAIN, calls.CUT_OFF, calls.FIND_CERTIFICATES, calls.PLAN_MOVES, calls.REBALANCE)
    return bool(getattr(query, "over_s", 0)) or call in slow


def _tasks(report: TaskReport, answers: Answers[TaskReport]) -> TaskReport:
    instance, rows = answers.instance, list[TaskInfo]()
    for zone, reply in answers.replies.items():
        # A zone with another digest runs another version.
        told = rows_told_by(zone, reply, answers.silent)
        rows += (row if reply.digest == report.digest else replace(row, current=False) for row in told)
    version_of = cache(instance.version_of)
    rows = [replace(row, version=version_of(row.group, row.revision) or row.version) for row in rows]
    last_heard = list(rows_of_silent(instance, answers.silent))
    rows += _unheard(answers, instance, last_heard)
    silent = tuple(_silent_zone(instance, zone, last_heard) for zone in answers.silent)
    failures = (each for r in answers.replies.values() if r.digest == report.digest for each in r.failures)
    report = replace(report, silent=silent, failures=tuple(dict.fromkeys(failures)))
    rows = list(task_table(rows))
    rows += _missing(answers, {(row.group, row.replica, row.zone) for row in rows})
    return replace(report, tasks=task_table(rows))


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
    instance = answers.instance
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


_COMPLETIONS: dict[Call[Any, Any], Callable[[Any, Answers[Any]], Any]] = {
    calls.LIST_TASKS: _tasks,
    calls.EXPLAIN: _placements,
    ADVISE: _advice,
}
"""What the home adds to the merged reports of a stack's zones."""
STACK_REPORTS = (
    *_COMPLETIONS,
    calls.PLAN_MOVES,
    calls.REBALANCE,
    calls.LIST_EVENTS,
    calls.LIST_AUDIT,
    calls.LIST_USAGE,
)
REPORTS = (
    *STACK_REPORTS,
    calls.LIST_NODES,
    calls.LIST_ACCOUNTS,
    calls.FIND_CERTIFICATES,
    calls.CUT_OFF,
    LIST_LEARNERS,
)
"""Every zone answers these, unless they are about one stack."""
