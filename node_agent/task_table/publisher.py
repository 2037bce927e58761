"""Publishes this node's one numbered list of tasks, and its taints and reservation with it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fogorch.records.taints import Taint
from fogorch.records.tasks import Delay, TaskList
from fogorch.security.signing import Verified
from fogorch.spec.resources import Resources
from node_agent.clock import Wakeup, rest
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.table import TaskTable


@dataclass(eq=False, repr=False)
class StatusPublisher:
    """The list's number need not be stored: a node that hears of a higher one publishes above it."""

    _me: str
    _timing: Timing
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _table: TaskTable
    _taints: Callable[[], tuple[Taint, ...]]
    _reserved: Callable[[], Resources]

    def __post_init__(self) -> None:
        self._delays: dict[tuple[str, bool], list[Delay]] = {}
        self._outdated = Wakeup()
        self._outdated.set()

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
        tasks = self._table.tasks()
        delays = tuple(delay for _, delays in sorted(self._delays.items()) for delay in delays)
        last = self._records.instances.zone_tasks.lists.get(self._me)
        if self._buffer.has_gaps:  # It may have tasks that it does not know of, so its last list stands.
            return last or self._records.sign(TaskList(self._me, 0))
        number = last.record.number if last else 0
        current = TaskList(self._me, number, tasks, delays, self._taints(), self._reserved())
        if not last or last.record != current:
            last = self._records.sign(replace(current, number=current.number + 1))
            self._records.add(last)
        return last

    async def run(self) -> None:
        while True:
            self.publish()
            await rest(self._timing.gossip_interval_s)
            await self._outdated.wait()

    def on_task_list(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        if new.record.node == self._me:
            self.touch()
