"""Where each place of a chart goes on the page. A point is a complex number of pixels."""

import cmath
import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import networkx

from fogorch.cli.topology_views import Chart

_TIDY_UP_TO = 300
_HOST_GAP = 78.0
_LEAST_REACH = 105.0


def layout(chart: Chart) -> dict[str, complex]:
    """Stated positions are kept. Hosts with none fan out from their switch, away from its other links."""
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
    size = math.sqrt(len(graph)) * max(190.0, 2.2 * widest_fan)
    xs, ys = [p.real for p in points.values()], [p.imag for p in points.values()]
    scale = size / (max(max(xs) - min(xs), max(ys) - min(ys)) or 1)
    points = _apart({name: point * scale for name, point in points.items()})
    for switch, hosts in fans.items():
        taken = sorted(cmath.phase(points[other] - points[switch]) for other in graph[switch]) or [
            math.pi / 2
        ]
        gaps = [(end - start, start) for start, end in pairwise([*taken, taken[0] + math.tau])]
        width, start = max(gaps)
        step = min(width / (len(hosts) + 1), 1.1)
        for number, host in enumerate(hosts):
            angle = start + width / 2 + step * (number - (len(hosts) - 1) / 2)
            points[host] = points[switch] + cmath.rect(_reach(len(hosts), width), angle)
    return points


def _reach(hosts: int, angle: float) -> float:
    return max(_LEAST_REACH, _HOST_GAP * (hosts + 1) / max(angle, 2) / math.sqrt(1 + hosts / 12))


def _by_distance(graph: Any) -> dict[str, complex]:
    """Parts that have no link between them are laid out as if they had one."""
    whole = graph.copy()
    networkx.add_path(whole, [min(part) for part in networkx.connected_components(graph)])
    if len(whole) <= _TIDY_UP_TO:
        found = networkx.kamada_kawai_layout(whole)
    else:
        found = networkx.spring_layout(whole, iterations=20, seed=1)
    points = {name: complex(*point) for name, point in found.items()}
    lean = cmath.phase(sum(point**2 for point in points.values())) / 2
    return {name: point * cmath.rect(1, -lean) for name, point in points.items()}  # The long way across.


def _around(graph: Any, stated: Mapping[str, complex]) -> dict[str, complex]:
    """A place with no position goes between its neighbours."""
    points = dict(stated)
    for layer in networkx.bfs_layers(graph, list(stated)):
        for name in (name for name in layer if name not in stated):
            near = [points[other] for other in graph[name] if other in points]
            points[name] = sum(near) / len(near)
    corner = complex(min(p.real for p in points.values()), max(p.imag for p in points.values()))
    return {name: points.get(name, corner) for name in graph}


def _apart(points: Mapping[str, complex]) -> dict[str, complex]:
    """Those that would hide each other move out along a spiral."""
    crowds: dict[tuple[int, int], int] = defaultdict(int)
    moved = {}
    for name, point in points.items():
        cell = (round(point.real / 16), round(point.imag / 16))
        moved[name] = point + cmath.rect(34 * math.sqrt(crowds[cell]), 2.4 * crowds[cell])
        crowds[cell] += 1
    return moved
