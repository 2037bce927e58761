"""Reads a network from GraphML, as the Topology Zoo, networkx, yEd and Gephi write it."""

import logging
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import networkx
from networkx.readwrite.graphml import GraphMLReader

from fogorch.errors import InputError
from fogorch.records.topology import MAX_LINKS, MAX_VERTICES, Link, Position, Topology, Vertex
from fogorch.text import counted
from sdn.source import names_of

MAX_FILE_BYTES = 32 * 1024 * 1024
DEFAULT_DELAY_MS = 1.0
KM_PER_MS = 200.0

_EARTH_RADIUS_KM = 6371.0
_GRAPHML = "http://graphml.graphdrawing.org/xmlns"
_HOST_NAME = re.compile(r"([\w-]{1,63}\.){0,20}[\w-]{0,62}[a-zA-Z][\w-]{0,62}", re.ASCII)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

# Attribute names, in lower case and without separators, and what brings each to our unit. The first one wins.
_DELAY_MS = {
    **dict.fromkeys(("delayms", "latencyms", "delay", "latency"), 1.0),
    **dict.fromkeys(("delayus", "latencyus"), 1e-3),
    **dict.fromkeys(("rttms", "rtt"), 0.5),
    **dict.fromkeys(("lengthkm", "distancekm", "km", "length", "distance", "dist"), 1 / KM_PER_MS),
}
_BITS_PER_S = {"linkspeedraw": 1.0, "bandwidthbps": 1.0, "bandwidthmbps": 1e6, "bandwidthgbps": 1e9}
_LONGITUDE = dict.fromkeys(("longitude", "lon", "lng", "long"), 1.0)
_LATITUDE = dict.fromkeys(("latitude", "lat"), 1.0)

Data = Mapping[str, str]
log = logging.getLogger(__name__)


class GraphFile:
    """A GraphML file as a source. It is read again at each change."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._stat()
        self._graph = self._read()

    def look(self, wanted: Sequence[str], now: float) -> Topology:
        if (stamp := self._stat()) != self._stamp:
            self._stamp = stamp
            try:
                self._graph = self._read()
            except InputError as error:
                log.warning("%s; the last good graph stays", error)
        return self._graph

    def _stat(self) -> tuple[int, ...]:
        try:
            found = self._path.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_ctime_ns

    def _read(self) -> Topology:
        graph, remarks = read_graphml(self._path)
        if not any(vertex.addresses for vertex in graph.vertices):
            remarks.append(f"{self._path}: no node has `addresses`, so placement cannot use the graph")
        for remark in remarks:
            log.warning("%s", remark)
        return graph


def read_graphml(path: Path) -> tuple[Topology, list[str]]:
    """The graph, with no source or number, and warnings."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with _blaming(f"cannot use {path}"):
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        topology, remarks = _topology(_graph(_tree(content)))
    return topology, [f"{path}: {remark}" for remark in remarks]


def _tree(content: bytes) -> Element:
    """Parsed here, because networkx would expand entities and forget line numbers."""
    parser, builder = expat.ParserCreate(namespace_separator="}"), TreeBuilder()
    limits, counts = {"node": MAX_VERTICES, "edge": 2 * MAX_LINKS}, Counter[str]()

    def tag(name: str) -> str:
        space, _, local = name.rpartition("}")
        return f"{{{_GRAPHML if space.startswith(_GRAPHML) or not space else space}}}{local}"

    def start(name: str, attributes: dict[str, str]) -> None:
        kind = name.rpartition("}")[2]
        counts[kind] += 1
        if counts[kind] > limits.get(kind, math.inf):
            raise InputError(f"a graph can have {MAX_VERTICES:,} vertices and {MAX_LINKS:,} links")
        builder.start(tag(name), attributes | {"line": str(parser.CurrentLineNumber)})

    def refuse_entity(name: str, *_: object) -> None:
        raise InputError(f"line {parser.CurrentLineNumber}: XML entities, such as {name!r}, are not allowed")

    parser.StartElementHandler, parser.EntityDeclHandler = start, refuse_entity
    parser.EndElementHandler = lambda name: builder.end(tag(name))
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        raise InputError(f"line {error.lineno}: not valid XML: {expat.ErrorString(error.code)}") from None
    except (LookupError, ValueError) as error:
        raise InputError(f"line 1: {error}; save it as UTF-8") from None
    return builder.close()


