"""Where each place of a chart goes on the page. A point is a complex number of pixels."""

import cmath
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import networkx
import numpy as np
from scipy.spatial import KDTree

from fogorch.cli.topology.views import Chart

_TIDY_UP_TO = 300
_PIVOTS = 50
_NUDGES = 60
_SWITCH_GAP, _HOST_GAP = 100.0, 66.0
_LEAST_REACH = 90.0

Points = dict[str, complex]


def layout(chart: Chart) -> Points:
    """Stated positions are kept as far as there is room. Hosts with none fan out from their switch."""
    graph: networkx.Graph[str] = networkx.Graph()
    graph.add_nodes_from(place.name for place in (*chart.switches, *chart.hosts))
    graph.add_edges_from((link.one, link.other) for link in chart.links)
    stated = {
        place.name: complex(place.position.x, -place.position.y)
        for place in (*chart.switches, *chart.hosts)
        if place.position and math.isfinite(place.position.x + place.position.y)
    }
    switches = {switch.name for switch in chart.switches}
    fans: dict[str, list[str]] = defaultdict(list)
    for host in (host.name for host in chart.hosts if host.name not in stated):
        if len(graph[host]) == 1 and (switch := next(iter(graph[host]))) in switches:
            fans[switch].append(host)
            graph.remove_node(host)
    if not graph:
        return {}
    is_mapped = len(set(stated.values())) > max(len(graph) // 2, 1)
    points = _around(graph, stated) if is_mapped else _by_distance(graph)
    widest_fan = max((_reach(len(hosts), math.tau) for hosts in fans.values()), default=0)
    size = math.sqrt(len(graph)) * max(230.0, 2 * widest_fan)
    xs, ys = [p.real for p in points.values()], [p.imag for p in points.values()]
    scale = size / (max(max(xs) - min(xs), max(ys) - min(ys)) or 1)
    points = _apart({name: point * scale for name, point in points.items()}, _SWITCH_GAP)
    for switch, hosts in fans.items():
        spokes = _fan(len(hosts), (points[other] - points[switch] for other in graph[switch]))
        points |= {host: points[switch] + spoke for host, spoke in zip(hosts, spokes, strict=True)}
    return _apart(points, _HOST_GAP)


def _fan(hosts: int, links: Iterable[complex]) -> Iterator[complex]:
    """Shares the hosts out among the angles that the switch's other links leave free."""
    taken = sorted(map(cmath.phase, links)) or [-math.pi / 2]
    counts = {(end - start, start): 0 for start, end in pairwise([*taken, taken[0] + math.tau])}
    for _ in range(hosts):
        counts[max(counts, key=lambda angle: angle[0] / (counts[angle] + 2))] += 1
    for (width, start), count in counts.items():
        step = min(width / (count + 1), 1.1)
        for number in range(count):
            yield cmath.rect(_reach(count, width), start + width / 2 + step * (number - (count - 1) / 2))


def _reach(hosts: int, angle: float) -> float:
    """Past a few dozen hosts the ring stops growing in step, and `_apart` thickens it."""
    return max(_LEAST_REACH, 1.2 * _HOST_GAP * min(hosts, 6 * math.sqrt(hosts)) / max(angle, 1))


def _by_distance(graph: Any) -> Points:
    """Pivot MDS, and then Kamada-Kawai where that is quick. Parts with no link between them get one."""
    whole = graph.copy()
    networkx.add_path(whole, [min(part) for part in networkx.connected_components(graph)])
    names = list(whole)
    if len(names) < 3:
        return {name: complex(number) for number, name in enumerate(names)}
    hops = (networkx.shortest_path_length(whole, pivot) for pivot in names[:: len(names) // _PIVOTS + 1])
    squares = np.array([[row[name] for name in names] for row in hops], dtype=float) ** 2
    squares -= squares.mean(axis=0)
    squares -= squares.mean(axis=1, keepdims=True)
    _, weights, axes = np.linalg.svd(squares, full_matrices=False)
    rough = axes[:2].T * np.sqrt(weights[:2] / weights[0] * len(names))
    # Places with the same neighbours coincide, and nothing would tell them which way to part.
    found = dict(zip(names, rough + np.random.default_rng(0).normal(0, 0.01, rough.shape), strict=True))
    if len(names) <= _TIDY_UP_TO:
        found = networkx.kamada_kawai_layout(whole, pos=found)
    points = {name: complex(*point) for name, point in found.items()}
    # The long way lies across the page. A round graph has none, and rests on its first two places.
    spread = sum(point**2 for point in points.values())
    is_round = abs(spread) < 0.1 * sum(abs(point) ** 2 for point in points.values())
    lean = cmath.phase(points[names[1]] - points[names[0]]) if is_round else cmath.phase(spread) / 2
    return {name: point * cmath.rect(1, -lean) for name, point in points.items()}


def _around(graph: Any, stated: Mapping[str, complex]) -> Points:
    """A place with no position goes between its neighbours."""
    points = dict(stated)
    for layer in networkx.bfs_layers(graph, list(stated)):
        for name in (name for name in layer if name not in stated):
            near = [points[other] for other in graph[name] if other in points]
            points[name] = sum(near) / len(near)
    corner = complex(min(p.real for p in points.values()), max(p.imag for p in points.values()))
    return {name: points.get(name, corner) for name in graph}


def _apart(points: Points, gap: float) -> Points:
    """Each moves away from those of its nearest neighbours that are within `gap`."""
    at = np.array([(point.real, point.imag) for point in points.values()])
    at += np.random.default_rng(0).normal(0, 0.01, at.shape)
    for _ in range(_NUDGES if len(at) > 1 else 0):
        distances, others = KDTree(at).query(at, k=list(range(2, min(len(at), 7) + 1)))
        push = np.maximum(gap - distances, 0) / np.maximum(distances, 1e-9) / 2
        at += ((at[:, None] - at[others]) * push[..., None]).sum(axis=1)
    return {name: complex(*point) for name, point in zip(points, at, strict=True)}
