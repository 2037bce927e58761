"""Prints tasks, nodes, events, usage, placements and versions as text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby

from fogorch.cli.output import print_table, say
from fogorch.client import (
    Change,
    Estimate,
    Event,
    Health,
    MoveInfo,
    MoveReport,
    NodeInfo,
    Placement,
    Source,
    StackStatus,
    State,
    TaskInfo,
    UsageInfo,
    Version,
    ZoneInfo,
)
from fogorch.records.bids import Bid, Caveat
from fogorch.security.identity import DEFAULT_ZONE
from fogorch.spec.durations import format_duration
from fogorch.spec.resources import format_size
from fogorch.spec.stack import Port
from fogorch.spec.usage import METRICS, format_usage, to_usage

_RESERVED_AXES = ("cpu", "memory", "disk")
_LAST_DATE = 253370764800  # The year 9999. A node's clock can say anything.
_KEYS_NAMED = 3


def print_tasks(tasks: Sequence[TaskInfo]) -> None:
    header = ["STACK", "SERVICE", "REPLICA", "STATE", "NODE", "ZONE", "RESTARTS", "PORTS", "DETAIL"]
    rows = (
        (
            t.stack,
            t.service,
            t.replica,
            t.state,
            t.node or "-",
            t.zone,
            t.restarts,
            _ports(t.ports),
            _detail(t),
        )
        for t in tasks
    )
    print_table(header, rows, hide=None if any(task.zone != DEFAULT_ZONE for task in tasks) else "ZONE")


def print_status(status: StackStatus) -> None:
    def row(zone: ZoneInfo) -> tuple[object, ...]:
        if zone.health is not Health.OFFLINE:
            return (
                zone.zone,
                zone.version or "?",
                zone.health,
                f"{zone.ready}/{zone.wanted}",
                "now",
                zone.detail,
            )
        seen = format_time(zone.last_seen) if zone.last_seen else "?"
        return zone.zone, zone.version or "?", zone.health, "?", seen, zone.detail

    say("; ".join([f"{status.stack}: version {status.version}", *status.updates]))
    print_table(("ZONE", "VERSION", "HEALTH", "READY", "LAST SEEN", "DETAIL"), map(row, status.zones))
    if status.failures:
        say(f"`fogorch logs {status.stack} --failed` prints the last lines of what has failed.")


def print_nodes(nodes: Sequence[NodeInfo]) -> None:
    amounts = ("CPU used/reserved/all", "MEMORY used/reserved/all")
    header = ("NAME", "STATE", "ADDRESS", "ZONE", "TASKS", *amounts, "TAINTS", "LABELS", "ACCELERATORS")
    print_table(
        header, map(_node_row, nodes), hide=None if any(n.accelerators for n in nodes) else "ACCELERATORS"
    )


def print_events(events: Iterable[Event]) -> None:
    rows = ((format_time(event.time), event.node, event.kind, event.message) for event in events)
    print_table(("TIME", "NODE", "KIND", "MESSAGE"), rows)


def print_event(event: Event) -> None:
    say(f"{format_time(event.time)}  {event.node}  {event.kind:12}  {event.message}")


def print_usage(rows: Sequence[UsageInfo]) -> None:
    figure = "mean..peak" if any(row.peak for row in rows) else "used"
    titles = {metric: metric.upper().replace("_", " ") for metric in METRICS}
    header = [f"{title} {figure}/reserved" if m in _RESERVED_AXES else title for m, title in titles.items()]

    def cell(row: UsageInfo, metric: str) -> str:
        figures = (format_usage(metric, each[metric]) for each in (row.used, row.peak) if metric in each)
        used = "..".join(figures) or "?"
        if metric not in _RESERVED_AXES:
            return used
        return f"{used} / {format_usage(metric, to_usage(row.reserved)[metric])}"

    def line(row: UsageInfo) -> list[str]:
        name = f"{row.stack}/{row.service}/{row.replica}" if row.stack else "(host)"
        return [row.node, name, *(cell(row, metric) for metric in METRICS), row.detector]

    print_table(("NODE", "CONTAINER", *header, "DETECTOR"), map(line, rows))


def print_placements(placements: Iterable[Placement], *, with_bids: bool = True) -> None:
    for placement in placements:
        say(f"{'+'.join(placement.services)}/{_ranges(placement.replicas)}: {placement.summary}")
        for estimate in placement.estimates if with_bids else ():
            say(f"  {estimate.service}: {describe_estimate(estimate)}")
        if with_bids and placement.bids:
            _print_bids(placement.bids)
        if with_bids and (placement.bids or placement.estimates):
            say()


def describe_estimate(estimate: Estimate) -> str:
    """Such as "estimated from the fleet (39 services, 3 d), medium confidence: up to 0.4 cores and ..."."""
    source = {Source.CHART: "its chart", Source.NODE: f"its use on {estimate.node}"}.get(
        estimate.source, f"the {estimate.source}"
    )
    if estimate.measured_s:
        services = f"{estimate.services} services, " if estimate.services > 1 else ""
        source += f" ({services}{format_duration(estimate.measured_s)})"
    cores, memory = (format_usage(axis, estimate.high.get(axis, 0)) for axis in ("cpu", "memory"))
    share = f"{100 * (1 - estimate.risk):g}% of the time"
    amounts = f"up to {cores} cores and {memory}, {share}"
    return f"estimated from {source}, {estimate.confidence} confidence: {amounts}"


def print_moves(report: MoveReport) -> None:
    def place(node: str, zone: str) -> str:
        return "-" if not node else node if zone == DEFAULT_ZONE else f"{node} ({zone})"

    def row(move: MoveInfo) -> tuple[object, ...]:
        places = (place(move.node, move.zone), place(move.to_node, move.to_zone))
        reason = "; ".join(filter(None, [move.why, move.detail]))
        return move.stack, "+".join(move.services), move.replica, move.state, *places, reason

    if report.moves:
        print_table(("STACK", "SERVICE", "REPLICA", "STATE", "FROM", "TO", "REASON"), map(row, report.moves))
    else:
        say("There is nothing to move.")


def _print_bids(bids: Sequence[Bid]) -> None:
    terms = sorted({term for bid in bids for score in bid.scores[:1] for term in score.terms})

    def row(bid: Bid) -> list[str]:
        if not bid.scores:
            return [bid.node, *"-" * (1 + len(terms)), str(bid.refusal)]
        score = bid.scores[0]
        taints = [taint for taint in score.taints if taint not in list(Caveat)]
        notes = [f"tainted by {', '.join(taints)}, so behind those that are not"] if taints else []
        note = "; ".join(
            [*notes, *(f"a last resort: {each.meaning}" for each in Caveat if each in score.taints)]
        )
        return [bid.node, f"{score.total:.3f}", *(f"{score.terms.get(term, 0):+.3f}" for term in terms), note]

    notes = "NOTE" if any(row(bid)[-1] for bid in bids) else ""
    print_table(("NODE", "SCORE", *map(str.upper, terms), notes), map(row, bids), indent="  ")


def _node_row(node: NodeInfo) -> tuple[object, ...]:
    amounts = (node.used, node.reserved, node.capacity)
    return (
        node.name,
        f"{node.state},signer" if node.signer else node.state,
        node.address,
        node.zone,
        node.tasks,
        " / ".join(f"{round(a.cpu_millis / 1000, 2):g}" if a else "?" for a in amounts),
        " / ".join(format_size(a.memory_bytes) if a else "?" for a in amounts),
        ",".join(map(str, node.taints)) or "-",
        ",".join(f"{key}={value}" for key, value in node.labels.items()),
        _accelerators(node),
    )


def _accelerators(node: NodeInfo) -> str:
    kinds = Counter[str]()
    for a in node.accelerators:
        memory = format_size(a.memory_bytes) if a.memory_bytes else ""
        kinds[" ".join(filter(None, (a.type, a.name, memory, a.driver, a.driver_version)))] += 1
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def _detail(task: TaskInfo) -> str:
    return task.detail or ("" if task.current or task.state is State.STOPPING else "about to be replaced")


def _ports(ports: Iterable[Port]) -> str:
    def address(port: Port) -> str:
        return f"[{port.host_ip}]:" if ":" in port.host_ip else port.host_ip and f"{port.host_ip}:"

    return ",".join(f"{address(port)}{port.published}->{port.target}/{port.protocol}" for port in ports)


def format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(min(max(seconds, 0), _LAST_DATE)):%Y-%m-%d %H:%M:%S}"


def _ranges(numbers: Sequence[int]) -> str:
    """Such as "0-3,7"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def print_changes(changes: Sequence[Change]) -> None:
    for service, own in _by_service(changes):
        if not own[0].key:
            say(f"+ {service} ({own[0].new})".removesuffix(" ()") if own[0].old is None else f"- {service}")
            continue
        say(f"~ {service} ({'new containers' if any(change.restarts for change in own) else 'no restart'})")
        for change in own:
            values = ("(none)" if value is None else value for value in (change.old, change.new))
            say(f"    {change.key}: {'changed' if change.old == change.new else ' -> '.join(values)}")
    if not changes:
        say("no service changes")


def print_versions(versions: Iterable[Version]) -> None:
    def row(v: Version) -> tuple[object, ...]:
        changes = "; ".join(_brief(service, own) for service, own in _by_service(v.changes))
        return (
            v.number,
            format_time(v.made_at),
            v.author,
            v.note,
            "; ".join(filter(None, (changes, v.outcome))),
        )

    print_table(("VERSION", "TIME", "BY", "COMMAND", "CHANGES"), map(row, versions))


def _by_service(changes: Iterable[Change]) -> list[tuple[str, list[Change]]]:
    return [(service, list(own)) for service, own in groupby(changes, key=lambda change: change.service)]


def _brief(service: str, changes: Sequence[Change]) -> str:
    if not changes[0].key:
        return f"{'+' if changes[0].old is None else '-'}{service}"
    return f"{service}: {first_few([change.key for change in changes], _KEYS_NAMED, ', ')}"


def first_few(words: Sequence[str], most: int, separator: str) -> str:
    """Such as "a, b and 3 more"."""
    shown = separator.join(words[:most])
    return f"{shown} and {len(words) - most} more" if len(words) > most else shown
