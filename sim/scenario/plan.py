"""Draws the deployments and the faults of one run, so that every scheduler meets the same ones."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from random import Random

import numpy as np

from fogorch.compose.reader import compose_in
from fogorch.errors import InputError
from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import IS_AMOUNT, Chart, level_of
from fogorch.learning.estimator.summaries import DAY, SAMPLE_S
from fogorch.spec.resources import AXES
from fogorch.spec.stack import Service, Stack
from sim.replay.traces import Trace, as_last_stated
from sim.scenario import topologies, values
from sim.scenario.layout import Box, Layout, lay_out
from sim.scenario.model import Fault, FaultKind, Scenario, UsageModel, Workload

CONTROLLER = "controller"
_STEADIER = np.where(IS_AMOUNT, 0.2, 1)
"""Memory and disk follow the day, and jitter, this much less than rates do."""


@dataclass(frozen=True, slots=True, eq=False)
class Deployment:
    """`use` has, for each service, a row of the five axes for each sample of the run. Replicas use alike."""

    stack: Stack
    workload: str
    entry: Box
    start_s: float
    end_s: float
    use: Mapping[str, Floats]

    def use_at(self, service: str, time_s: float) -> Floats:
        row: Floats = self.use[service][int(time_s // SAMPLE_S)]
        return row


@dataclass(frozen=True, slots=True, eq=False)
class Incident:
    kind: FaultKind
    start_s: float
    end_s: float
    label: str
    nodes: tuple[str, ...] = ()
    links: tuple[tuple[str, str], ...] = ()
    loss: float = 0.0


@dataclass(frozen=True, slots=True)
class Plan:
    scenario: Scenario
    layout: Layout
    deployments: tuple[Deployment, ...]
    incidents: tuple[Incident, ...]
    notes: tuple[str, ...]


def draw_plan(scenario: Scenario) -> Plan:
    """Each workload and fault has its own random numbers, so changing one leaves the others as they were."""
    layout, warnings = lay_out(scenario), dict[str, None]()
    deployments = [
        d for workload in scenario.workloads for d in _arrivals(scenario, layout, workload, warnings)
    ]
    incidents = [
        _incident(scenario, layout, fault, Random(f"{scenario.seed} fault {number}"))
        for number, fault in enumerate(scenario.faults)
    ]
    if scenario.window.sites and not any(box.site in scenario.window.sites for box in layout.boxes):
        raise InputError(f"there are no nodes to measure at {', '.join(scenario.window.sites[:5])}")
    notes = [*scenario.notes, *layout.notes, *warnings]
    if len({box.zone for box in layout.boxes}) == len(layout.boxes) > 1:
        notes.append("each node is a zone of its own, so none bids against another; see `zone_size`")
    if late := sum(incident.start_s >= scenario.duration_s for incident in incidents):
        notes.append(f"the run ends before {late} of its faults")
    return Plan(
        scenario,
        layout,
        tuple(sorted(deployments, key=lambda deployment: deployment.start_s)),
        tuple(incident for incident in incidents if incident.start_s < scenario.duration_s),
        tuple(notes),
    )


def _arrivals(
    scenario: Scenario, layout: Layout, workload: Workload, warnings: dict[str, None]
) -> Iterator[Deployment]:
    rng = np.random.default_rng([scenario.seed, *workload.name.encode()])
    if workload.sites:
        entries = [box for box in layout.boxes if box.site in workload.sites]
    else:
        entries = [box for box in layout.boxes if box.kind.labels["tier"] == "edge"] or list(layout.boxes)
    if not entries:
        raise workload.written["sites"].error("there are no nodes at these sites")
    text = json.dumps(workload.compose.plain())

    @cache
    def stack_with(*variables: tuple[str, str]) -> Stack:
        compose = compose_in(workload.compose, workload.name, dict(variables))
        warnings.update(dict.fromkeys(compose.warnings))
        return compose.stack

    def stack_at(box: Box) -> Stack:
        variables = {"NODE": box.name, "ZONE": box.zone, "SITE": box.site, "DEVICE": layout.devices[box.site]}
        return stack_with(*(pair for pair in variables.items() if pair[0] in text))

    stack_at(entries[0])  # A workload with no deployments is checked too.
    samples = math.floor(scenario.duration_s / SAMPLE_S) + 1
    firsts = list({box.site: box for box in reversed(entries)}.values())[::-1]
    count = workload.per_site * len(firsts) if workload.per_site and workload.count else workload.count
    for number, start_s in enumerate(np.sort(rng.uniform(workload.start_s, workload.end_s, count)), 1):
        entry = (
            firsts[(number - 1) % len(firsts)] if workload.per_site else entries[rng.integers(len(entries))]
        )
        use: dict[str, Floats] = {}
        groups = []
        for group in stack_at(entry).groups:
            services = []
            for service in group.services:
                if workload.use.traces:
                    trace = workload.use.traces[rng.integers(len(workload.use.traces))]
                    service, use[service.name] = _replayed(service, trace, samples, rng)
                else:
                    use[service.name] = _synthetic_use(service, workload.use, samples, rng)
                services.append(service)
            groups.append(replace(group, services=tuple(services)) if workload.use.traces else group)
        end_s = start_s + rng.exponential(workload.lifetime_s) if workload.lifetime_s else math.inf
        stack = Stack(f"{workload.name}-{number}", tuple(groups))
        yield Deployment(stack, workload.name, entry, float(start_s), float(end_s), use)


def _synthetic_use(service: Service, use: UsageModel, samples: int, rng: np.random.Generator) -> Floats:
    def scatter(width: Floats | float, *shape: int) -> Floats:
        return np.exp(width * rng.normal(size=shape) - np.square(width) / 2)  # Its mean is 1.

    chart = Chart.of(service)
    means = np.array(
        [use.means.get(axis, use.share * asked) for axis, asked in zip(AXES, chart.asked, strict=True)]
    )
    phases = np.arange(samples) / DAY + rng.uniform(0, 0.25)
    day = 1 + use.daily * _STEADIER * np.sin(math.tau * phases)[:, None]
    series = means * scatter(use.spread, len(AXES)) * day * scatter(use.noise * _STEADIER, samples, len(AXES))
    return np.asarray(np.minimum(series, chart.limits))


def _replayed(
    service: Service, trace: Trace, samples: int, rng: np.random.Generator
) -> tuple[Service, Floats]:
    """Plays the trace in a loop from a random point. A service with no request gets the trace's."""
    rows = (rng.integers(len(trace.series)) + np.arange(samples)) % len(trace.series)
    if not service.radar and not any(service.reservations):
        levels = zip(AXES, level_of(trace.requested[rows[0]]).tolist(), strict=True)
        service = replace(service, radar={axis: level for axis, level in levels if not math.isnan(level)})
    used = np.nan_to_num(as_last_stated(trace.series[rows]))
    return service, np.minimum(used, Chart.of(service).limits)


