"""Whether this node's own link keeps failing.

A node has been cut off if it missed at least half of its zone, and then heard that they had missed it too.
Peers that were really down have no such thing to tell, so their reboots never count against it.
"""

import math

from node_agent.settings import Timing
from node_agent.signals import Signal

_MEMORY, _STEADY_AFTER = 15, 2
"""In allowed absences: how long a cut is remembered, and how long a node is shunned after a further one."""
_RETURN_TAKES = 10
"""In probes. Only every fourth looks for a lost node."""
_CATCHING_UP_TAKES = 3
"""In probes."""
_PATIENCE = 2
"""In multiples of the longest cut that is remembered."""


class FlapDetector:
    def __init__(self, timing: Timing) -> None:
        self.flapped: Signal[[float]] = Signal()
        """This node is back from a cut that was not its first. With the time until it counts as steady."""
        self._timing = timing
        self._apart_since: float | None = None
        self._back_at = self._missed_at = -math.inf
        self._unconfirmed_s: float | None = None
        """The length of the silence that ended at `_back_at`, until it is known to have been a cut."""
        self._cuts: dict[float, float] = {}
        """Their lengths, by when they ended."""

    def note_silence(self, now: float) -> None:
        """At least half of the zone does not answer."""
        if self._apart_since is None:
            self._apart_since = now

    def note_return(self, now: float) -> None:
        if self._apart_since is not None:
            self._unconfirmed_s, self._apart_since, self._back_at = now - self._apart_since, None, now

    def note_missed(self, now: float) -> None:
        """Another node has suspected this one. That news may come just before the return, or just after."""
        self._missed_at = now
        self.note_return(now)
        if self._unconfirmed_s is not None and self.has_just_returned(now):
            earlier = self._recent(now)
            self._cuts, self._unconfirmed_s = {**earlier, now: self._unconfirmed_s}, None
            if earlier:
                self.flapped.emit(_STEADY_AFTER * self._timing.absence_s)

    def has_just_returned(self, now: float) -> bool:
        """The nodes that it took for lost come back to life one by one, and not all have yet."""
        return now < self._back_at + _RETURN_TAKES * self._timing.probe_interval_s

    def may_be_behind(self, now: float) -> bool:
        """Whether another node may have acted in its place, of which it has yet to hear."""
        is_catching_up = now < self._missed_at + _CATCHING_UP_TAKES * self._timing.probe_interval_s
        return is_catching_up or self.has_just_returned(now)

    def expects_return(self, now: float) -> bool:
        """Whether the present silence may well be one more cut like the last few."""
        since = now if self._apart_since is None else self._apart_since
        longest_s = max(self._recent(since).values(), default=0)
        return now - since < _PATIENCE * longest_s

    def _recent(self, now: float) -> dict[float, float]:
        return {
            end: length for end, length in self._cuts.items() if now - end < _MEMORY * self._timing.absence_s
        }
