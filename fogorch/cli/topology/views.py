"""A graph with the cluster's nodes marked on it, and how that looks as text."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fogorch.cli.output import print_table, say
from fogorch.client import GraphInfo, Link, TopologyReport
from fogorch.records.paths import Paths
from fogorch.records.topology import Position
from fogorch.spec.addresses import Address
from fogorch.text import counted

NOT_A_NODE = "not in the cluster"


@dataclass(frozen=True, slots=True)
class Place:
    name: str
    addresses: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    position: Position | None = None


@dataclass(frozen=True, slots=True)
class Chart:
    source: str
    number: int
    age_s: float
    is_stale: bool
    switches: tuple[Place, ...]
    hosts: tuple[Place, ...]
    links: tuple[Link, ...]
    missing_nodes: tuple[str, ...]

    @property
    def summary(self) -> str:
        switches = counted(len(self.switches), "switch", "switches")
        heard = f"heard {_age(self.age_s)} ago{', stale' if self.is_stale else ''}"
        return f"{switches}, {counted(len(self.hosts), 'host')}, {counted(len(self.links), 'link')}; {heard}"


def chart_of(info: GraphInfo, addresses: Mapping[str, str]) -> Chart:
    """`addresses` are the nodes', by name."""
    graph, paths = info.topology, Paths(info.topology)
    nodes: dict[str | None, list[str]] = defaultdict(list)
    for node, address in sorted(addresses.items()):
        nodes[paths.vertex_of(Address.parse(address).host)].append(node)
    switches, hosts = (
        tuple(
            Place(vertex.name, vertex.addresses, tuple(nodes[vertex.name]), vertex.position)
            for vertex in sorted(graph.vertices, key=lambda vertex: vertex.name)
            if vertex.is_host == is_host
        )
        for is_host in (False, True)
    )
    missing = tuple(nodes[None])
    return Chart(graph.source, graph.number, info.age_s, info.is_stale, switches, hosts, graph.links, missing)


def print_charts(charts: Iterable[Chart]) -> None:
    for number, chart in enumerate(charts):
        if number:
            say()
        say(f"{chart.source}: {chart.summary}")
        links: dict[str, list[tuple[str, Link]]] = defaultdict(list)
        for link in chart.links:
            links[link.one].append((link.other, link))
            links[link.other].append((link.one, link))
        switches = {switch.name for switch in chart.switches}
        _table(
            ("SWITCH", "LINKS", "ADDRESSES", "NODES"),
            [(s.name, len(links[s.name]), _listed(s.addresses), _listed(s.nodes)) for s in chart.switches],
        )
        trunks = [link for link in chart.links if {link.one, link.other} <= switches]
        _table(
            ("LINK", "DELAY", "LOAD", "SPEED"),
            sorted((" - ".join(sorted((link.one, link.other))), *figures(link)) for link in trunks),
        )
        _table(
            ("HOST", "ADDRESSES", "AT", "DELAY", "LOAD", "SPEED", "NODES"),
            [
                (host.name, _listed(host.addresses), at, *figures(link), ",".join(host.nodes) or NOT_A_NODE)
                for host in chart.hosts
                for at, link in links[host.name] or [("-", Link("", ""))]
            ],
        )
        if chart.missing_nodes:
            say()
            say(f"  Nodes that this graph lacks: {', '.join(chart.missing_nodes)}")


def print_round_trips(report: TopologyReport) -> None:
    if report.graphs:
        say()
    what = "fresh graph" if report.graphs else "graph"
    say(f"There is no {what}, so nodes use the round trips that they measure.")
    trips = sorted(report.round_trips_ms.items(), key=lambda trip: (trip[1], trip[0]))
    _table(("FROM", "TO", "ROUND TRIP"), [(report.node, node, format_ms(ms)) for node, ms in trips])


def figures(link: Link) -> tuple[str, str, str]:
    """Delay, load and speed, with a dash for what is not known."""
    mbit = link.bytes_per_s * 8 / 1e6
    speed = f"{mbit / 1000:.4g} Gbit/s" if mbit >= 1000 else f"{mbit:.4g} Mbit/s"
    load = f"{link.load:.0%}" if link.load or mbit else "-"
    return format_ms(link.delay_ms) if link.delay_ms else "-", load, speed if mbit else "-"


def format_ms(ms: float) -> str:
    return f"{round(ms, 2 if ms < 1 else 1):g} ms"


def _table(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    if rows:
        say()
        print_table(header, rows, indent="  ")


def _listed(words: Iterable[str]) -> str:
    return ",".join(words) or "-"


def _age(seconds: float) -> str:
    size, unit = next(
        ((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * s), (1, "s")
    )
    return f"{seconds / size:.0f} {unit}"
