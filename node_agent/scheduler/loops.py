"""One coroutine for each instance that this node has to keep an eye on, in whichever zones it runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from fogorch.records.assignments import SlotAssignment
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.routines import Routines
from node_agent.scheduler.status_exchange import StatusExchange
from node_agent.scheduler.steward import Steward
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances, SignedInstance
from node_agent.store.records import RecordStore

_DAY_S = 86400
_FIRST_PAUSE, _LONGEST_PAUSE = 1 / 8, 10
"""In multiples of `Timing.retry_s`."""


@dataclass(slots=True)
class LoopState:
    """All of this can be found out again, so the next steward starts without it."""

    stack: str
    changed: Wakeup = field(default_factory=Wakeup)
    lost_at: dict[str, float] = field(default_factory=dict)
    """By zone: when it last counted as lost."""
    nodes: dict[str, tuple[float, str, str]] = field(default_factory=dict)
    """When each was looked for, with its zone and address if it was found."""
    retries: dict[str, dict[object, tuple[float, int]]] = field(default_factory=dict)
    """By group and batch: when to ask zones again, and how many bid requests in a row have failed."""
    standby_missed_at: float = math.inf
    """Since when the standby has been lost while another zone answers."""
    fled_at: dict[tuple[str, int], float] = field(default_factory=dict)
    """By group and replica: when it last left a zone that was lost."""


@dataclass(eq=False, repr=False)
class InstanceLoops(ABC):
    """The pauses between the turns of a loop grow while nothing changes."""

    _timing: Timing
    _clock: Clock
    _routines: Routines
    _instances: Instances
    _exchange: StatusExchange
    _events: EventLog
    _records: RecordStore
    _steward: Steward

    _longest_pause: ClassVar[float] = _LONGEST_PAUSE

    def __post_init__(self) -> None:
        self._zone = self._instances.zone
        self._open: dict[str, LoopState] = {}

    def review(self, stack: str) -> None:
        if stack in self._open:
            self._open[stack].changed.set()
        elif stack in self._instances and self._is_needed(self._instances[stack]):
            loop = self._open[stack] = LoopState(stack)
            self._routines.keep(lambda: self._run(loop))

    @abstractmethod
    def _is_needed(self, instance: SignedInstance) -> bool: ...

    @abstractmethod
    async def _reconcile(self, loop: LoopState) -> bool:
        """One turn. Returns whether anything changed."""

    async def _poll_zones(self, loop: LoopState, zones: Iterable[str]) -> tuple[list[str], list[str]]:
        """Returns the zones that have the newest records now, and those that have been silent too long."""
        zones = list(zones)
        self._exchange.view(loop.stack).keep_only(set(zones))
        current = await self._exchange.poll(loop.stack, zones)
        lost = sorted(self._exchange.view(loop.stack).lost)
        loop.lost_at |= dict.fromkeys(lost, self._clock.now())
        return current, lost

    def _close(self, stack: str) -> None:
        """What it has heard would be out of date by the time that this node leads the stack again."""
        self._exchange.forget(stack)

    def _has_just_returned(self, loop: LoopState, zone: str, graces: float) -> bool:
        return self._clock.now() - loop.lost_at.get(zone, -math.inf) < graces * self._timing.zone_grace_s

    def _fleeing(self, loop: LoopState, assigned: SlotAssignment) -> SlotAssignment:
        """A slot that flees twice in a day counts as moved, and so stays when its zone returns."""
        slot, now = (assigned.group, assigned.replica), self._clock.now()
        is_again = now - loop.fled_at.get(slot, -math.inf) < _DAY_S
        return replace(assigned, moves=1) if is_again else assigned

    def _note_flight(self, loop: LoopState, slots: Iterable[SlotAssignment]) -> None:
        loop.fled_at |= dict.fromkeys(((each.group, each.replica) for each in slots), self._clock.now())

    async def _run(self, loop: LoopState) -> None:
        pause = _FIRST_PAUSE
        while self._is_needed(self._instances[loop.stack]):
            loop.changed.clear()
            is_busy = await self._reconcile(loop)
            pause = _FIRST_PAUSE if is_busy or loop.changed.is_set else min(2 * pause, self._longest_pause)
            if not is_busy:
                await sleep(_FIRST_PAUSE * self._timing.retry_s)
                # With no zone to keep in touch with, work that waits is offered at the steward's pace.
                view = self._exchange.view(loop.stack)
                is_idle = pause == _LONGEST_PAUSE and not (view.statuses or view.silent_since)
                patience_s = self._steward.patience_s(loop.stack) if is_idle else 0
                await loop.changed.wait_for(max(pause * self._timing.retry_s, patience_s))
        del self._open[loop.stack]
        self._close(loop.stack)
