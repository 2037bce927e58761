"""Acts on how a new spec has fared on this node. That needs no other node.

A task whose update fails goes back at once to the spec that last worked here. Its host says so until the next
deploy, and keeps the last lines of the container that failed. Those may hold secrets, so they are never
published: a user reads them as any other log.
"""

from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from fogorch.errors import EngineError, NotFoundError
from fogorch.records.tasks import Failure, Slot
from fogorch.spec.stack import OnFailure
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey
from node_agent.runtime.launches import launches_of
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instance
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.holds import Holds

KEPT_LINES = 50
_KEPT_BYTES = 16 * 1024


@dataclass(frozen=True, slots=True)
class LastLines:
    revision: str
    counter: int
    data: bytes


LAST_LINES = Table("last_lines", LastLines)


@dataclass(eq=False, repr=False)
class Trials:
    _me: str
    _buffer: WriteBuffer
    _events: EventLog
    _engine: Engine
    _table: TaskTable
    _admission: Admission
    _holds: Holds

    def __post_init__(self) -> None:
        self._last_lines = StoredDict(self._buffer, LAST_LINES)

    def last_lines(self, key: ContainerKey) -> bytes:
        if str(key) not in self._last_lines:
            raise NotFoundError(f"{self._me} has no lines from a failed update of {key}")
        return self._last_lines[str(key)].data

    async def review(self, instance: Instance) -> bool:
        """Returns whether a task has yet to begin its change, or to go back since it cannot do so now."""
        for key in list(self._last_lines) if instance.request.deleted else ():
            if key.startswith(f"{instance.name}/"):
                del self._last_lines[key]
        for local in self._table.of(instance.name):
            if failure := local.task.failure:
                await self._keep_last_lines(instance, local, failure)
            elif self._has_yet_to_begin(local) and await self._holds.holder(local):
                self._give_turn_back(local.task.slot)
        running = (local for local in self._table.of(instance.name) if not local.task.stopping)
        concluded = [self._conclude(instance, local) for local in running]
        return not all(concluded) or any(map(self._has_yet_to_begin, self._table.of(instance.name)))

    def _has_yet_to_begin(self, local: LocalTask) -> bool:
        """Whether it has had its turn, and still runs as it did. It may be waiting for a dependency."""
        task, containers = local.task, self._engine.survey.containers
        if not local.fallback or task.stopping or not task.trials:
            return False
        launches = launches_of(self._me, task.slot, local.fallback)
        is_same = all((c := containers.get(each.key)) and c.revision == each.revision for each in launches)
        return is_same and all(status.is_old_serving for status in task.trials)

    def _give_turn_back(self, slot: Slot) -> None:
        """It then waits like any outdated task, and keeps no other host waiting."""
        if (local := self._table.get(slot)) and local.fallback and self._has_yet_to_begin(local):
            self._admission.admit(slot, local.task.attempt, local.fallback)

    def _conclude(self, instance: Instance, local: LocalTask) -> bool:
        task, failure = local.task, local.task.failure
        if failure and local.fallback and local.group.update.on_failure is OnFailure.ROLLBACK:
            return self._go_back(instance, local, failure)
        group, earlier = instance.stack.group(task.group), instance.request.earlier_of(task.group)
        is_current = group is not None and group.revision == task.revision
        if local.fallback and task.has_passed:
            self._table.amend(task.slot, fallback=None)
        if local.held_s and is_current and task.is_healthy:
            self._table.amend(task.slot, held_s=0)
        if is_current and earlier and not task.on_trial and instance.update_of(task.group).is_moving:
            # It has started in this spec, or come back to it.
            other = instance.signed_group(task.group) if earlier.revision == task.revision else earlier
            self._table.annotate(
                task.slot, on_trial=tuple(sorted(local.group.changed_since(other or earlier)))
            )
        return True

    def _go_back(self, instance: Instance, local: LocalTask, failure: Failure) -> bool:
        task, fallback = local.task, local.fallback
        assert fallback
        if any(
            instance.stack.group_of(s.name) not in (None, instance.stack.group(task.group))
            for s in fallback.services
        ):
            return True  # A later version has given one of its services to another group.
        if self._admission.admit(task.slot, task.attempt, fallback):
            return False
        now = self._table.get(task.slot)
        assert now
        undone = replace(failure, counter=instance.request.counter)
        self._table.amend(task.slot, task=replace(now.task, undone=undone))
        why = f"{failure.service} has failed in version {undone.counter}: {failure.reason}"
        self._events.record("went-back", f"{task.slot} goes back on {self._me}, since {why}", task.stack)
        return True

    async def _keep_last_lines(self, instance: Instance, local: LocalTask, failure: Failure) -> None:
        key = ContainerKey(instance.name, failure.service, local.task.replica)
        kept, data = self._last_lines.get(str(key)), b""
        if kept and kept.revision == failure.revision and kept.counter >= instance.request.last_deploy:
            return
        with suppress(EngineError):  # It may never have been made.
            async with aclosing(self._engine.runtime.logs(key, tail=KEPT_LINES, follow=False)) as outputs:
                async for output in outputs:
                    data = (data + output.data)[-_KEPT_BYTES:]
        self._last_lines[str(key)] = LastLines(failure.revision, instance.request.counter, data)
