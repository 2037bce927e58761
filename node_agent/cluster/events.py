"""What happened on this node, as users see it in `fogorch events`."""

import logging
from collections import deque

from fogorch.core.reports import Event
from node_agent.clock import Clock
from node_agent.cluster.journal import Journal
from node_agent.cluster.store import Table

MAX_EVENTS = 1000
EVENTS = Table("events", Event)

log = logging.getLogger(__name__)


class EventLog:
    def __init__(self, me: str, clock: Clock, journal: Journal) -> None:
        self._me = me
        self._clock = clock
        self._journal = journal
        self._events = deque(sorted(journal.load(EVENTS).values(), key=lambda e: e.number), maxlen=MAX_EVENTS)

    def record(self, kind: str, message: str, stack: str = "") -> None:
        number = self._events[-1].number + 1 if self._events else 0
        event = Event(self._clock.wall(), self._me, number, kind, stack, message)
        self._events.append(event)
        self._journal.put(EVENTS, str(number % MAX_EVENTS), event, lazy=True)
        log.info("%s: %s", kind, message, extra={"node": self._me})

    def read(self, stack: str) -> tuple[Event, ...]:
        return tuple(event for event in self._events if stack in ("", event.stack))
