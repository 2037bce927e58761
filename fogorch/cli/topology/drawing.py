"""Draws charts as one self-contained SVG. What finds no room for a label still has a tooltip."""

import cmath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from itertools import product

from fogorch.cli.topology.layout import layout
from fogorch.cli.topology.views import NOT_A_NODE, Chart, Place, figures, format_ms
from fogorch.client import Link, TopologyReport

_LEAST_WIDTH = 760
_MARGIN = 28
_SIDE, _TOP, _BOTTOM = 190, 132, 64
_CELL = 6
_LETTER, _LINE = 7.0, 14
_WAYS = (1j, -1j, 1, -1, 1 + 1j, -1 + 1j, 1 - 1j, -1 - 1j)
_LOADS = ((0.7, "full"), (0.3, "busy"), (0.0, "calm"))
_STYLE = """
text{font:12px system-ui,'DejaVu Sans',sans-serif;fill:#1e293b}
.heading{font-size:19px;font-weight:600}.name{font-weight:600}.note{font-size:11px;fill:#475569}
.stale{fill:#b91c1c}.halo{fill:#fff;opacity:.92}
path{fill:none;stroke-linecap:round;stroke-width:2}
.calm{stroke:#94a3b8}.calm.access{stroke:#cbd5e1;stroke-width:1.3}
.busy{stroke:#f59e0b;stroke-width:3.5}.full{stroke:#dc2626;stroke-width:5}
.switch{fill:#334155;stroke:#fff;stroke-width:2}.node{fill:#0d9488;stroke:#fff;stroke-width:2}
.stranger{fill:#fff;stroke:#64748b;stroke-width:1.6;stroke-dasharray:3 2}
"""


def drawing(charts: Sequence[Chart], report: TopologyReport) -> str:
    panels = [_Panel(chart, chart.source, chart.summary) for chart in charts]
    panels = panels or [_Panel(_star(report), "No graph", f"Round trips, as measured by {report.node}")]
    width, top, parts = max(_LEAST_WIDTH, *(panel.width for panel in panels)), 0.0, []
    for panel in panels:
        parts.append(f'<g transform="translate(0 {top:.0f})">\n{panel.svg(width)}\n</g>')
        top += panel.height
    size = f'width="{width:.0f}" height="{top + 44:.0f}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width:.0f} {top + 44:.0f}">',
            f'<style>{_STYLE}</style><rect {size} fill="#fff"/>',
            *parts,
            *(_legend(top + 14) if charts else ()),
            "</svg>\n",
        ]
    )


def _star(report: TopologyReport) -> Chart:
    hub, trips = report.node, sorted(report.round_trips_ms.items())
    hosts = tuple(Place(node, nodes=(node,)) for node in (hub, *dict(trips)))
    return Chart("", 0, 0, False, (), hosts, tuple(Link(hub, node, ms) for node, ms in trips), ())


