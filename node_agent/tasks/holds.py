"""A container that must not be interrupted creates a file. Updates on its node then wait, for up to a day."""

from collections.abc import Callable
from dataclasses import dataclass

from fogorch.errors import EngineError
from fogorch.records.tasks import Slot
from node_agent.clock import sleep
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey, Health
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.task_table.table import LocalTask, TaskTable

LONGEST_HOLD_S = 86400
_STORED_EVERY_S = 60
_RECHECK_S = 1.0


@dataclass(eq=False, repr=False)
class Holds:
    """The day is counted by a timer and stored, so neither a restart nor a wrong clock changes it."""

    _now: Callable[[], float]
    _events: EventLog
    _instances: Instances
    _engine: Engine
    _table: TaskTable

    def __post_init__(self) -> None:
        self._held_since: dict[Slot, float] = {}
        """From when the wait has yet to be added to the task."""
        self._unreadable: set[str] = set()

    async def holder(self, local: LocalTask) -> str:
        """The service that keeps the task's update waiting. It may be any of its stack on this node."""
        keys = [key for key in self._engine.survey.containers if key.stack == local.task.stack]
        return await self._holder_among(keys, local.task.slot)

    async def wait_for_release(self, key: ContainerKey) -> None:
        """A hold may begin at the last moment, or while an update waits for what it depends on."""
        while found := self._table.find(*key):
            task, container = found[0].task, self._engine.survey.containers.get(key)
            has_failed = task.undone or not container or container.health is Health.UNHEALTHY
            if has_failed or not await self._holder_among([key], task.slot):
                return
            await sleep(_RECHECK_S)

    async def _holder_among(self, keys: list[ContainerKey], slot: Slot) -> str:
        holders = [key.service for key in sorted(keys) if await self._has_hold(key)]
        since, now = self._held_since.pop(slot, None), self._now()
        local, request = self._table.get(slot), self._instances[slot.stack].request
        if not holders or not local or local.held_s >= LONGEST_HOLD_S:
            return ""
        if request.deleted or request.is_urgent(slot.group):
            return ""
        if since is not None and now - since >= _STORED_EVERY_S:
            self._table.amend(slot, held_s=local.held_s + now - since, lazy=True)
            if local.held_s + now - since >= LONGEST_HOLD_S:
                message = f"{holders[0]} has held the update of {slot} for a day, so that goes ahead"
                self._events.record("hold-expired", message, slot.stack)
            since = None
        self._held_since[slot] = now if since is None else since
        return holders[0]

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
