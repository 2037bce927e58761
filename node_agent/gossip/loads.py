"""Gossip about load. It rides on a few probes, within a fixed budget, and is never stored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from fogorch.records.members import Load
from fogorch.spec.resources import Resources
from node_agent.clock import Clock
from node_agent.membership.members import Membership

_PER_MESSAGE = 4


@dataclass(eq=False, repr=False)
class Loads:
    _me: str
    _clock: Clock
    _membership: Membership
    _own: Callable[[], Resources]

    def __post_init__(self) -> None:
        self._heard: dict[str, tuple[float, Resources]] = {}

    def of(self, node: str) -> Resources | None:
        if node == self._me:
            return self._own()
        return self._heard[node][1] if node in self._heard else None

    def to_tell(self) -> tuple[Load, ...]:
        now = self._clock.now()
        others = [(node, *self._heard.pop(node)) for node in list(islice(self._heard, _PER_MESSAGE - 1))]
        members = self._membership.members
        self._heard |= {node: (at, used) for node, at, used in others if node in members}  # They take turns.
        return (Load(self._me, self._own()), *[Load(node, used, now - at) for node, at, used in others])

    def hear(self, loads: Iterable[Load]) -> None:
        now = self._clock.now()
        for load in loads:
            measured_at = now - max(0.0, load.age_s)
            is_fresher = load.node not in self._heard or measured_at > self._heard[load.node][0]
            if is_fresher and load.node != self._me and load.node in self._membership.members:
                self._heard[load.node] = (measured_at, load.used)
