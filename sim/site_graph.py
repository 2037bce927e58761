"""The sites of a simulated network, the links between them, and who is at which site."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import networkx

from fogorch.records.topology import Link, Topology


class Route(NamedTuple):
    """The figures are for one direction. A speed of 0 means no limit."""

    delay_s: float = 0.0
    loss: float = 0.0
    bytes_per_s: float = 0.0


class SiteGraph:
    """Messages take the quickest path. Each has the whole speed of its slowest link: there are no queues.

    `site_of` has names and hosts. One that is not in it, such as a user, is next to everyone.
    """

    def __init__(self, topology: Topology, losses: Mapping[Link, float] | None = None) -> None:
        self.topology = topology
        self.site_of: dict[str, str] = {}
        self._losses = losses or {}
        self._cut: Counter[frozenset[str]] = Counter()
        self._routes: dict[tuple[str, str], Route | None] = {}
        self._graph: networkx.Graph[str] = networkx.Graph()
        self._graph.add_nodes_from(vertex.name for vertex in topology.vertices)
        for link in sorted(topology.links, key=lambda link: -link.delay_ms):
            self._graph.add_edge(link.one, link.other, link=link)

    @property
    def links(self) -> tuple[Link, ...]:
        """The links that are not cut."""
        return tuple(
            link for link in self.topology.links if frozenset((link.one, link.other)) not in self._cut
        )

    def set_link(self, one: str, other: str, *, is_up: bool) -> None:
        """A link that was cut twice has to be mended twice."""
        self._cut += Counter({frozenset((one, other)): -1 if is_up else 1})
        self._routes.clear()

    def route(self, source: str, target: str) -> Route | None:
        """Returns None if no path joins the two."""
        start, end = self.site_of.get(source), self.site_of.get(target)
        if start == end or start is None or end is None:
            return _SAME_SITE
        if (start, end) not in self._routes:
            self._routes[start, end] = self._routes[end, start] = self._find(start, end)
        return self._routes[start, end]

    def _find(self, start: str, end: str) -> Route | None:
        def delay_ms(one: str, other: str, edge: dict[str, Any]) -> float | None:
            return None if self._cut and frozenset((one, other)) in self._cut else edge["link"].delay_ms

        try:
            total_ms, sites = networkx.bidirectional_dijkstra(self._graph, start, end, delay_ms)
        except networkx.NetworkXNoPath:
            return None
        links: list[Link] = [self._graph.edges[hop]["link"] for hop in networkx.utils.pairwise(sites)]
        speed = min((link.bytes_per_s for link in links if link.bytes_per_s), default=0)
        return Route(total_ms / 1000, 1 - math.prod(1 - self._losses.get(link, 0) for link in links), speed)


_SAME_SITE = Route()
