"""The sites of a scenario and the links between them: a published network, a GraphML file or a tree."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources

import networkx
import topohub

from fogorch.compose.node import Node
from fogorch.compose.source import quote
from fogorch.records.topology import MAX_VERTICES, Link, Position, Topology, Vertex
from fogorch.spec.names import suggestion
from sdn.graphml import DEFAULT_DELAY_MS, KM_PER_MS, read_graphml
from sim.scenario import values
from sim.scenario.model import NetworkSpec

_TREE = re.compile(r"tree(?:/([0-9]{1,4})x([0-9]{1,4}))?", re.IGNORECASE)
_FOG_TO_CLOUD_MS, _EDGE_TO_FOG_MS = 20, 5


def read_network(name: Node, rules: Node, notes: list[str]) -> NetworkSpec:
    text, tiers = values.words(name), dict[str, str]()
    with name.place.blamed():
        if shape := _TREE.fullmatch(text):
            topology = _tree(int(shape[1] or 3), int(shape[2] or 4), name)
            tiers = {vertex.name: vertex.name.partition("-")[0] for vertex in topology.vertices}
        elif text.lower().endswith((".graphml", ".xml")):
            topology, remarks = read_graphml(values.path_of(name))
            notes += remarks
        else:
            topology = _published(name, notes)
    topology = _drawn(_renamed(topology), notes)
    links, losses = list(topology.links), [0.0] * len(topology.links)
    for rule in (values.section(each, "between delay bandwidth loss") for each in rules.listed()):
        for index in links_between(rule["between"], topology) if rule["between"] else range(len(links)):
            link = links[index]
            with rule.place.blamed():
                links[index] = replace(
                    link,
                    delay_ms=1000 * values.duration_s(rule["delay"], link.delay_ms / 1000),
                    bytes_per_s=values.bytes_per_s(rule["bandwidth"], link.bytes_per_s),
                )
            if rule["bandwidth"] and not links[index].bytes_per_s:  # A link takes 0 for no limit.
                raise rule["bandwidth"].must_be("above 0")
            losses[index] = values.share(rule["loss"], losses[index])
    return NetworkSpec(
        text, replace(topology, links=tuple(links)), dict(zip(links, losses, strict=True)), tiers
    )


def links_between(ends: Node, topology: Topology) -> list[int]:
    if not isinstance(ends.value, list) or len(ends.value) != 2:
        raise ends.must_be("a list of two sites, such as [cloud, fog-*]")
    sites = [vertex.name for vertex in topology.vertices]
    one, other = ({*values.matching(end, sites, "site")} for end in ends.value)
    found = [
        index
        for index, link in enumerate(topology.links)
        if (link.one in one and link.other in other) or (link.one in other and link.other in one)
    ]
    if not found:
        raise ends.error(f"no link joins {' and '.join(map(values.words, ends.value))}")
    return found


def _tree(fogs: int, edges: int, name: Node) -> Topology:
    if not fogs or not edges or fogs * (edges + 1) >= MAX_VERTICES:
        raise name.error(
            f"a tree needs a fog site with an edge site, and under {MAX_VERTICES:,} sites in all"
        )
    vertices, links, height = [Vertex("cloud", position=Position(fogs * edges / 2, 0))], [], fogs * edges / 5
    for fog in range(fogs):
        parent = f"fog-{fog + 1}"
        vertices.append(Vertex(parent, position=Position((fog + 0.5) * edges, -height)))
        links.append(Link("cloud", parent, _FOG_TO_CLOUD_MS))
        for edge in range(edges):
            place = Position(fog * edges + edge + 0.5, -2 * height)
            vertices.append(Vertex(f"edge-{fog + 1}-{edge + 1}", position=place))
            links.append(Link(parent, vertices[-1].name, _EDGE_TO_FOG_MS))
    return Topology("", 0, tuple(vertices), tuple(links))


def _published(name: Node, notes: list[str]) -> Topology:
    with resources.as_file(resources.files("topohub") / "data") as folder:
        keys = sorted(path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.json"))
    wanted = values.words(name)
    key = next((key for key in keys if wanted.lower() in (key.lower(), key.lower().rpartition("/")[2])), None)
    if not key:
        hint = (
            suggestion(wanted, keys) or "; use a name such as topozoo/Geant2012, a .graphml file, or tree/3x4"
        )
        raise name.error(f"there is no topology {quote(wanted)}{hint}")
    found = topohub.get(key)
    names = {node["id"]: f"{node.get('name') or node['id']}\0{node['id']}" for node in found["nodes"]}
    vertices = (
        Vertex(names[node["id"]], position=Position(*node["pos"]) if "pos" in node else None)
        for node in found["nodes"]
    )
    links = (
        Link(
            names[edge["source"]], names[edge["target"]], edge.get("dist", 0) / KM_PER_MS or DEFAULT_DELAY_MS
        )
        for edge in found["edges"]
    )
    notes.append(
        f"{key} is from TopoHub; a link takes 1 ms for each {KM_PER_MS:g} km, or else {DEFAULT_DELAY_MS:g} ms"
    )
    return Topology("", 0, tuple(vertices), tuple(links))


def _renamed(topology: Topology) -> Topology:
    """`Zürich` becomes `zurich`. Every vertex is a site, even one that the graph calls a host."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for vertex in topology.vertices:
        letters = (
            unicodedata.normalize("NFKD", vertex.name.partition("\0")[0]).encode("ascii", "ignore").decode()
        )
        name = plain = re.sub(r"[^a-z0-9]+", "-", letters.lower())[:40].strip("-") or "site"
        while name in taken:
            name = f"{plain}-{len(taken)}" if name == plain else f"{name}x"
        names[vertex.name] = name
        taken.add(name)
    vertices = tuple(Vertex(names[vertex.name], position=vertex.position) for vertex in topology.vertices)
    links = tuple(replace(link, one=names[link.one], other=names[link.other]) for link in topology.links)
    return Topology("", 0, vertices, links)


