"""What happened on this node, as users see it in `fogorch events`."""

import logging
from collections import Counter, deque

from fogorch.rpc.reports import Event
from fogorch.spec.usage import Anomaly
from node_agent.clock import Clock
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer

MAX_EVENTS = 1000
EVENTS = Table("events", Event)

_TROUBLE = frozenset(
    {
        *("exited", "restarting", "fenced", "stopped-by-hand", "dependency-skipped", "paused", "rolled-back"),
        *("anomaly", "held-back", "unmeasured", "estimate-raised", "tainted", "shedding", "staying"),
        *("old-data", "data-found", "files-kept", "superseded", "tokens-forgotten", "waiting", "setup"),
        *("oversized", "last-copy", "refuge", "trial", "new-level", "went-back", "hold-expired"),
    }
)
"""The kinds that are logged as warnings, beside those with these endings."""
_TROUBLE_ENDINGS = ("-failed", "-lost", "-damaged", "-clash")

log = logging.getLogger(__name__)


class EventLog:
    """A crash loses the latest events. Numbers then jump, so that a follower is not sent one twice."""

    def __init__(self, me: str, clock: Clock, buffer: WriteBuffer) -> None:
        self.counts: Counter[str] = Counter()
        """By kind, since the agent started."""
        self._me = me
        self._clock = clock
        self._buffer = buffer
        self._events = deque(sorted(buffer.load(EVENTS).values(), key=lambda e: e.number), maxlen=MAX_EVENTS)
        self._number = self._events[-1].number + 100 * MAX_EVENTS if self._events else 0

    def record(
        self,
        kind: str,
        message: str,
        stack: str = "",
        anomaly: Anomaly | None = None,
        *,
        is_routine: bool = False,
    ) -> Event:
        """`is_routine` is for the harmless case of a kind that means trouble, such as an exit with 0."""
        self._number += 1
        event = Event(self._clock.wall(), self._me, self._number, kind, stack, message, anomaly)
        self._events.append(event)
        lazy = bool(self.counts) and not anomaly
        self._buffer.put(EVENTS, str(event.number % MAX_EVENTS), event, lazy=lazy)
        self.counts[kind] += 1
        is_trouble = (kind in _TROUBLE or kind.endswith(_TROUBLE_ENDINGS)) and not is_routine
        level = logging.WARNING if is_trouble else logging.INFO
        log.log(level, "%s: %s", kind, message, extra={"node": self._me})
        return event

    def read(self, stack: str, after: int) -> tuple[Event, ...]:
        return tuple(event for event in self._events if event.number > after and stack in ("", event.stack))
