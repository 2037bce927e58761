"""Cool-downs and budgets, which a restart of the agent cannot cut short."""

from dataclasses import dataclass

from node_agent.clock import Clock
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer


@dataclass(frozen=True, slots=True)
class CoolDown:
    duration_s: float


COOL_DOWNS = Table("restraints", CoolDown)


@dataclass(eq=False, repr=False)
class CoolDowns:
    """No clock can be trusted across a restart, so those that were in force start over."""

    _clock: Clock
    _buffer: WriteBuffer

    def __post_init__(self) -> None:
        now = self._clock.now()
        self._until = {key: now + kept.duration_s for key, kept in self._buffer.load(COOL_DOWNS).items()}

    def holds(self, key: str) -> bool:
        return key in self._until and self._clock.now() < self._until[key]

    def take(self, key: str, duration_s: float) -> bool:
        """Starts the cool-down and returns True, unless it is in force already."""
        if self.holds(key):
            return False
        self._until[key] = self._clock.now() + duration_s
        self._buffer.put(COOL_DOWNS, key, CoolDown(duration_s))
        return True

    def lift(self, key: str) -> None:
        if self._until.pop(key, None) is not None:
            self._buffer.put(COOL_DOWNS, key, None, lazy=True)

    def expire(self, *_: object) -> None:
        for key in [key for key in self._until if not self.holds(key)]:
            self.lift(key)