class _Reader(GraphMLReader):
    """Leaves every value as text, and gives each node and edge its line."""

    def __init__(self) -> None:
        super().__init__(force_multigraph=True)
        self.python_type = defaultdict(lambda: lambda text: (text or "").strip())

    def decode_data_elements(self, graphml_keys: Any, obj_xml: Element) -> dict[str, str]:
        with _blaming(f"line {obj_xml.get('line')}"):
            data = super().decode_data_elements(graphml_keys, obj_xml)  # type: ignore[no-untyped-call]
        return {**data, "@": obj_xml.attrib["line"]}


def _graph(root: Element) -> Any:
    drawn = root.find(f"{{{_GRAPHML}}}graph")
    if drawn is None:
        raise InputError("it holds no GraphML <graph>")
    ids, boxes = set[str | None](), set[str | None]()
    for node in drawn.iter(f"{{{_GRAPHML}}}node"):
        if not node.get("id") or node.get("id") in ids:
            raise InputError(f"line {node.get('line')}: each node needs an id of its own")
        ids.add(node.get("id"))
        node.attrib.pop("yfiles.foldertype", None)
        if node.find(f"{{{_GRAPHML}}}graph") is not None:
            node.set("yfiles.foldertype", "group")  # The only kind that networkx looks into.
            boxes.add(node.get("id"))
    for number, edge in enumerate(drawn.iter(f"{{{_GRAPHML}}}edge")):
        for end in {edge.get("source"), edge.get("target")} - ids:
            raise InputError(f"line {edge.get('line')}: an edge ends at {end!r}, which is no node's id")
        edge.attrib.pop("directed", None)
        edge.set("id", str(number))  # Edges side by side that share an id would be merged.
    reader: Any = _Reader()
    with warnings.catch_warnings(action="ignore"), _blaming("it is not valid GraphML"):
        keys, defaults = reader.find_graphml_keys(root)
        graph = reader.make_graph(drawn, keys, defaults)
    graph.remove_nodes_from(boxes.intersection(networkx.isolates(graph)))
    return graph


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (InputError, networkx.NetworkXError, RecursionError) as error:
        raise InputError(f"{place}: {error}") from None


def _topology(graph: Any) -> tuple[Topology, list[str]]:
    if not graph:
        raise InputError("its graph has no nodes")
    nodes = {node: _plain(graph.graph["node_default"], data) for node, data in graph.nodes(data=True)}
    names = names_of({n: " ".join(d.get("label", d.get("name", "")).split()) for n, d in nodes.items()})
    is_geographic = any(not _LONGITUDE.keys().isdisjoint(data) for data in nodes.values())
    vertices: dict[str, Vertex] = {}
    owners: dict[str, str] = {}
    for node, data in nodes.items():
        name = names[node]
        with _blaming(f"line {data['@']}"):
            vertices[node] = _vertex(name, data, is_geographic=is_geographic)
            for address in vertices[node].addresses:
                if owners.setdefault(address, name) != name:
                    raise InputError(f"{address} is at both {owners[address]!r} and {name!r}")

    links: list[Link] = []
    unpaired: dict[tuple[str, str], list[tuple[int, bool]]] = defaultdict(list)
    guessed = set[int]()
    for one, other, given in graph.edges(data=True):
        if one == other:
            continue
        data = _plain(graph.graph["edge_default"], given)
        with _blaming(f"line {data['@']}"):
            stated = _number(data, _DELAY_MS)
            flown = _flight_ms(vertices[one].position, vertices[other].position) if is_geographic else None
            delay_ms = next(ms for ms in (stated, flown, DEFAULT_DELAY_MS) if ms is not None)
            speed = round((_number(data, _BITS_PER_S, most=1e18) or 0) / 8)
            load = _number(data, {"load": 1.0}, most=1) or 0.0
            link = Link(vertices[one].name, vertices[other].name, delay_ms, load, speed)
        if unpaired[other, one]:
            index, was_stated = unpaired[other, one].pop()
            if stated is not None:
                mean_ms = (links[index].delay_ms + stated) / 2 if was_stated else stated
                links[index] = replace(links[index], delay_ms=mean_ms)
                guessed.discard(index)
            continue
        if graph.is_directed():
            unpaired[one, other].append((len(links), stated is not None))
        if stated is None and flown is None:
            guessed.add(len(links))
        links.append(link)

    remarks = []
    if guessed:
        share = f"{len(guessed)} of {counted(len(links), 'link')}"
        remarks.append(
            f"no delay_ms, length or geographic ends for {share}, so {DEFAULT_DELAY_MS:g} ms is used"
        )
    if (parts := networkx.number_connected_components(graph.to_undirected(as_view=True))) > 1:
        remarks.append(f"the graph falls into {parts} parts, with no path between them")
    return Topology("", 0, tuple(vertices.values()), tuple(links)), remarks


