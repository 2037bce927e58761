"""Scales lines and axes to a chart's frame. The template draws them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from fogorch.spec.durations import format_duration
from sim.run.results import percent
from sim.scenario.plan import Incident

WIDTH, HEIGHT = 520, 230
LEFT, RIGHT, TOP, BOTTOM = 54, 500, 14, 204

_TIMES_S = (
    *(1, 2, 5, 10, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 30)),
    *(3600 * hours for hours in (1, 3, 6, 12)),
    *(86400 * days for days in (1, 2, 7, 30)),
)
_DECADES_S = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 21600, 86400, 864000, 40_000_000)
_MOST_TICKS = 6
_STEPS = 200

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Line:
    name: str
    style: str
    points: str


@dataclass(frozen=True, slots=True)
class Chart:
    """Ticks and bands are in pixels, with their labels."""

    title: str
    caption: str
    lines: tuple[Line, ...]
    across: tuple[tuple[float, str], ...]
    up: tuple[tuple[float, str], ...]
    bands: tuple[tuple[float, float, str], ...] = ()


def over_time(
    title: str,
    caption: str,
    series: Mapping[str, Points],
    show: Callable[[float], str],
    duration_s: float,
    incidents: Iterable[Incident],
) -> Chart:
    highest = max((y for points in series.values() for _, y in points), default=0) or 0.01
    power = 10 ** math.floor(math.log10(highest / 4))
    step = next(m * power for m in (1, 2, 5, 10) if highest / (m * power) <= 5)
    top = step * math.ceil(highest / step - 1e-9)
    tick_s = next((tick for tick in _TIMES_S if duration_s / tick <= _MOST_TICKS), duration_s / 4)

    def across(time_s: float) -> float:
        return _pixel(min(1, time_s / duration_s), LEFT, RIGHT)

    return Chart(
        title,
        caption,
        _lines(series, across, lambda y: _pixel(y / top, BOTTOM, TOP)),
        tuple((across(t), _time(t, tick_s)) for t in takewhile(lambda t: t <= duration_s, count(0, tick_s))),
        tuple((_pixel(n * step / top, BOTTOM, TOP), show(n * step)) for n in range(round(top / step) + 1)),
        tuple(
            (across(each.start_s), across(each.end_s) - across(each.start_s), each.label)
            for each in incidents
        ),
    )


def spread_of(title: str, caption: str, times_s: Mapping[str, tuple[Sequence[float], int]]) -> Chart:
    """What share took no longer than each time. A series comes with its total, unfinished ones included."""
    every = [max(time_s, _DECADES_S[0]) for times, _ in times_s.values() for time_s in times] or [1]
    least = max(tick for tick in _DECADES_S if tick <= min(every))
    most = min(tick for tick in _DECADES_S if tick > max(every))
    grid = np.geomspace(least, most, _STEPS)
    series = {
        name: list(zip(grid, np.searchsorted(np.sort(times), grid, side="right") / total, strict=True))
        for name, (times, total) in times_s.items()
        if total
    }

    def across(time_s: float) -> float:
        return _pixel(math.log(time_s / least) / math.log(most / least), LEFT, RIGHT)

    return Chart(
        title,
        caption,
        _lines(series, across, lambda share: _pixel(share, BOTTOM, TOP)),
        tuple((across(tick), _time(tick, tick)) for tick in _DECADES_S if least <= tick <= most),
        tuple((_pixel(n / 4, BOTTOM, TOP), percent(n / 4)) for n in range(5)),
    )


def _lines(
    series: Mapping[str, Points], across: Callable[[float], float], up: Callable[[float], float]
) -> tuple[Line, ...]:
    return tuple(
        Line(name, name.replace(" ", "-"), " ".join(f"{across(x)},{up(y)}" for x, y in points))
        for name, points in series.items()
        if points
    )


def _time(time_s: float, tick_s: float) -> str:
    """In the unit of the ticks' spacing, so that a whole axis has one."""
    unit, size = next(
        ((u, s) for u, s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if tick_s >= s), ("", 0)
    )
    return f"{time_s / size:.4g} {unit}" if size and time_s else format_duration(time_s)


def _pixel(share: float, start: float, end: float) -> float:
    return round(start + float(share) * (end - start), 1)
