"""How reports look as text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby

from fogorch.cli.output import print_table, say
from fogorch.client import Event, NodeInfo, Placement, State, TaskInfo, UsageInfo
from fogorch.records.bids import Bid
from fogorch.security.identity import DEFAULT_ZONE
from fogorch.spec.resources import format_size
from fogorch.spec.stack import Port
from fogorch.spec.usage import METRICS, format_usage, to_usage

_RESERVED_AXES = ("cpu", "memory", "disk")
_LAST_DATE = 253370764800  # The year 9999. A node's clock can say anything.


def print_tasks(tasks: Sequence[TaskInfo]) -> None:
    has_zones = any(task.zone != DEFAULT_ZONE for task in tasks)

    def row(t: TaskInfo) -> tuple[object, ...]:
        where = (t.node or "-", *[t.zone] * has_zones)
        return t.stack, t.service, t.replica, t.state, *where, t.restarts, _ports(t.ports), _detail(t)

    header = (
        "STACK",
        "SERVICE",
        "REPLICA",
        "STATE",
        "NODE",
        *["ZONE"] * has_zones,
        "RESTARTS",
        "PORTS",
        "DETAIL",
    )
    print_table(header, map(row, tasks))


def print_nodes(nodes: Sequence[NodeInfo]) -> None:
    header = (
        "NAME",
        "STATE",
        "ADDRESS",
        "ZONE",
        "TASKS",
        "CPU used/reserved/all",
        "MEMORY used/reserved/all",
        "TAINTS",
        "LABELS",
    )
    if any(node.accelerators for node in nodes):
        print_table((*header, "ACCELERATORS"), ((*_node_row(node), _accelerators(node)) for node in nodes))
    else:
        print_table(header, map(_node_row, nodes))


def print_events(events: Iterable[Event]) -> None:
    print_table(
        ("TIME", "NODE", "KIND", "MESSAGE"),
        ((format_time(e.time), e.node, e.kind, e.message) for e in events),
    )


def print_event(event: Event) -> None:
    say(f"{format_time(event.time)}  {event.node}  {event.kind:12}  {event.message}")


def print_usage(rows: Sequence[UsageInfo]) -> None:
    figure = "mean..peak" if any(row.peak for row in rows) else "used"
    shown = [(metric, metric in _RESERVED_AXES) for metric in METRICS]
    header = [m.upper().replace("_", " ") + f" {figure}/reserved" * is_paired for m, is_paired in shown]

    def cell(row: UsageInfo, metric: str, is_paired: bool) -> str:
        used = "..".join(
            format_usage(metric, each[metric]) for each in (row.used, row.peak) if metric in each
        )
        return (used or "?") + (
            f" / {format_usage(metric, to_usage(row.reserved)[metric])}" if is_paired else ""
        )

    def line(row: UsageInfo) -> list[str]:
        name = f"{row.stack}/{row.service}/{row.replica}" if row.stack else "(host)"
        return [row.node, name, *(cell(row, *column) for column in shown), row.detector]

    print_table(("NODE", "CONTAINER", *header, "DETECTOR"), map(line, rows))


def print_placements(placements: Iterable[Placement], *, with_bids: bool) -> None:
    for placement in placements:
        say(f"{'+'.join(placement.services)}/{_ranges(placement.replicas)}: {placement.summary}")
        if with_bids and placement.bids:
            _print_bids(placement.bids)
            say()


def _print_bids(bids: Sequence[Bid]) -> None:
    terms = sorted({term for bid in bids for score in bid.scores[:1] for term in score.terms})

    def row(bid: Bid) -> list[str]:
        if not bid.scores:
            return [bid.node, *"-" * (1 + len(terms)), str(bid.refusal)]
        score = bid.scores[0]
        note = f"tainted by {', '.join(score.taints)}, so behind those that are not" if score.taints else ""
        return [bid.node, f"{score.total:.3f}", *(f"{score.terms.get(term, 0):+.3f}" for term in terms), note]

    notes = "NOTE" if any(row(bid)[-1] for bid in bids) else ""
    print_table(("NODE", "SCORE", *map(str.upper, terms), notes), map(row, bids), indent="  ")


def _node_row(node: NodeInfo) -> tuple[object, ...]:
    amounts = (node.used, node.reserved, node.capacity)
    return (
        node.name,
        f"{node.state}{',signer' * node.signer}",
        node.address,
        node.zone,
        node.tasks,
        " / ".join(f"{round(a.cpu_millis / 1000, 2):g}" if a else "?" for a in amounts),
        " / ".join(format_size(a.memory_bytes) if a else "?" for a in amounts),
        ",".join(map(str, node.taints)) or "-",
        ",".join(f"{key}={value}" for key, value in node.labels.items()),
    )


def _accelerators(node: NodeInfo) -> str:
    kinds = Counter(
        " ".join(
            filter(
                None,
                (
                    a.type,
                    a.name,
                    format_size(a.memory_bytes) * bool(a.memory_bytes),
                    a.driver,
                    a.driver_version,
                ),
            )
        )
        for a in node.accelerators
    )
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
