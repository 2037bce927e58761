"""A scenario's plan, placed by the agent's own estimates with no agents, messages, rounds, kills or moves.

Every three hours, each node makes its forecasts anew and the work that waits is offered again. That takes a
tenth of the simulator's time, so a grid of many runs can be afforded.
"""

from dataclasses import dataclass, field

import numpy as np

from fogorch.learning import profiling
from fogorch.learning.estimator.calibration import FIRST_SCALE, Calibration
from fogorch.learning.estimator.charts import Chart, amounts_of
from fogorch.learning.estimator.evidence import NO_HEARSAY, NO_SAMPLES, Evidence, Samples
from fogorch.learning.estimator.forecasts import Forecaster
from fogorch.learning.estimator.pooling import Pool
from fogorch.learning.estimator.summaries import DAY, HOUR, SAMPLE_S
from node_agent.estimate.specs import spec_of
from sim.run.node_loads import NodeLoads

STEP = 3 * HOUR


@dataclass(eq=False)
class Work:
    identity: str
    chart: Chart
    use: np.ndarray
    arrives: int
    starts: int = 0


@dataclass(eq=False)
class Node:
    zone: str
    forecaster: Forecaster
    calibration: Calibration = field(default_factory=Calibration)
    forecasts: dict = field(default_factory=dict)
    promised: dict = field(default_factory=dict)

    def pool(self, forecasts):
        scale = np.array(self.calibration.scale) if forecasts else FIRST_SCALE
        return Pool(self.forecaster.capacity, self.forecaster.risk, forecasts, scale)

    def calibrate(self, now):
        """A mistake counts for half an hour, as in the agent, whose estimates then know of it."""
        capacity, kept = self.forecaster.capacity, self.promised if now % DAY else {}
        self.promised = {work: kept.get(work, forecast) for work, forecast in self.forecasts.items()}
        estimate, misses = self.pool(self.promised).independent / capacity, 0
        for load in sum(work.use[now : now + STEP] for work in self.forecasts) / capacity:
            misses += self.calibration.misses(load, estimate, load > 1).any()
            self.calibration = self.calibration.after(load, estimate, load > 1, self.forecaster.risk)
            if misses >= HOUR // 2:
                self.promised = {}
                break


def replay(plan):
    """Returns the share of the work that ran, and the overload, in the scenario's window."""
    scenario, learning = plan.scenario, plan.scenario.settings.learning
    nodes = [
        Node(box.zone, Forecaster(learning.starting, amounts_of(box.kind.capacity), learning.risk))
        for box in plan.layout.boxes
    ]
    everything = list(map(_work_of, plan.deployments))
    waiting = list(everything)
    for now in range(0, int(scenario.duration_s // SAMPLE_S), STEP):
        samples = {
            work: Samples(work.use[work.starts : now], now) for node in nodes for work in node.forecasts
        }
        peers = _peers(nodes, samples)
        for node in (node for node in nodes if node.forecasts):
            cases = [
                Evidence(w.chart, samples[w], peers=_without(peers[w.identity], samples[w]))
                for w in node.forecasts
            ]
            node.forecasts = dict(zip(node.forecasts, node.forecaster.forecast(cases), strict=True))
        waiting = _place([work for work in waiting if work.arrives <= now], nodes, peers, now) + [
            work for work in waiting if work.arrives > now
        ]
        for node in (node for node in nodes if node.forecasts):
            node.calibrate(now)

    capacity, window = np.array([node.forecaster.capacity[:2] for node in nodes]), scenario.window
    loads, sizes = (
        NodeLoads(capacity, window),
        {w: (w.chart.asked[:2] / capacity.sum(axis=0)).mean() for w in everything},
    )
    ran = 0
    for number, node in enumerate(nodes):
        for work in node.forecasts:
            loads.add(number, work.use, work.starts * SAMPLE_S, np.inf)
            ran += sizes[work] * window.overlap_s(work.starts * SAMPLE_S, np.inf)
    asked = sum(size * window.overlap_s(work.arrives * SAMPLE_S, np.inf) for work, size in sizes.items())
    return float(ran / asked), loads.means(np.ones(len(nodes), bool))[2]


def _work_of(deployment):
    (service,) = deployment.stack.services.values()
    spec = spec_of(deployment.stack.name, "", service.name, service)
    return Work(
        spec.names.identity, spec.chart, deployment.use[service.name], int(deployment.start_s // SAMPLE_S)
    )


def _peers(nodes, samples):
    """By identity, merged first in each zone and then across them."""
    heard = {}
    for node in nodes:
        for work in node.forecasts:
            by_node = heard.setdefault(work.identity, {}).setdefault(node.zone, {})
            by_node.setdefault(node, []).append(profiling.from_samples(samples[work]))

    def of_zone(by_node):
        return profiling.screened(list(map(profiling.pooled, by_node.values())), profiling.NODE_VOICE)

    return {
        key: profiling.screened(list(map(of_zone, zones.values())), profiling.ZONE_VOICE)
        for key, zones in heard.items()
    }


def _without(peers, own):
    others = peers.services - min(1, len(own.series) / DAY)
    return peers._replace(services=others) if others > 0 else NO_HEARSAY


def _place(waiting, nodes, peers, now):
    """Each goes to the node that it leaves the emptiest. Returns those that fit nowhere."""
    kinds = {
        work.identity: Evidence(work.chart, NO_SAMPLES, peers=peers.get(work.identity, NO_HEARSAY))
        for work in waiting
    }
    if not kinds:
        return []
    # The nodes are all of one size.
    forecasts = dict(zip(kinds, nodes[0].forecaster.forecast(list(kinds.values())), strict=True))
    pools, left = {node: node.pool(node.forecasts) for node in nodes}, []
    for work in waiting:
        forecast = forecasts[work.identity]
        shares = {
            n: ((p.reserved + next(p.margins(work, forecast))) / n.forecaster.capacity).max()
            for n, p in pools.items()
        }
        if shares[best := min(shares, key=shares.get)] <= 1:
            best.forecasts[work], work.starts = forecast, now
            pools[best] = best.pool(best.forecasts)
        else:
            left.append(work)
    return left
