"""Sets what this node's work has used beside what the node expected of it, up to a day before."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.calibration import Calibration
from fogorch.learning.estimator.charts import CPU, MEMORY
from fogorch.learning.estimator.forecasts import Forecast
from fogorch.learning.estimator.pooling import Pool, by_kind
from fogorch.learning.estimator.summaries import DAY, HOUR
from fogorch.learning.reports import RiskInfo
from fogorch.spec.resources import AXES
from node_agent.estimate.estimator import Estimator
from node_agent.monitor.samples import Sample, Subject
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer

CALIBRATION = Table("calibration", Calibration)
_SATURATED = 0.97
_MISSES_PER_MISTAKE = HOUR // 2


@dataclass(eq=False, repr=False)
class Calibrator:
    _buffer: WriteBuffer
    _estimator: Estimator

    def __post_init__(self) -> None:
        self.state = self._buffer.load(CALIBRATION).get("", Calibration())
        self._promised: dict[Subject, Forecast] = {}
        self._estimate = np.zeros(len(AXES))
        self._misses = 0
        self._has_killed = False

    @property
    def info(self) -> RiskInfo:
        state, scale = self.state, dict(zip(AXES, np.round(self.state.scale, 2).tolist(), strict=True))
        measured_s = state.samples * self._estimator.recent.sample_s
        return RiskInfo(self._estimator.risk, state.short, state.exceeded, measured_s, scale)

    def on_sample(self, sample: Sample) -> None:
        self._has_killed = self._has_killed or bool(sample.oom_killed)

    def on_usage(self, latest: Mapping[Subject, Floats]) -> None:
        """This must come before the estimator has seen the sample."""
        estimator, has_killed, self._has_killed = self._estimator, self._has_killed, False
        if not (held := estimator.held):
            self._promised = {}
            return
        # Once a mistake has lasted a while, the estimates know of it. It is not to count for the whole day.
        is_due = estimator.recent.count % DAY == 0 or self._misses >= _MISSES_PER_MISTAKE
        if is_due or self._promised.keys() != held.keys():
            kept, self._misses = ({}, 0) if is_due else (self._promised, self._misses)
            self._promised = {s: kept.get(s, forecast) for s, forecast in estimator.forecasts().items()}
            work = by_kind(((s.stack, held[s].group), forecast) for s, forecast in self._promised.items())
            self._estimate = Pool(estimator.capacity, estimator.risk, work).independent / estimator.capacity
        load = np.fmax(0, [latest[subject] for subject in held]).sum(axis=0) / estimator.capacity
        is_short = np.zeros(len(AXES), bool)
        is_short[[CPU, MEMORY]] = load[CPU] >= _SATURATED, has_killed
        self._misses += bool(self.state.misses(load, self._estimate, is_short).any())
        self.state = self.state.after(load, self._estimate, is_short, estimator.risk)
        if estimator.recent.count % HOUR == 0:
            self._buffer.put(CALIBRATION, "", self.state, lazy=True)
