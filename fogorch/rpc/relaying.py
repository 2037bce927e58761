"""Which of a user's calls are answered for that user's eyes only, and how zones' reports become one."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from fogorch.records.users import AccountReport
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, R
from fogorch.rpc.reports import (
    AuditEntry,
    AuditReport,
    Event,
    EventReport,
    MoveReport,
    NodeReport,
    TaskInfo,
    TaskReport,
)

NOWHERE = "constraints or taints rule out every node"

_MAX_EVENTS, _MAX_AUDIT_ENTRIES = 5000, 20_000
_OPEN = (
    *(calls.RELAY, calls.LIST_CONTACTS, calls.FIND_ENDPOINTS, calls.READ_TOPOLOGY),
    *(calls.SUBMIT, calls.RESTORE),
    *(calls.FIND_HOLDERS, calls.UPLOAD_CHUNKS, calls.FIND_BLOB, calls.DOWNLOAD_CHUNKS),
    *(calls.UPLOAD_KEYS, calls.FIND_KEYS),
)
"""These tell what every node knows, or take records that are signed, or move what is encrypted already."""


def is_private(call: Call[Any, Any]) -> bool:
    """Whether a zone answers it to nodes of other zones only if a user has signed it."""
    return call.service == "Control" and call not in _OPEN


def merge(replies: Mapping[str, R], silent: Collection[str]) -> R:
    """Each list of the report gets the rows of all zones, and the silent ones count as unreachable."""
    reports: list[Any] = [
        replace(each, tasks=rows_told_by(zone, each, silent)) if isinstance(each, TaskReport) else each
        for zone, each in replies.items()
    ]
    names = [field.name for field in fields(reports[0]) if isinstance(getattr(reports[0], field.name), tuple)]
    lists = {name: tuple(row for report in reports for row in getattr(report, name)) for name in names}
    if "unreachable" in lists:
        lists["unreachable"] += tuple(f"zone {zone}" for zone in silent)
    merged: R = _tidied(replace(reports[0], **lists))
    return merged


def latest(events: Iterable[Event]) -> tuple[Event, ...]:
    return tuple(sorted(events, key=lambda event: (event.time, event.node, event.number))[-_MAX_EVENTS:])


def in_order(entries: Iterable[AuditEntry]) -> tuple[AuditEntry, ...]:
    return tuple(sorted(dict.fromkeys(entries), key=lambda entry: entry.time)[-_MAX_AUDIT_ENTRIES:])


def rows_told_by(zone: str, report: TaskReport, silent: Collection[str]) -> tuple[TaskInfo, ...]:
    """A zone speaks for another only if that is silent."""
    return tuple(row for row in report.tasks if row.zone == zone or row.zone in silent)


def task_table(rows: Collection[TaskInfo]) -> tuple[TaskInfo, ...]:
    """A global group that suits no node of its home waits for nothing if another zone runs it."""
    hosted = {(row.stack, row.group) for row in rows if row.node or row.is_offline}
    kept = (row for row in rows if row.detail != NOWHERE or (row.stack, row.group) not in hosted)
    return tuple(sorted(kept, key=lambda row: (row.stack, row.group, row.replica)))


def _tidied(report: Any) -> Any:
    match report:
        case TaskReport():
            return replace(report, tasks=task_table(report.tasks))
        case NodeReport():
            return replace(report, nodes=tuple(sorted(report.nodes, key=lambda node: (node.zone, node.name))))
        case EventReport():
            return replace(report, events=latest(report.events))
        case AuditReport():
            return replace(report, deeds=in_order(report.deeds))
        case AccountReport():
            return replace(report, accounts=tuple(dict.fromkeys(report.accounts)))
        case MoveReport():
            moves = sorted(report.moves, key=lambda move: (move.stack, move.group, move.replica))
            return MoveReport(tuple(moves), tuple(sorted({*report.unreachable})))
    return report
