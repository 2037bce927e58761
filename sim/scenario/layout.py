"""Puts a scenario's nodes on its sites, and into zones. Nothing here is left to chance."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from ipaddress import IPv4Network
from itertools import pairwise

import networkx

from fogorch.records.topology import Topology
from sim.scenario.model import NodeClass, Scenario
from sim.site_graph import SiteGraph

LARGEST_SITE_ZONE = 50
PORT = 7400


@dataclass(frozen=True, slots=True)
class Box:
    name: str
    kind: NodeClass
    site: str
    host: str
    zone: str = ""


@dataclass(frozen=True, slots=True)
class Layout:
    """`topology` has each site's addresses, and `devices` a host at each that work may want to be near.

    A controller, or a baseline's scheduler, is at `centre`.
    """

    boxes: tuple[Box, ...]
    topology: Topology
    devices: Mapping[str, str]
    centre: str
    notes: tuple[str, ...]

    def site_graph(self, scenario: Scenario) -> SiteGraph:
        site_graph = SiteGraph(self.topology, scenario.network.losses)
        site_graph.site_of = {box.name: box.site for box in self.boxes}
        site_graph.site_of |= {host: site for site, host in self.devices.items()}
        return site_graph


def lay_out(scenario: Scenario) -> Layout:
    network = scenario.network
    graph: networkx.Graph[str] = networkx.Graph()
    graph.add_nodes_from(network.sites)
    graph.add_weighted_edges_from((link.one, link.other, link.delay_ms) for link in network.topology.links)
    subnets = IPv4Network("10.0.0.0/8").subnets(max(8, math.ceil(math.log2(len(network.sites)))))
    subnet_of = dict(zip(network.sites, subnets, strict=False))
    at_site: dict[str, list[Box]] = {site: [] for site in network.sites}
    for kind in scenario.classes:
        for number in range(kind.count):
            site = kind.sites[number * len(kind.sites) // kind.count]
            if (index := len(at_site[site]) + 2) >= subnet_of[site].num_addresses:
                raise kind.place.error(
                    f"the site {site} has addresses for {index - 2:,} nodes; use more sites"
                )
            at_site[site].append(Box(f"{kind.name}-{number + 1}", kind, site, str(subnet_of[site][index])))

    # A walk along the shortest links puts sites that are near each other next to each other.
    forest = networkx.minimum_spanning_tree(graph)
    order = {site: index for index, site in enumerate(network.sites)}
    parts = sorted(networkx.connected_components(forest), key=lambda part: (-len(part), min(part)))
    walks = [list(networkx.dfs_preorder_nodes(forest, min(part, key=order.__getitem__))) for part in parts]
    areas = walks if scenario.zone_size else [[site] for site in network.sites]
    size, taken = scenario.zone_size or LARGEST_SITE_ZONE, set[str]()
    boxes = [b for area in areas for b in _zoned([b for site in area for b in at_site[site]], size, taken)]
    vertices = tuple(replace(v, addresses=(str(subnet_of[v.name]),)) for v in network.topology.vertices)
    apart = f"the network is in {len(parts)} parts, which run as they would in a lasting partition"
    return Layout(
        tuple(boxes),
        replace(network.topology, vertices=vertices),
        {site: str(subnet[1]) for site, subnet in subnet_of.items()},
        "cloud" if network.tiers else max(walks[0], key=lambda site: len(graph[site])),
        (apart,) if len(parts) > 1 else (),
    )


def _zoned(boxes: list[Box], most: int, taken: set[str]) -> Iterator[Box]:
    """Makes equal zones. Each is named after its first node's site, with a number if that is taken."""
    count = math.ceil(len(boxes) / most)
    turns: dict[str, int] = {}
    for start, end in pairwise(len(boxes) * n // max(1, count) for n in range(count + 1)):
        name = site = boxes[start].site
        while name in taken:
            turns[site] = turns.get(site, 1) + 1
            name = f"{site}-z{turns[site]}"
        taken.add(name)
        yield from (replace(box, zone=name) for box in boxes[start:end])
