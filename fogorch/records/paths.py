"""Round trips through a graph. networkx is loaded only when a path is first asked for."""

from contextlib import suppress
from functools import cached_property, lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

from fogorch.records.topology import Link, Topology

_LEAST_HOP_MS = 0.05
_QUEUE_MS = 0.1
_FULLEST = 0.95


def cost_ms(link: Link) -> float:
    """Its delay, and the queue that its load would bring. With no delays known, fewer hops are nearer."""
    load = min(link.load, _FULLEST)
    return max(link.delay_ms, _LEAST_HOP_MS) + _QUEUE_MS * load / (1 - load)


class Paths:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._places: dict[str | IPv4Network | IPv6Network, str] = {}
        for vertex in topology.vertices:
            self._places |= dict.fromkeys(map(_parsed, vertex.addresses), vertex.name)
        self._prefixes = sorted({p.prefixlen for p in self._places if not isinstance(p, str)}, reverse=True)
        self._from = lru_cache(maxsize=256)(self._explore)

    def vertex_of(self, host: str) -> str | None:
        """The narrowest network that holds the address decides."""
        place = _parsed(host)
        if isinstance(place, str):
            return self._places.get(place)
        wider = (place.supernet(new_prefix=bits) for bits in self._prefixes if bits <= place.prefixlen)
        return next((self._places[network] for network in wider if network in self._places), None)

    def round_trip_ms(self, host: str, other: str) -> float | None:
        """None if the graph lacks either of them, or has no way between them."""
        start, end = self.vertex_of(host), self.vertex_of(other)
        one_way = self._from(start).get(end) if start is not None and end is not None else None
        return None if one_way is None else 2 * one_way

    @cached_property
    def _graph(self) -> Any:
        import networkx

        graph: networkx.Graph[str] = networkx.Graph()
        graph.add_nodes_from((vertex.name, {"is_host": vertex.is_host}) for vertex in self._topology.vertices)
        # Of parallel links the last one stays, so the cheapest goes last.
        links = sorted(self._topology.links, key=cost_ms, reverse=True)
        graph.add_weighted_edges_from((link.one, link.other, cost_ms(link)) for link in links)
        return graph

    def _explore(self, start: str) -> dict[str, float]:
        import networkx

        def cost(tail: str, _: str, link: dict[str, Any]) -> float | None:
            return None if tail != start and self._graph.nodes[tail]["is_host"] else link["weight"]

        return dict(networkx.single_source_dijkstra_path_length(self._graph, start, weight=cost))


def _parsed(address: str) -> str | IPv4Network | IPv6Network:
    with suppress(ValueError):
        return ip_network(address.strip("[]"), strict=False)
    return address.lower()