class _Panel:
    def __init__(self, chart: Chart, heading: str, summary: str) -> None:
        self._chart, self._heading, self._summary = chart, heading, summary
        points = layout(chart)
        xs, ys = [p.real for p in points.values()] or [0], [p.imag for p in points.values()] or [0]
        self._points = {name: p - complex(min(xs) - _SIDE, min(ys) - _TOP) for name, p in points.items()}
        self.width, self.height = max(xs) - min(xs) + 2 * _SIDE, max(ys) - min(ys) + _TOP + _BOTTOM
        self._taken: set[tuple[int, int]] = set()
        self._ways: dict[str, list[complex]] = defaultdict(list)
        for link in chart.links:
            self._ways[link.one].append(points[link.other] - points[link.one])
            self._ways[link.other].append(points[link.one] - points[link.other])

    def svg(self, page_width: float) -> str:
        chart = self._chart
        for point in self._points.values():
            self._taken |= _cells(point, 18, 18)
        strokes, delays = zip(*self._links(), strict=True) if chart.links else ((), ())
        marks = [self._place(place, is_host=False) for place in chart.switches]
        hosts = sorted(chart.hosts, key=lambda host: not host.nodes)  # Nodes get first pick of the room.
        marks += [self._place(place, is_host=True) for place in hosts]
        notes = [self._label([(text, "note")], spots) for text, spots in delays if text]
        lacking = ", ".join(chart.missing_nodes[:8]) + (", …" if len(chart.missing_nodes) > 8 else "")
        return "\n".join(
            [
                _text(complex(_MARGIN, 38), self._heading, "heading"),
                _text(complex(_MARGIN, 58), self._summary, "stale" if chart.is_stale else "note"),
                _text(complex(_MARGIN, 74), lacking and f"Nodes that this graph lacks: {lacking}", "note"),
                f'<g transform="translate({(page_width - self.width) / 2:.0f} 0)">',
                *strokes,
                *marks,
                *notes,
                "</g>",
            ]
        )

    def _links(self) -> Iterable[tuple[str, tuple[str, list[complex]]]]:
        """Each one's stroke, its note, and where the note may go. Those side by side bow apart."""
        bundles: dict[tuple[str, ...], list[Link]] = defaultdict(list)
        for link in self._chart.links:
            bundles[tuple(sorted((link.one, link.other)))].append(link)
        hosts = {host.name for host in self._chart.hosts}
        for (one, other), links in bundles.items():
            start, end = self._points[one], self._points[other]
            across = cmath.rect(1, cmath.phase(end - start)) * 1j
            for number, link in enumerate(links):
                bend = (start + end) / 2 + across * 44 * (number - (len(links) - 1) / 2)
                kind = next(kind for least, kind in _LOADS if link.load >= least)
                kind += " access" if hosts & {one, other} else ""
                tip = _tip(f"{one} - {other}", *(figure for figure in figures(link) if figure != "-"))
                stroke = f'<path class="{kind}" d="M{_xy(start)}Q{_xy(bend)} {_xy(end)}">{tip}</path>'
                note = [format_ms(link.delay_ms)] if link.delay_ms else []
                note += [f"{link.load:.0%}"] if link.load >= 0.01 else []
                spots = [
                    (1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * end for t in (0.5, 0.35, 0.65)
                ]
                yield stroke, (" · ".join(note), spots)

    def _place(self, place: Place, *, is_host: bool) -> str:
        point, nodes = self._points[place.name], ", ".join(place.nodes)
        kind = "node" if nodes else "stranger" if is_host else "switch"
        if not is_host:
            lines = [(place.name, "name"), (nodes, "note")]
        else:
            address = place.addresses[0] if place.addresses else ""
            lines = [(nodes, "name"), (address, "note")] if nodes else [(address or place.name, "note")]
        lines = [(text if len(text) <= 24 else f"{text[:23]}…", style) for text, style in lines if text]
        label = self._label_beside(place.name, lines) or self._label_beside(place.name, lines[:1])
        tip = _tip(place.name, *place.addresses, nodes or (NOT_A_NODE if is_host else ""))
        return f"<g>{tip}{_mark(point, kind, is_host=is_host)}{label}</g>"

    def _label_beside(self, name: str, lines: Sequence[tuple[str, str]]) -> str:
        x, y = (size / 2 + 16 for size in _size(lines))
        ways = sorted(_WAYS, key=lambda way: -_clearance(way, self._ways[name]))
        return self._label(lines, (self._points[name] + complex(way.real * x, way.imag * y) for way in ways))

    def _label(self, lines: Sequence[tuple[str, str]], spots: Iterable[complex]) -> str:
        """At the first spot that is free."""
        width, height = _size(lines)
        spot = next((spot for spot in spots if self._taken.isdisjoint(_cells(spot, width, height))), None)
        if spot is None:
            return ""
        self._taken |= _cells(spot, width, height)
        corner = spot - complex(width, height) / 2
        halo = f'<rect class="halo" {_at(corner)} width="{width:.0f}" height="{height:.0f}" rx="4"/>'
        first = spot + 1j * (11 - height / 2)
        texts = (_text(first + 1j * _LINE * row, *line, anchor="middle") for row, line in enumerate(lines))
        return halo + "".join(texts)


def _legend(y: float) -> Iterable[str]:
    x = _MARGIN + 8
    for kind, text in (("switch", "switch"), ("node", "runs a node"), ("stranger", NOT_A_NODE)):
        yield _mark(complex(x, y), kind, is_host=kind != "switch") + _text(
            complex(x + 16, y + 4), text, "note"
        )
        x += 48 + 6 * len(text)
    for least, kind in reversed(_LOADS):
        text = f"load from {least:.0%}" if least else "link"
        yield f'<path class="{kind}" d="M{x} {y:.0f}h20"/>' + _text(complex(x + 28, y + 4), text, "note")
        x += 54 + 6 * len(text)


def _mark(point: complex, kind: str, *, is_host: bool) -> str:
    if is_host:
        return f'<circle class="{kind}" cx="{point.real:.0f}" cy="{point.imag:.0f}" r="8"/>'
    return f'<rect class="{kind}" {_at(point - 10 - 10j)} width="20" height="20" rx="5"/>'


def _clearance(way: complex, links: Iterable[complex]) -> float:
    """The angle to the nearest link. A corner counts for less than a side."""
    return min((abs(cmath.phase(link / way)) for link in links), default=1) / abs(way) ** 2


def _size(lines: Sequence[tuple[str, str]]) -> tuple[float, float]:
    return _LETTER * max((len(text) for text, _ in lines), default=0) + 4, _LINE * len(lines)


def _cells(centre: complex, width: float, height: float) -> set[tuple[int, int]]:
    xs, ys = (
        range(int((middle - size / 2) // _CELL), int((middle + size / 2) // _CELL) + 1)
        for middle, size in ((centre.real, width), (centre.imag, height))
    )
    return set(product(xs, ys))


def _text(point: complex, text: str, style: str, anchor: str = "start") -> str:
    return f'<text class="{style}" {_at(point)} text-anchor="{anchor}">{_escaped(text)}</text>'


def _tip(*facts: str) -> str:
    return f"<title>{_escaped('; '.join(filter(None, facts)))}</title>"


def _escaped(text: str) -> str:
    return escape("".join(letter if letter.isprintable() else "?" for letter in text))


def _at(point: complex) -> str:
    return f'x="{point.real:.0f}" y="{point.imag:.0f}"'


def _xy(point: complex) -> str:
    return f"{point.real:.0f} {point.imag:.0f}"