def _drawn(topology: Topology, notes: list[str]) -> Topology:
    """A site with no coordinates goes among its neighbours. With none at all, the graph is laid out."""
    known = {v.name: (v.position.x, v.position.y) for v in topology.vertices if v.position}
    if len(known) == len(topology.vertices):
        return topology
    notes.append(f"{len(topology.vertices) - len(known)} sites have no coordinates, so the map makes some up")
    graph: networkx.Graph[str] = networkx.Graph()
    graph.add_nodes_from(vertex.name for vertex in topology.vertices)
    graph.add_edges_from((link.one, link.other) for link in topology.links)
    if len(known) < 2:
        known = dict(_laid_out(graph))
    for turn, name in enumerate(graph):
        around = [known[other] for other in graph[name] if other in known] or [*known.values()]
        x, y = (sum(axis) / len(around) for axis in zip(*around, strict=True))
        known.setdefault(name, (x + 0.3 * (1 + turn % 3), y + 0.3 * (1 + turn % 2)))
    placed = (
        replace(vertex, position=Position(*map(float, known[vertex.name]))) for vertex in topology.vertices
    )
    return replace(topology, vertices=tuple(placed))


def _laid_out(graph: "networkx.Graph[str]") -> Iterator[tuple[str, tuple[float, float]]]:
    """Each part gets a square of its own, in rows. Left together, they would push each other into specks."""
    steps, row_width = 100 if len(graph) < 500 else 5, 1.8 * math.sqrt(len(graph))
    left = top = row_height = 0.0
    for names in sorted(networkx.connected_components(graph), key=lambda part: (-len(part), min(part))):
        part: networkx.Graph[str] = networkx.Graph()
        part.add_nodes_from(sorted(names))  # A subgraph's order would differ between processes.
        part.add_edges_from(graph.edges(part))
        side = math.sqrt(len(part))
        if left + side > row_width:
            left, top, row_height = 0, top - row_height, 0
        for name, (x, y) in networkx.spring_layout(part, iterations=steps, scale=0.4 * side, seed=1).items():
            yield name, (left + side / 2 + x, top - side / 2 + y)
        left, row_height = left + side, max(row_height, side)
