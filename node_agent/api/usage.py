"""`top`: what each host and container uses, beside what is set aside for it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fogorch.learning.estimator.charts import resources_of
from fogorch.rpc import calls
from fogorch.rpc.messages import UsageQuery
from fogorch.rpc.reports import Point, UsageInfo, UsageReport
from fogorch.spec.resources import Resources
from node_agent.clock import Clock
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.reservations import Reservations
from node_agent.monitor.archive import HOUR, roll_up
from node_agent.monitor.history import History, to_mapping
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import HOST, Subject
from node_agent.store.instances import Instances
from node_agent.task_table.table import TaskTable
from node_agent.transport.peers import Peers

_SUMMARY_TIMEOUT_S = 15
_MAX_POINTS = 500
_MAX_SERIES_ROWS = 7 * 24 * HOUR


@dataclass(eq=False, repr=False)
class UsageReporter:
    _me: str
    _clock: Clock
    _instances: Instances
    _peers: Peers
    _monitor: Monitor
    _history: History
    _anomalies: AnomalyDetector
    _table: TaskTable
    _estimator: Estimator
    _reservations: Reservations
    _step_s: float

    def rows(self, stack: str = "") -> Iterator[tuple[Subject, UsageInfo]]:
        """Yields the latest sample of the host and then of each container, or only those of `stack`."""
        sample = {s: used for s, used in self._monitor.sample.subjects.items() if stack in ("", s.stack)}
        held = [subject for subject in sample if subject in self._estimator.held]
        forecasts = dict(zip(held, self._estimator.latest(held), strict=True))
        for subject, used in sorted(sample.items()):
            if subject == HOST:
                reserved, limits = self._reservations.total, self._monitor.capacity
            elif found := self._table.find(*subject[:3]):
                # A container of an earlier version, which is about to be replaced, has nothing set aside.
                reserved = resources_of(forecasts[subject].reserved) if subject in forecasts else Resources()
                limits = found[1].limits
            else:
                continue
            tracker = self._anomalies.trackers.get(subject)
            verdict = (self._anomalies.describe(subject), round(tracker.score, 3) if tracker else 0.0)
            yield subject, UsageInfo(self._me, *subject[:3], used, {}, reserved, limits, *verdict)

    async def on_list_usage(self, caller: str, query: UsageQuery) -> UsageReport:
        nodes = self._instances.find(query.stack).tasks if query.stack else self._peers.members
        asked = (node for node in nodes if query.node in ("", node))
        timeout_s = _SUMMARY_TIMEOUT_S if query.over_s else None
        reports, silent = await self._peers.ask_each(asked, calls.READ_USAGE, query, timeout_s)
        return UsageReport(tuple(row for report in reports.values() for row in report.rows), silent)

    async def on_read_usage(self, caller: str, query: UsageQuery) -> UsageReport:
        rows = []
        for subject, row in list(self.rows(query.stack)):
            if query.over_s > 0:
                count = max(1, round(min(query.over_s / self._step_s, self._history.tick)))
                mean, peak = await self._history.summary(subject, count)
                row = replace(row, used=mean, peak=peak)
                if query.node and query.points:
                    row = replace(row, series=await self._series(subject, count, query.points))
            rows.append(row)
        return UsageReport(tuple(rows))

    async def _series(self, subject: Subject, rows: int, points: int) -> tuple[Point, ...]:
        found = await self._history.rows(subject, min(rows, _MAX_SERIES_ROWS))
        stride, now = max(1, math.ceil(len(found) / min(points, _MAX_POINTS))), self._clock.wall()
        series = []
        for end in reversed(range(len(found), 0, -stride)):
            mean, peak = map(to_mapping, roll_up(found[max(0, end - stride) : end]))
            series.append(Point(now - (len(found) - end) * self._step_s, mean, peak))
        return tuple(series)
