"""This node's figures for Prometheus."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from fogorch.errors import FogorchError
from fogorch.records.members import Liveness
from fogorch.spec.addresses import Address
from fogorch.spec.usage import UNITS, Usage, to_usage
from node_agent.api.usage import UsageReporter
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.detect.taint_detector import TaintDetector
from node_agent.membership.members import Membership
from node_agent.monitor.samples import HOST
from node_agent.store.event_log import EventLog

_TIMEOUT_S = 10


@dataclass(eq=False, repr=False)
class Exporter:
    _me: str
    _events: EventLog
    _membership: Membership
    _usage: UsageReporter
    _anomalies: AnomalyDetector
    _taints: TaintDetector
    _calls: Mapping[str, int]

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    @contextmanager
    def serving(self, address: Address) -> Iterator[None]:
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(address.port, address.host.strip("[]"), registry)
        except OSError as error:
            raise FogorchError(f"cannot serve metrics on {address}: {error.strerror}") from None
        with server:
            try:
                yield
            finally:
                server.shutdown()

    def collect(self) -> Iterable[Metric]:
        """This runs in the server's thread, so it has the agent's own thread read the state."""
        return asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(_TIMEOUT_S)

    async def _read(self) -> list[Metric]:
        families: dict[str, Metric] = {}

        def gauge(name: str, help_text: str, value: float, **labels: str) -> None:
            family = families.setdefault(name, GaugeMetricFamily(f"fogorch_{name}", help_text))
            family.add_sample(family.name, {"node": self._me, **labels}, value)

        for subject, row in self._usage.rows():
            of = "host" if subject == HOST else "container"
            container = {"stack": row.stack, "service": row.service, "replica": str(row.replica)}
            labels = container if row.stack else {}
            limits = {metric: amount for metric, amount in to_usage(row.limits).items() if amount}
            parts: dict[str, Usage] = {"used": row.used, "reserved": to_usage(row.reserved), "limit": limits}
            for part, usage in parts.items():
                for metric, amount in usage.items():
                    name = f"{of}_{metric}_{part}_{UNITS[metric]}"
                    gauge(name, f"The {of}'s {metric}: {part}.", amount, **labels)
            tracker = self._anomalies.trackers.get(subject)
            is_learning = tracker is not None and not tracker.detector.model
            gauge(f"{of}_anomaly_score", "Its detector's latest score.", row.score, **labels)
            gauge(f"{of}_anomalous", "1 while an anomaly lasts.", bool(tracker and tracker.kinds), **labels)
            gauge(f"{of}_learning", "1 while its detector has too little history.", is_learning, **labels)
        for taint in self._taints.current:
            gauge("taint", "1 for each taint that the node has.", 1, taint=taint.name, effect=taint.effect)
        for state in Liveness:
            count = len(self._membership.named(state))
            gauge("members", "The zone's nodes, as this one sees them.", count, state=state)
        events = CounterMetricFamily("fogorch_events", "Since the agent started.", labels=("node", "kind"))
        for kind, count in sorted({"anomaly": 0, **self._events.counts}.items()):
            events.add_metric((self._me, kind), count)
        calls = CounterMetricFamily("fogorch_calls", "Made to other nodes.", labels=("node", "call"))
        for name, count in sorted(self._calls.items()):
            calls.add_metric((self._me, name), count)
        return [*families.values(), events, calls]