def _plain(defaults: Data, given: Data) -> dict[str, str]:
    pairs = [*defaults.items(), *given.items()]
    return {re.sub(r"[\s_()\[\]-]", "", key.lower()): text for key, text in pairs if text and text.strip()}


def _vertex(name: str, data: Data, *, is_geographic: bool) -> Vertex:
    if is_geographic:
        x, y = _number(data, _LONGITUDE, -180, 360), _number(data, _LATITUDE, -90, 90)
    else:
        upwards = -1.0 if "shapetype" in data else 1.0  # yEd counts down the page.
        x, y = _number(data, {"x": 1.0}, -1e12), _number(data, {"y": upwards}, -1e12)
    host = data.get("host", data.get("ishost", "false"))
    if host.lower() not in _TRUTH:
        raise InputError(f"host must be true or false, not {host[:80]!r}; host names go in addresses")
    listed = re.findall(r"[^\s,;]+", data.get("addresses", data.get("address", "")))
    position = None if x is None or y is None else Position(x, y)
    return Vertex(name, _TRUTH[host.lower()], tuple(dict.fromkeys(map(_address, listed))), position)


def _address(text: str) -> str:
    if not _HOST_NAME.fullmatch(text):
        try:
            ip_network(text.strip("[]"), strict=False)
        except ValueError:
            raise InputError(f"{text[:80]!r} is not an IP address, a network or a host name") from None
    return text.lower()


def _number(data: Data, factors: Mapping[str, float], least: float = 0, most: float = 1e12) -> float | None:
    """NaN, which is how data frames write a gap, counts as not given."""
    for key in (key for key in factors if key in data):
        text = data[key].removesuffix("ms") if key in ("delay", "latency", "rtt") else data[key]
        try:
            value = float(text)
        except ValueError:
            raise InputError(f"{key} must be a number such as 2.5, not {data[key][:80]!r}") from None
        if not math.isnan(value):
            if not least <= value <= most:
                raise InputError(f"{key} must be from {least:g} to {most:g}, not {value:g}")
            return value * factors[key]
    return None


def _flight_ms(one: Position | None, other: Position | None) -> float | None:
    """Light in fibre along the great circle."""
    if one is None or other is None:
        return None
    east, north = math.radians(other.x - one.x), math.radians(other.y - one.y)
    across = math.cos(math.radians(one.y)) * math.cos(math.radians(other.y))
    chord = math.sqrt(math.sin(north / 2) ** 2 + across * math.sin(east / 2) ** 2)
    return 2 * _EARTH_RADIUS_KM * math.asin(min(chord, 1)) / KM_PER_MS
