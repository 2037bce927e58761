"""Puts the sites and the links of a run on the page."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from sim.run.outcome import SiteFigures
from sim.run.results import percent, plain
from sim.scenario.model import FaultKind
from sim.scenario.plan import Plan

WIDTH, MOST_HEIGHT = 1080, 560
SHADES = 5
_MARGIN = 48
_LETTER, _LINE = 6.6, 13


@dataclass(frozen=True, slots=True)
class Dot:
    """`shade` is None for a site with no nodes. It has a `label` only where there is room for one."""

    x: float
    y: float
    radius: float
    shade: int | None
    is_hit: bool
    label: str
    label_y: float
    tip: str


@dataclass(frozen=True, slots=True)
class Wire:
    ends: tuple[float, float, float, float]
    is_cut: bool
    tip: str


@dataclass(frozen=True, slots=True)
class Map:
    """The darkest shade stands for `busiest`."""

    height: float
    dots: tuple[Dot, ...]
    wires: tuple[Wire, ...]
    busiest: str


def draw_map(plan: Plan, sites: Mapping[str, SiteFigures]) -> Map:
    places, height = _places(plan)
    hit_nodes = {node for incident in plan.incidents for node in incident.nodes}
    hit_sites = {box.site for box in plan.layout.boxes if box.name in hit_nodes}
    cut = {link for incident in plan.incidents if incident.kind is FaultKind.CUT for link in incident.links}
    loads = {site: max(figures.cpu_used, figures.memory_used) for site, figures in sites.items()}
    busiest, most_nodes = max(loads.values()) or 1, max(figures.nodes for figures in sites.values())
    largest = min(20, max(3, 60 / math.sqrt(len(places))))
    radii = {
        s: max(2.5, largest * math.sqrt(sites[s].nodes / most_nodes)) if s in sites else 2.5 for s in places
    }
    taken = [(x - radii[s], y - radii[s], x + radii[s], y + radii[s]) for s, (x, y) in places.items()]
    dots = []
    for site in sorted(places, key=lambda site: -radii[site]):
        (x, y), radius, figures = places[site], radii[site], sites.get(site)
        label_y = _find_room(taken, x, (y + radius + _LINE, y - radius - 3), _LETTER * len(site))
        tip = f"{site}: no nodes"
        if figures:
            use = f"CPU {percent(figures.cpu_used)}, memory {percent(figures.memory_used)}"
            tip = f"{site}: {figures.nodes:,} nodes, {plain(figures.containers)} containers, {use}"
        shade = min(SHADES - 1, int(SHADES * loads[site] / busiest)) if figures else None
        label = site if label_y else ""
        dots.append(Dot(x, y, round(radius, 1), shade, site in hit_sites, label, label_y, tip))
    wires = (
        Wire(
            (*places[k.one], *places[k.other]),
            (k.one, k.other) in cut,
            f"{k.one} to {k.other}: {plain(k.delay_ms)} ms",
        )
        for k in plan.layout.topology.links
    )
    return Map(height, tuple(dots), tuple(wires), percent(busiest))


def _places(plan: Plan) -> tuple[dict[str, tuple[float, float]], float]:
    """What looks like degrees is narrowed as it is on a globe."""
    points = {v.name: (v.position.x, v.position.y) for v in plan.layout.topology.vertices if v.position}
    xs, ys = zip(*points.values(), strict=True)
    is_on_globe = not plan.scenario.network.tiers and max(map(abs, xs)) <= 180 and max(map(abs, ys)) <= 85
    narrowing = math.cos(math.radians((min(ys) + max(ys)) / 2)) if is_on_globe else 1
    wide, high = narrowing * (max(xs) - min(xs)), max(ys) - min(ys)
    scale = min((WIDTH - 2 * _MARGIN) / (wide or 1e-9), (MOST_HEIGHT - 2 * _MARGIN) / (high or 1e-9))
    left = (WIDTH - scale * wide) / 2
    places = {
        name: (round(left + scale * narrowing * (x - min(xs)), 1), round(_MARGIN + scale * (max(ys) - y), 1))
        for name, (x, y) in points.items()
    }
    return places, round(scale * high + 2 * _MARGIN)


def _find_room(
    taken: list[tuple[float, float, float, float]], x: float, ys: tuple[float, ...], width: float
) -> float:
    """The first baseline at which a label covers nothing, or 0."""
    for y in ys:
        left, top, right, bottom = box = (x - width / 2, y - _LINE + 3, x + width / 2, y + 2)
        if not any(left < b[2] and b[0] < right and top < b[3] and b[1] < bottom for b in taken):
            taken.append(box)
            return round(y, 1)
    return 0
