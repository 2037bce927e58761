"""Samples the host and its containers, and tells those who listen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fogorch.spec.resources import Resources
from fogorch.spec.usage import Usage, to_resources
from node_agent.clock import sleep
from node_agent.monitor.meter import Meter
from node_agent.monitor.samples import RunningContainer, Sample, Subject
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog

_SMOOTHING = 0.3
_AMOUNTS = ("memory", "disk")


@dataclass(eq=False, repr=False)
class Monitor:
    """`load` has smoothed rates, so that the burst of starting containers does not swing the next auction."""

    _events: EventLog
    _meter: Meter
    _list_running: Callable[[], Mapping[Subject, RunningContainer]]
    _interval_s: float

    def __post_init__(self) -> None:
        self.capacity = self._meter.capacity
        self.sample = Sample()
        self.load = Sample()
        self._used: Resources | None = None
        self.running: Mapping[Subject, RunningContainer] = {}
        self.sampled: Signal[[Sample]] = Signal()
        self._has_told_of_memory = False

    @property
    def used(self) -> Resources:
        self._used = self._used or to_resources(self.load.host)
        return self._used

    async def measure(self) -> None:
        running = self._list_running()
        sample = await self._meter.read(running)
        before = self.load.containers
        containers = {key: _smoothed(before.get(key, {}), usage) for key, usage in sample.containers.items()}
        self._tell_of_missing_memory(sample, running)
        self.sample, self.running = sample, running
        self.load, self._used = Sample(_smoothed(self.load.host, sample.host), containers), None
        self.sampled.emit(sample)

    async def run(self) -> None:
        while True:
            await sleep(self._interval_s)
            await self.measure()

    def _tell_of_missing_memory(self, sample: Sample, running: Mapping[Subject, RunningContainer]) -> None:
        """Once is just a container that ended while it was being measured."""
        for subject, usage in () if self._has_told_of_memory else sample.containers.items():
            last = self.sample.containers.get(subject)
            is_lasting = (
                last is not None
                and "memory" not in last
                and self.running[subject].pid == running[subject].pid
            )
            if is_lasting and "memory" not in usage:
                self._has_told_of_memory = True
                message = f"the memory of {subject} is unknown; `fogorch doctor` on this node says why"
                self._events.record("unmeasured", message, subject.stack)
                return


def _smoothed(old: Usage, new: Usage) -> Usage:
    """A rate rises from 0, and keeps its value through a reading that lacks it."""
    load = dict(old)
    for metric, amount in new.items():
        before = amount if metric in _AMOUNTS else load.get(metric, 0)
        load[metric] = before + _SMOOTHING * (amount - before)
    return load
