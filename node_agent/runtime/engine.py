"""What the container engine last looked like, and whether it answers.

Pulls, stops and even lists may rightly take minutes, so only a ping can tell a frozen engine from a slow one.
"""

import asyncio
import logging
import math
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
_PINGS_PER_GRACE = 15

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
        self._stalled_from = math.inf
        self._is_frozen = False
        self._looks: list[asyncio.Timeout] = []

    @property
    def is_stalled(self) -> bool:
        """Whether a ping is overdue. That is reason to take no new work, but not yet to give any up."""
        return self._clock.now() >= self._stalled_from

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
        """Returns without a survey if the engine is frozen, or as soon as it is found to be."""
        if self._is_frozen:
            return
        try:
            async with asyncio.timeout(None) as patience:
                self._looks.append(patience)
                try:
                    self.survey = await self.runtime.survey(anew=anew)
                finally:
                    self._looks.remove(patience)
        except TimeoutError:
            return
        except EngineError as error:
            self._fail(str(error), self._clock.now())
        else:
            if self.failure:
                self._events.record("engine-back", f"the {self.runtime.kind} runtime answers again")
            self.failure = ""
            self.surveyed.emit()

    async def is_down(self) -> bool:
        """Asks now. What has failed for want of an engine says nothing about an image or a container."""
        with suppress(EngineError):
            await self.runtime.ping()
            return False
        return True

    async def ping(self, grace_s: float) -> None:
        """An engine that leaves it unanswered for `grace_s` has failed. `watch` notices one that refuses."""
        asked_at, slack_s = self._clock.now(), grace_s / _PINGS_PER_GRACE
        self._stalled_from = min(self._stalled_from, asked_at + slack_s)
        try:
            with suppress(EngineError):
                async with asyncio.timeout(grace_s):
                    await self.runtime.ping()
        except TimeoutError:
            # If this process was stalled itself, the answer may be waiting unread.
            if not self._is_frozen and self._clock.now() < asked_at + grace_s + slack_s:
                self._is_frozen = True
                self._fail(f"the {self.runtime.kind} runtime has not answered for {grace_s:g} s", asked_at)
                for patience in self._looks:
                    patience.reschedule(0)
        else:
            self._is_frozen, self._stalled_from = False, math.inf

    async def keep_pinging(self, grace_s: float, changed: Callable[[], None]) -> None:
        while True:
            was_frozen = self._is_frozen
            if not self.is_stalled:
                await sleep(grace_s / _PINGS_PER_GRACE)
            await self.ping(grace_s)
            if self._is_frozen != was_frozen:
                changed()

    async def watch(self, changed: Callable[[], None]) -> None:
        while True:
            try:
                await self.runtime.watch(changed)
            except EngineError:
                changed()
            await sleep(_RECONNECT_S)

    def _fail(self, failure: str, since: float) -> None:
        if not self.failure:
            self.failing_since = since
            self._events.record("engine-lost", failure)
            log.warning("no container can run here for now; `fogorch doctor` says how to mend that")
        self.failure = failure
