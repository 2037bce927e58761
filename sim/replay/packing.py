"""How many workloads the agent's own bids and admission fit onto some hosts, and how often those overflow.

Workloads arrive in random order after their first day, until one is refused. None ever moves or leaves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fogorch.errors import InputError
from fogorch.learning import profiling
from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import amounts_of, resources_of
from fogorch.learning.estimator.evidence import NO_SAMPLES, Evidence, Samples
from fogorch.learning.estimator.forecasts import Forecast, Forecaster, exactly
from fogorch.learning.estimator.pooling import Pool
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.summaries import DAY
from fogorch.learning.plugins import Plugin
from fogorch.records.node_view import NodeView
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, Service
from node_agent.scheduler import agreement, scoring
from sim.replay.estimates import as_requested
from sim.replay.traces import Trace

BUDGET = 0.01
_FACTORS = np.arange(1, 8.01, 0.1)
_BUILT_IN = Plugin()
_GROUP = Group("workload", (Service("workload"),))


class Packed(NamedTuple):
    """Means over the orders. A host is overloaded in a sample if its CPU or its memory is exceeded."""

    placed: float
    overloaded_share: float


class Packing:
    """It leaves out workloads that are shorter than two days, or that ask for more than a host."""

    def __init__(self, traces: Sequence[Trace], hosts: int, capacity: Resources, orders: int) -> None:
        self._hosts, self._capacity, self._amounts = hosts, capacity, amounts_of(capacity)
        long_enough = (trace for trace in traces if len(trace.series) >= 2 * DAY)
        self.traces = [t for t in long_enough if (as_requested(t)[DAY] <= self._amounts[:2]).all()]
        if not self.traces:
            raise InputError("no workload has two days of samples and fits a host as requested")
        rng = np.random.default_rng(0)
        self._orders = [rng.permutation(len(self.traces)).tolist() for _ in range(orders)]
        length = int(np.median([len(trace.series) for trace in self.traces])) - DAY
        # A short trace starts over, so that no host looks idle because a recording has ended.
        self._used = np.nan_to_num([np.resize(t.series[DAY:, :2], (length, 2)) for t in self.traces])

    def compare(
        self, model_for: Callable[[Trace], StartingModel], risk: float
    ) -> tuple[dict[str, Packed], float]:
        """Returns the result of each rule, and the factor that the over-commit came to."""
        factor, overcommit = self._overcommit()
        results = {
            "by_request": self._by_request(),
            "overcommit": overcommit,
            "radar_only": self.learned(model_for, risk, has_history=False),
            "learned": self.learned(model_for, risk, has_history=True),
        }
        return results, factor

    def _by_request(self, factor: float = 1) -> Packed:
        requests = [exactly(np.pad(as_requested(t)[DAY] / factor, (0, 3))) for t in self.traces]
        return self._pack(requests, requests, risk=0)

    def _overcommit(self) -> tuple[float, Packed]:
        """Every request is divided by one factor, raised in hindsight until the budget would be exceeded."""
        best = (1.0, self._by_request())
        for factor in _FACTORS[1:].round(1).tolist():
            if (packed := self._by_request(factor)).overloaded_share > BUDGET:
                break
            best = (factor, packed)
        return best

    def learned(
        self, model_for: Callable[[Trace], StartingModel], risk: float, *, has_history: bool
    ) -> Packed:
        """Bidders know the first day as they would an earlier run, by its profile. Its host knows it all."""
        arriving, running = [], []
        for trace in self.traces:
            chart, own = trace.chart_at(DAY), Samples(trace.series[:DAY], DAY) if has_history else NO_SAMPLES
            cases = [Evidence(chart, past=profiling.from_samples(own)), Evidence(chart, own)]
            on_offer, on_host = Forecaster(model_for(trace), self._amounts, risk).forecast(cases)
            arriving.append(on_offer)
            running.append(on_host)
        return self._pack(arriving, running, risk)

    def _pack(self, arriving: Sequence[Forecast], running: Sequence[Forecast], risk: float) -> Packed:
        placed, shares = [], []
        for order in self._orders:
            hosts = self._fill(order, arriving, running, risk)
            loads: Floats = np.array([self._used[members].sum(axis=0) for members in hosts])
            placed.append(sum(map(len, hosts)))
            shares.append((loads > self._amounts[:2]).any(axis=-1).mean())
        return Packed(round(float(np.mean(placed)), 1), round(float(np.mean(shares)), 5))

    def _fill(
        self, order: Sequence[int], arriving: Sequence[Forecast], running: Sequence[Forecast], risk: float
    ) -> list[list[int]]:
        work: list[dict[object, Forecast]] = [{} for _ in range(self._hosts)]
        pools, hosts = [Pool(self._amounts, risk, {})] * self._hosts, [list[int]() for _ in work]
        for number in order:
            bids = [
                scoring.bid(
                    str(host),
                    NodeView({}, self._capacity, resources_of(pool.reserved)),
                    _GROUP,
                    map(resources_of, pool.margins(number, arriving[number])),
                    slots=1,
                    plugin=_BUILT_IN,
                )
                for host, pool in enumerate(pools)
            ]
            if not (winner := agreement.winner(Slot("replay", _GROUP.name, number), bids)):
                break
            host = int(winner)
            hosts[host].append(number)
            work[host][number] = running[number]
            pools[host] = Pool(self._amounts, risk, work[host])
        return hosts
