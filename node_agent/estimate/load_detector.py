"""Trains in the worker, and only while the node has little else to do."""

import asyncio
import math

from fogorch.learning.arrays import Arrays
from fogorch.learning.estimator import training
from fogorch.learning.estimator.network import Examples
from fogorch.records.taints import Effect
from node_agent.clock import Wakeup
from node_agent.detect.anomaly_detector import AnomalyDetector
from node_agent.detect.taint_detector import TaintDetector
from node_agent.membership.knowledge import Knowledge
from node_agent.monitor.monitor import Monitor
from node_agent.worker import Worker


class LoadDetector:
    def __init__(
        self,
        knowledge: Knowledge,
        monitor: Monitor,
        taints: TaintDetector,
        watch: AnomalyDetector,
        worker: Worker,
        below: float,
    ) -> None:
        self.is_willing = below > 0
        self._k = knowledge
        self._monitor = monitor
        self._taints = taints
        self._watch = watch
        self._worker = worker
        self._below = below
        self._changed = Wakeup()
        monitor.on_sample.append(lambda _: self._changed.set())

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
        k = self._k
        while True:
            while not self._is_quiet(own_cores=0):
                await k.clock.wait(self._changed)
            job = asyncio.create_task(self._worker.compute(training.study, training_input))
            job.add_done_callback(lambda _: self._changed.set())
            try:
                while not job.done() and self._is_quiet(own_cores=1):
                    self._watch.excuse_host()
                    await k.clock.wait(self._changed)
                if job.done():
                    return training.outcome(job.result())
                k.events.record("training-yielded", f"the load of {k.me} has risen")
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