def _incident(scenario: Scenario, layout: Layout, fault: Fault, rng: Random) -> Incident:
    target = fault.target
    label = f"{fault.kind} {', '.join(map(values.words, target.listed()))}"
    incident = Incident(fault.kind, fault.start_s, fault.end_s, label)
    if fault.kind is FaultKind.LOSS:
        return replace(incident, loss=values.share(target))
    if fault.kind is FaultKind.CUT:
        links = (layout.topology.links[index] for index in topologies.links_between(target, layout.topology))
        return replace(incident, links=tuple((link.one, link.other) for link in links))
    names = [box.name for box in layout.boxes]
    text = "" if isinstance(target.value, list) else values.words(target)
    if text.isdecimal() or text.endswith("%"):
        count = target.integer(len(names)) if text.isdecimal() else values.share(target) * len(names)
        return replace(incident, nodes=tuple(rng.sample(names, math.ceil(round(count, 6)))))
    places = dict.fromkeys(place for box in layout.boxes for place in (box.site, box.zone))
    extra = [CONTROLLER] if scenario.controller else []
    chosen = {*values.matching(target, [*places, *extra, *names], "node, zone or site")}
    nodes = [box.name for box in layout.boxes if not chosen.isdisjoint((box.name, box.zone, box.site))]
    return replace(incident, nodes=(*nodes, *chosen.intersection(extra)))
