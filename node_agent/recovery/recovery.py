"""Takes a node's tasks back after it has lost some or all of its state.

Promise: no container and no data is removed because something was forgotten. While its write buffer has gaps,
the node starts only containers that it has, and does not bid, publish, steward, bind, vote or hand data over.
The gaps close once it has caught up with every member that is present, if that makes a majority. If it does
not, any one of them will do after an absence has passed. A node that reaches none of its peers waits.

A container of a stack that nobody knows is left as it is, until a request names that stack. One whose version
nobody knows is due to be replaced, and goes like any outdated container if its successor does not fit here.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random

from fogorch.records.requests import Request
from fogorch.records.tasks import Slot, Task
from fogorch.security.signing import Verified
from node_agent.clock import Clock, sleep
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.membership.members import Membership
from node_agent.recovery.restorer import TaskRestorer
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.volumes.manager import VolumeManager

_FANOUT = 4

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Recovery:
    _me: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _buffer: WriteBuffer
    _events: EventLog
    _instances: Instances
    _membership: Membership
    _publisher: StatusPublisher
    _anti_entropy: AntiEntropy
    _engine: Engine
    _table: TaskTable
    _volumes: VolumeManager
    _restorer: TaskRestorer

    def __post_init__(self) -> None:
        self.tasks_restored: Signal[[]] = Signal()
        self._heard = {self._me}
        self._claimed: set[str] = set()
        """The stacks whose containers have been matched with tasks."""

    async def begin(self) -> None:
        """Looks for lost state. It must run before the supervisor's first pass."""
        buffer = self._buffer
        await self._engine.ping(self._timing.engine_grace_s)
        await self._engine.look()
        strays = [key for key in sorted(self._engine.survey.containers) if not self._table.of(key.stack)]
        if strays and not buffer.losses:
            buffer.note_loss(f"its state does not know the container {strays[0]}")
        if not buffer.losses:
            return
        message = f"{'; '.join(buffer.losses)}; {self._me} keeps its containers, and recovers from its peers"
        log.error("%s", message)
        self._events.record("state-damaged", message)
        for local in self._table:
            if local.task.stack not in self._instances:
                self._table.forget(local.task.slot)
        self._routines.keep(self._run)

    def spares(self, key: ContainerKey) -> bool:
        """Whether a container that no task wants may belong to one that this node has forgotten."""
        return bool(self._buffer.losses) and key.stack not in self._claimed

    def on_caught_up(self, node: str) -> None:
        if self._buffer.has_gaps:
            self._heard.add(node)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if self._buffer.losses and not self._buffer.has_gaps:
            self._claim_all()

    async def _run(self) -> None:
        if self._buffer.has_gaps:
            await self._catch_up()
            self._close_gaps()
        while not self._claim_all():
            await sleep(5 * self._timing.retry_s)
        self._buffer.forget_losses()

    async def _catch_up(self) -> None:
        members = self._membership.members
        patient_until = self._clock.now() + self._timing.absence_s
        while True:
            unheard = [node for node in self._membership.present if node not in self._heard]
            is_alone = len(self._heard) == 1
            if not unheard and not is_alone and 2 * len(self._heard) > len(members):
                return
            # A founder that knows nobody may have peers all the same. They will call it.
            if self._clock.now() >= patient_until and (not is_alone or len(members) == 1):
                return
            for node in self._rng.sample(unheard, min(_FANOUT, len(unheard))):
                self._anti_entropy.start(node)
            await sleep(self._timing.probe_interval_s / 2)

    def _close_gaps(self) -> None:
        held = list(self._table)
        own = self._instances.zone_tasks.lists.get(self._me)
        listed = {task.slot: task for task in (own.record.tasks if own else ())}
        awards = {Slot(s, a.group, a.replica): a for s in self._instances for a in self._table.slot_awards(s)}
        for local in held:
            self._table.forget(local.task.slot)
        self._claim(list(self._instances), listed, {local.task.slot: local for local in held})
        for slot in filter(self._table.get, awards):
            self._table.keep_slot_award(slot, awards[slot])
        for local in self._table:
            self._volumes.recall_storage(local)
        # A member that was not heard may know of an `rm --volumes` from before the data here was made.
        is_sure = self._heard >= self._membership.members.keys()
        self._volumes.reset_marks(list(filter(self._may_have_data, self._instances)), is_sure=is_sure)
        self._buffer.set_gaps(False)
        self._publisher.touch()
        self.tasks_restored.emit()
        message = f"{self._me} has {len(self._table)} tasks, after hearing from {len(self._heard) - 1} peers"
        if strays := [str(key) for key in self._unclaimed()]:
            message += f"; no request names {', '.join(strays)}, so deploy that again to take it over"
        self._events.record("recovered", message)

    def _claim_all(self) -> bool:
        """Returns whether every container is accounted for."""
        if stacks := sorted({key.stack for key in self._unclaimed() if key.stack in self._instances}):
            self._claim(stacks, {}, {})
            self.tasks_restored.emit()
        return not self._engine.failure and not self._unclaimed()

    def _unclaimed(self) -> list[ContainerKey]:
        return sorted(key for key in self._engine.survey.containers if key.stack not in self._claimed)

    def _claim(self, stacks: list[str], listed: Mapping[Slot, Task], held: Mapping[Slot, LocalTask]) -> None:
        if not self._engine.failure:
            self._claimed.update(stacks)
        for slot in self._restorer.restore([self._instances[stack] for stack in stacks], listed, held):
            message = f"{slot} is placed anew, since it would not fit beside the other tasks of {self._me}"
            self._events.record("not-recovered", message, slot.stack)

    def _may_have_data(self, stack: str) -> bool:
        bindings = (entry.record for entry in self._instances[stack].bindings.values())
        return bool(self._table.of(stack)) or any(self._me in (b.node, b.previous) for b in bindings)
