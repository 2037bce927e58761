"""Cool-downs and budgets, which a restart of the agent cannot cut short."""

from dataclasses import dataclass

from node_agent.membership.knowledge import Knowledge
from node_agent.store.tables import Table


@dataclass(frozen=True, slots=True)
class CoolDown:
    duration_s: float


COOL_DOWNS = Table("restraints", CoolDown)


class CoolDowns:
    """No clock can be trusted across a restart, so those that were in force start over."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._k = knowledge
        now = knowledge.clock.now()
        self._until = {key: now + kept.duration_s for key, kept in knowledge.buffer.load(COOL_DOWNS).items()}

    def holds(self, key: str) -> bool:
        return key in self._until and self._k.clock.now() < self._until[key]

    def take(self, key: str, duration_s: float) -> bool:
        """Imposes it, unless it holds already."""
        if self.holds(key):
            return False
        self._until[key] = self._k.clock.now() + duration_s
        self._k.buffer.put(COOL_DOWNS, key, CoolDown(duration_s))
        return True

    def lift(self, key: str) -> None:
        if self._until.pop(key, None) is not None:
            self._k.buffer.put(COOL_DOWNS, key, None, lazy=True)

    def expire(self) -> None:
        for key in [key for key in self._until if not self.holds(key)]:
            self.lift(key)
