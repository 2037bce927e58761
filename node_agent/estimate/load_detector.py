"""Trains in the worker, and only while the node has little else to do."""

import asyncio
import math
from dataclasses import dataclass

from fogorch.learning.arrays import Arrays
from fogorch.learning.estimator import training
from fogorch.learning.estimator.network import Examples
from fogorch.records.taints import Effect
from node_agent.clock import Wakeup
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.detect.taint_detector import TaintDetector
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import Sample
from node_agent.store.event_log import EventLog
from node_agent.worker import Worker


@dataclass(eq=False, repr=False)
class LoadDetector:
    _me: str
    _events: EventLog
    _monitor: Monitor
    _taints: TaintDetector
    _anomalies: AnomalyDetector
    _worker: Worker
    _below: float

    def __post_init__(self) -> None:
        self.is_willing = self._below > 0
        self._changed = Wakeup()

    def on_sample(self, _: Sample) -> None:
        self._changed.set()

    @property
    def spare(self) -> float:
        """Idle cores or GiB of free memory, whichever are fewer."""
        capacity, used = self._monitor.capacity, self._monitor.used
        return min(
            (capacity.cpu_millis - used.cpu_millis) / 1000,
            (capacity.memory_bytes - used.memory_bytes) / 2**30,
        )

    async def train(self, training_input: Arrays) -> tuple[Arrays, Examples]:
        """Waits for low load, and starts over if the load rises. Raises `WorkerError`."""
        while True:
            while not self._is_quiet(own_cores=0):
                await self._changed.wait()
            job = asyncio.create_task(self._worker.compute(training.train_locally, training_input))
            job.add_done_callback(lambda _: self._changed.set())
            try:
                while not job.done() and self._is_quiet(own_cores=1):
                    self._anomalies.excuse_host()
                    await self._changed.wait()
                if job.done():
                    return training.outcome(job.result())
                self._events.record("training-yielded", f"the load of {self._me} has risen")
            finally:
                job.cancel()
                await asyncio.wait([job])
                await self._worker.rest()

    def _is_quiet(self, own_cores: float) -> bool:
        """The worker takes one core at most. On a node with only one, the containers still show a rise."""
        # The smoothed load rises from 0 when the agent starts, so the last sample counts too.
        cores = max(
            max(
                load.host.get("cpu", math.inf) - own_cores,
                sum(c.get("cpu", 0) for c in load.containers.values()),
            )
            for load in (self._monitor.load, self._monitor.sample)
        )
        is_full = any(
            taint.name == "memory" and taint.effect is Effect.FULL for taint in self._taints.current
        )
        return 1000 * cores < self._below * self._monitor.capacity.cpu_millis and not is_full
