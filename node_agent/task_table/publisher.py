"""Publishes this node's one numbered list of tasks, and its taints and reservation with it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from fogorch.records.taints import Taint
from fogorch.records.tasks import Delay, Task, TaskList
from fogorch.security.signing import Verified
from fogorch.spec.resources import Resources
from node_agent.clock import Clock, Wakeup
from node_agent.store.event_log import EventLog
from node_agent.store.records import RecordStore


class StatusPublisher:
    """The number need not be durable. If a higher one of its own turns up, this node publishes above it."""

    def __init__(
        self, me: str, clock: Clock, store: RecordStore, events: EventLog, interval_s: float
    ) -> None:
        self.tasks: Callable[[], Iterable[Task]] = tuple
        self.taints: Callable[[], Iterable[Taint]] = tuple
        self.reserved: Callable[[], Resources] = Resources
        self.is_held: Callable[[], bool] = bool
        """Whether this node may have tasks that it does not know of. Its last list then stands."""
        self._me = me
        self._clock = clock
        self._records = store
        self._events = events
        self._interval_s = interval_s
        self._delays: dict[tuple[str, bool], list[Delay]] = {}
        self._outdated = Wakeup()
        store.watch(TaskList, self._notice)

    def touch(self) -> None:
        self._outdated.set()

    def set_delays(self, stack: str, delays: list[Delay], *, local: bool) -> None:
        """Replaces the reasons why this stack's slots wait."""
        before = self._delays.pop((stack, local), [])
        if delays:
            self._delays[stack, local] = delays
        if delays != before:
            self.touch()
        for delay in delays:
            if delay not in before:
                self._events.record("waiting", f"{stack}/{delay.group} is waiting: {delay.reason}", stack)

    def publish(self) -> Verified[TaskList]:
        """Returns the list as it is at this moment."""
        tasks = tuple(self.tasks())
        delays = tuple(delay for _, delays in sorted(self._delays.items()) for delay in delays)
        last = self._records.task_lists.get(self._me)
        if self.is_held():
            return last or self._records.sign(TaskList(self._me, 0))
        number = last.record.number if last else 0
        current = TaskList(self._me, number, tasks, delays, tuple(self.taints()), self.reserved())
        if not last or last.record != current:
            last = self._records.sign(replace(current, number=current.number + 1))
            self._records.add(last)
        return last

    async def run(self) -> None:
        while True:
            self.publish()
            await self._clock.rest(self._interval_s)
            await self._clock.wait(self._outdated)

    def _notice(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        if new.record.node == self._me:
            self.touch()
