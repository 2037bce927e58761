"""Makes one report of those that several zones gave."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, TypeVar

from fogorch.learning.calls import ADVISE, LIST_LEARNERS
from fogorch.learning.reports import AdviceReport
from fogorch.records.tasks import Slot, State
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.reports import EventReport, NodeReport, Placement, PlacementReport, TaskInfo, TaskReport
from fogorch.spec.stack import ClaimKind
from node_agent.api.audit import in_order
from node_agent.api.status import latest, waiting_rows
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.global_service import NOWHERE
from node_agent.store.instances import Instance

R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Answers(Generic[R]):
    """For one stack they come with its instance and planners, as the zone that gathered them has it."""

    replies: Mapping[str, R]
    silent: tuple[str, ...]
    instance: Instance | None = None
    planners: Sequence[Planner] = ()


def merge(call: Call[Any, R], answers: Answers[R]) -> R:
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
    rows = [
        row
        if reply.digest == report.digest
        else replace(row, current=False)  # That zone has another version.
        for reply in answers.replies.values()
        for row in reply.tasks
    ]
    hosted = {(row.stack, row.group) for row in rows if row.node}
    rows = [row for row in rows if row.detail != NOWHERE or (row.stack, row.group) not in hosted]
    rows += _missing(answers, {(row.group, row.replica, row.zone) for row in rows})
    return replace(report, tasks=tuple(sorted(rows, key=lambda row: (row.stack, row.group, row.replica))))


def _missing(answers: Answers[Any], shown: set[tuple[str, int, str]]) -> Iterator[TaskInfo]:
    """Rows for the slots that their zones have said nothing about."""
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
                rows = waiting_rows(slot, group, zone, "", f"zone {zone} does not answer")
                yield from (replace(row, state=State.UNKNOWN) for row in rows)
            else:
                yield from waiting_rows(slot, group, zone, "", f"it is on its way to zone {zone}")
    # Whoever removed work with data may be about to copy that, and must not think it safe.
    for binding in (entry.record for entry in instance.bindings.values() if instance.request.deleted):
        if (service := ClaimKind.SERVICE.name_in(binding.claim)) and binding.zone in answers.silent:
            where = (binding.replica, State.UNKNOWN, binding.node)
            detail = f"zone {binding.zone} does not answer"
            yield TaskInfo(
                stack.name, service, service, *where, current=False, detail=detail, zone=binding.zone
            )


def _placements(report: PlacementReport, answers: Answers[PlacementReport]) -> PlacementReport:
    found = [
        replace(placement, summary=f"{placement.summary} (zone {placement.zone})")
        for placement in report.placements
    ]
    shown = {(p.group, replica, p.zone) for p in found for replica in p.replicas}
    missing: dict[tuple[str, int], Placement] = {}
    for row in _missing(answers, shown):
        services = missing[row.group, row.replica].services if (row.group, row.replica) in missing else ()
        missing[row.group, row.replica] = Placement(
            row.group, (*services, row.service), (row.replica,), "", row.detail, zone=row.zone
        )
    return PlacementReport(tuple(sorted([*found, *missing.values()], key=lambda p: (p.group, p.replicas))))


def _advice(report: AdviceReport, _: Answers[AdviceReport]) -> AdviceReport:
    """That of the zone which has measured each service for longest."""
    longest = {advice.service: advice for advice in sorted(report.services, key=lambda a: a.measured_s)}
    return replace(
        report, services=tuple(longest[name] for name in dict.fromkeys(a.service for a in report.services))
    )


def _nodes(report: NodeReport, _: Answers[NodeReport]) -> NodeReport:
    return replace(report, nodes=tuple(sorted(report.nodes, key=lambda node: (node.zone, node.name))))


def _events(report: EventReport, _: Answers[EventReport]) -> EventReport:
    return replace(report, events=latest(report.events))


MERGES: dict[Call[Any, Any], Callable[[Any, Answers[Any]], Any]] = {
    calls.LIST_TASKS: _tasks,
    calls.EXPLAIN: _placements,
    calls.LIST_NODES: _nodes,
    calls.LIST_EVENTS: _events,
    calls.LIST_AUDIT: lambda report, _: replace(report, deeds=in_order(report.deeds)),
    calls.LIST_ACCOUNTS: lambda report, _: replace(report, accounts=tuple(dict.fromkeys(report.accounts))),
    **dict.fromkeys(
        (calls.LIST_USAGE, calls.FIND_CERTIFICATES, calls.CUT_OFF, LIST_LEARNERS), lambda report, _: report
    ),
    ADVISE: _advice,
}
