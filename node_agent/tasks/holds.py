"""A container that must not be interrupted creates a file. Updates on its node then wait, for up to a day."""

from collections.abc import Callable
from dataclasses import dataclass

from fogorch.errors import EngineError
from fogorch.records.tasks import Slot
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey, Health
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.task_table.table import LocalTask, TaskTable

LONGEST_HOLD_S = 86400
_STORED_EVERY_S = 60


@dataclass(eq=False, repr=False)
class Holds:
    """The day is counted by a timer and stored, so neither a restart nor a wrong clock changes it."""

    _now: Callable[[], float]
    _events: EventLog
    _instances: Instances
    _engine: Engine
    _table: TaskTable

    def __post_init__(self) -> None:
        self._waits: dict[Slot, tuple[float, float]] = {}
        """When each was first and last seen waiting, since that was last added to its task."""
        self._unreadable: set[str] = set()

    async def holder(self, local: LocalTask) -> str:
        """The service that may keep the task's update waiting. It may be any of its stack on this node."""
        keys = [key for key in self._engine.survey.containers if key.stack == local.task.stack]
        holders = [key.service for key in sorted(keys) if await self._has_hold(key)]
        return holders[0] if holders and self._may_wait(local.task.slot) else ""

    async def spares(self, key: ContainerKey) -> bool:
        """Asked just before a container is removed, since a hold may begin at the last moment."""
        found, container = self._table.find(*key), self._engine.survey.containers.get(key)
        if not found or found[0].task.undone or not container or container.health is Health.UNHEALTHY:
            return False
        if is_spared := await self._has_hold(key) and self._may_wait(found[0].task.slot):
            self.note_wait(found[0].task.slot, key.service)
        return is_spared

    def note_wait(self, slot: Slot, holder: str) -> None:
        """Is called again and again while an update waits for nothing but a hold."""
        local, now = self._table.get(slot), self._now()
        first, last = self._waits.get(slot, (now, now))
        waited_s = 0 if now - last > _STORED_EVERY_S else now - first
        is_stored = waited_s >= _STORED_EVERY_S
        self._waits[slot] = (now if is_stored else now - waited_s, now)
        if local and is_stored:
            self._table.amend(slot, held_s=local.held_s + waited_s, lazy=True)
            if local.held_s + waited_s >= LONGEST_HOLD_S:
                message = f"{holder} has held the update of {slot} for a day, so that goes ahead"
                self._events.record("hold-expired", message, slot.stack)

    def _may_wait(self, slot: Slot) -> bool:
        local, request = self._table.get(slot), self._instances[slot.stack].request
        is_urgent = request.deleted or request.is_urgent(slot.group)
        return local is not None and local.held_s < LONGEST_HOLD_S and not is_urgent

    async def _has_hold(self, key: ContainerKey) -> bool:
        """A container that has failed its own trial holds nothing."""
        container, found = self._engine.survey.containers.get(key), self._table.find(*key)
        if not container or not container.running or (found and found[0].task.failure):
            return False
        try:
            return await self._engine.runtime.has_hold(container)
        except EngineError as error:
            if key.stack not in self._unreadable:
                self._unreadable.add(key.stack)
                self._events.record("setup", f"holds of {key.stack} have no effect: {error}", key.stack)
            return False
