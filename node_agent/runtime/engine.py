"""What the container engine last looked like, and whether it answers."""

import logging
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from fogorch.errors import EngineError
from node_agent.clock import Clock, sleep
from node_agent.monitor.samples import RunningContainer, Subject
from node_agent.runtime.interface import ContainerKey, Runtime, Survey
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog

_RECONNECT_S = 1.0
_REST_PER_DISK_SCAN = 100

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Engine:
    _clock: Clock
    _events: EventLog
    runtime: Runtime

    def __post_init__(self) -> None:
        self.survey = Survey()
        self.failure = ""
        self.failing_since = 0.0
        self.surveyed: Signal[[]] = Signal()
        self._disk_bytes: Mapping[ContainerKey, int] = {}

    @property
    def boot(self) -> int:
        return zlib.crc32(self.survey.boot.encode())

    def running(self) -> dict[Subject, RunningContainer]:
        return {
            Subject(*key, c.revision): RunningContainer(c.name, c.pid, c.id, self._disk_bytes.get(key))
            for key, c in self.survey.containers.items()
            if c.running
        }

    async def scan_disks(self, interval_s: float) -> None:
        """A scan walks every file, so it takes a hundredth of the time at most."""
        clock = self._clock
        await sleep(interval_s / 5)
        while True:
            started_at = clock.now()
            with suppress(EngineError):
                self._disk_bytes = await self.runtime.disk_usage() if self.survey.containers else {}
            took_s = clock.now() - started_at
            await sleep(max(interval_s, _REST_PER_DISK_SCAN * took_s))

    async def look(self, *, anew: bool = False) -> None:
        try:
            self.survey = await self.runtime.survey(anew=anew)
        except EngineError as error:
            if not self.failure:
                self.failing_since = self._clock.now()
                self._events.record("engine-lost", str(error))
                log.warning("no container can run here for now; `fogorch doctor` says how to mend that")
            self.failure = str(error)
        else:
            if self.failure:
                self._events.record("engine-back", f"the {self.runtime.kind} runtime answers again")
            self.failure = ""
            self.surveyed.emit()

    async def watch(self, changed: Callable[[], None]) -> None:
        while True:
            try:
                await self.runtime.watch(changed)
            except EngineError:
                changed()
            await sleep(_RECONNECT_S)
