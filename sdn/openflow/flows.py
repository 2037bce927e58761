"""What each switch should hold, as a pure function of the network.

Table 0 admits frames by port, and table 1 sends them on. A port with no role carries only the application's
own frames. No frame waits for the application, so the network goes on forwarding without it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import networkx
from networkx.utils import UnionFind

from fogorch.records.paths import cost_ms
from fogorch.records.topology import Link
from sdn.openflow.frames import ARP, OWN_MAC, OWN_MASK

CONTROLLER = 0xFFFFFFFD


class End(NamedTuple):
    switch: int
    port: int


class Role(Enum):
    EDGE = auto()
    """Hosts are behind it."""
    TREE = auto()
    """It leads to a switch, and floods."""
    SPARE = auto()
    """It leads to a switch, and carries only frames for known hosts."""
    SHUT = auto()
    """It has led to a switch, which may still be forwarding."""


class Flow(NamedTuple):
    table: int
    priority: int
    match: tuple[tuple[str, object], ...] = ()
    outputs: tuple[int, ...] = ()
    goes_on: bool = False


RETURN = Flow(0, 65000, (("eth_dst", (OWN_MAC, OWN_MASK)),), (CONTROLLER,))
_LEARN, _ADMIT, _FLOOD, _DELIVER = 300, 200, 100, 400


@dataclass(frozen=True)
class Fabric:
    """`cables` have a delay in ms, and `hosts` a MAC address."""

    switches: frozenset[int]
    roles: Mapping[End, Role]
    cables: Mapping[tuple[End, End], float]
    hosts: Mapping[str, End]


def assign_roles(roles: Mapping[End, Role], cables: Mapping[tuple[End, End], float]) -> dict[End, Role]:
    """Spans switches and cables with a tree, as STP does.

    Ports that flood keep doing so. The tree thus only loses dead links and gains new ones, and no mixture of
    old and new flows holds a loop.
    """
    segments: UnionFind[End] = UnionFind()
    for cable in cables:
        segments.union(*cable)
    # A plain switch between three ports would pass a frame for one to both of the others.
    spare = Role.SHUT if any(len(ends) > 2 for ends in segments.to_sets()) else Role.SPARE
    assigned = {end: Role.EDGE if role is Role.EDGE else Role.SHUT for end, role in roles.items()}
    ranked = sorted(
        (roles.get(end) is not Role.TREE, ms, end) for cable, ms in cables.items() for end in cable
    )
    joined: UnionFind[int | End] = UnionFind()
    for end in dict.fromkeys(end for *_, end in ranked):
        assigned[end] = spare if joined[end.switch] == joined[segments[end]] else Role.TREE
        joined.union(end.switch, segments[end])
    return assigned


def plan(fabric: Fabric) -> dict[int, set[Flow]]:
    tables = {switch: {RETURN, Flow(0, 1)} for switch in fabric.switches}
    flooded: dict[int, list[int]] = {switch: [] for switch in fabric.switches}
    for (switch, port), role in sorted(fabric.roles.items()):
        tables[switch].add(Flow(0, _ADMIT, (("in_port", port),), goes_on=role is not Role.SHUT))
        if role is Role.EDGE:
            tables[switch].add(Flow(0, _LEARN, (("eth_type", ARP), ("in_port", port)), (CONTROLLER,), True))
        if role in (Role.EDGE, Role.TREE):
            flooded[switch].append(port)
    for switch, ports in flooded.items():
        tables[switch].update(
            Flow(1, _FLOOD, (("in_port", p),), tuple(o for o in ports if o != p)) for p in ports
        )

    graph: networkx.Graph[int] = networkx.Graph()
    graph.add_nodes_from(sorted(fabric.switches))
    # Load is left out: routing by it moves the load, and so the routes, for ever.
    for ends, delay_ms in sorted(fabric.cables.items(), key=lambda cable: (-cable[1], cable[0])):
        if Role.SHUT not in map(fabric.roles.get, ends):
            graph.add_edge(
                ends[0].switch, ends[1].switch, weight=cost_ms(Link("", "", delay_ms)), ports=dict(ends)
            )
    exits: dict[int, dict[int, int]] = {}
    for mac, (home, port) in fabric.hosts.items():
        if home not in exits:
            nearer, _ = networkx.dijkstra_predecessor_and_distance(graph, home)
            exits[home] = {s: graph[s][min(hops)]["ports"][s] for s, hops in nearer.items() if s != home}
        for switch, out in (exits[home] | {home: port}).items():
            tables[switch].add(Flow(1, _DELIVER, (("eth_dst", mac),), (out,)))
    return tables


def roles_in(flows: Iterable[Flow]) -> dict[int, Role]:
    """The roles, by port, that an earlier run gave to one switch."""
    rules = {(flow.priority, dict(flow.match).get("in_port")): flow for flow in flows}

    def role(port: int) -> Role:
        if (_LEARN, port) in rules:
            return Role.EDGE
        if not rules[_ADMIT, port].goes_on:
            return Role.SHUT
        return Role.TREE if (_FLOOD, port) in rules else Role.SPARE

    return {port: role(port) for priority, port in rules if priority == _ADMIT and isinstance(port, int)}


def difference(installed: Collection[Flow], wanted: Collection[Flow]) -> tuple[list[Flow], list[Flow]]:
    """What to delete, and what to add. One that is only altered is overwritten, so that it has no gap."""
    places = {flow[:3] for flow in wanted}
    added = sorted((flow for flow in wanted if flow not in installed), key=lambda flow: -flow.priority)
    return [flow for flow in installed if flow[:3] not in places], added
