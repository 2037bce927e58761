"""Makes the engine's containers match this node's tasks. It needs no other node for that.

Each pass compares what is wanted with the last survey and begins at most one action for each container.
Nothing depends on having seen an event, so a restart of the agent or the engine is just another pass.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from fogorch.errors import FogorchError, StoreError
from fogorch.records.requests import Request
from fogorch.records.tasks import FINAL, State
from fogorch.rpc.messages import News, Query
from fogorch.security.signing import Verified
from node_agent.clock import Clock, Wakeup, rest, sleep
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey, Launch
from node_agent.runtime.launches import keys_of
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.store.tables import StoredNumber, Table
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.conflicts import is_in_the_way
from node_agent.tasks.dependencies import Dependencies, Readiness
from node_agent.tasks.lifecycle import Run
from node_agent.tasks.observer import Observer, WantedContainer
from node_agent.tasks.starter import PROGRESS_EVERY_S, Starter, SupplyStep
from node_agent.tasks.stop_order import StopOrder
from node_agent.volumes.checks import LostDataError
from node_agent.volumes.manager import VolumeManager

BOOTS = Table("boots", StoredNumber)
"""The engine's boot number when the stored tasks last ran."""

_RESURVEY_S = 60.0
_RECHECK_S = 0.5
_BETWEEN_PASSES_S = 0.02


@dataclass(eq=False, repr=False)
class Supervisor:
    _me: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _buffer: WriteBuffer
    _events: EventLog
    _publisher: StatusPublisher
    _engine: Engine
    _table: TaskTable
    _starter: Starter
    _volumes: VolumeManager
    _dependencies: Dependencies
    _stop_order: StopOrder
    _observer: Observer
    _is_spared: Callable[[ContainerKey], bool]

    def __post_init__(self) -> None:
        self.gave_up: Signal[[LocalTask, str]] = Signal()
        self._boot = next((mark.number for mark in self._buffer.load(BOOTS).values()), None)
        self._wanted: dict[ContainerKey, WantedContainer] = {}
        self._busy: set[ContainerKey] = set()
        self._waits: dict[ContainerKey, asyncio.Task[None]] = {}
        """Image pulls and lease requests, which are cancelled when their container is no longer wanted."""
        self._wakeup = Wakeup()
        self._is_replanned = self._is_surveyed = False
        self._next_pass_at = 0.0
        self._survey_waiters: list[Wakeup] = []

    async def adopt(self) -> None:
        """The first pass, which finds what survived since the agent last ran."""
        self._plan()
        for local in self._table:
            for key, status in zip(keys_of(local.task.slot, local.group), local.task.services, strict=True):
                if key in self._wanted:
                    self._observer.resume(self._wanted[key], status, self._boot)
        await self._pass()

    async def run(self) -> None:
        while True:
            await self._wakeup.wait(until=self._next_pass_at)
            self._is_surveyed &= self._clock.now() < self._next_pass_at
            await self._pass()
            await rest(_BETWEEN_PASSES_S)

    def restart(self, key: ContainerKey, why: str) -> str:
        """Returns the reason if it cannot be done now."""
        wanted = self._wanted.get(key)
        if not wanted or key in self._busy or wanted.run.state is not State.RUNNING:
            return "it is starting or stopping"

        async def stop() -> None:
            # Stored first, or the next agent would take this for somebody's `docker stop`.
            await self._buffer.try_flush()
            await self._starter.stop(key)

        self._events.record("restarting", f"{key}: {why}", key.stack)
        wanted.run.interrupted(why, self._clock.now(), expects_stop=True)
        if (local := self._table.get(wanted.local.task.slot)) and self._is_replanned:
            self._report(local)
        self._act(key, None, stop)
        return ""

    def resurvey(self) -> None:
        self._is_surveyed = False
        self._wakeup.set()

    async def on_survey_tasks(self, caller: str, query: Query) -> News:
        """A deploy may follow at once on a build of an image that is run by its name."""
        groups = (local.group for local in self._table.of(query.stack))
        if any(service.image and not service.pin for group in groups for service in group.services):
            self._survey_waiters.append(passed := Wakeup())
            self._wakeup.set()
            await passed.wait_for(self._timing.call_timeout_s / 2)
        return News((self._publisher.publish().signed,))

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if new.record.earlier or new.record.purge or self._table.of(new.record.stack.name):
            self._wakeup.set()

    def replan(self, *_: object) -> None:
        self._is_replanned = False
        self._wakeup.set()

    def _plan(self) -> None:
        self._is_replanned = True
        before, self._wanted = self._wanted, {}
        for local in self._table:
            if not local.task.stopping:
                for launch in self._launches(local, before):
                    self._wanted[launch.key] = _carried_over(before.get(launch.key), local, launch)
        for key, wait in self._waits.items():
            if key not in self._wanted or self._wanted[key].run is not before[key].run:
                wait.cancel()

    def _launches(self, local: LocalTask, before: dict[ContainerKey, WantedContainer]) -> list[Launch]:
        """Reuses the known launches while the task keeps its spec, since they are costly to build."""
        keys = keys_of(local.task.slot, local.group)
        known = [old.launch for key in keys if (old := before.get(key)) and old.local.group is local.group]
        is_final = len(known) == len(keys) and not any(launch.service.was_plain for launch in known)
        return known if is_final else self._starter.launches(local)

    async def _pass(self) -> None:
        # What a survey says about a container that was being acted on may be out of date already.
        unsettled = set(self._busy)
        waiters, self._survey_waiters = self._survey_waiters, []
        if waiters or not self._is_surveyed:
            self._is_surveyed = True
            await self._engine.look(anew=bool(waiters))
        unsettled |= self._busy
        if not self._is_replanned:
            self._plan()
        self._next_pass_at = self._clock.now() + max(_RESURVEY_S, self._timing.refill_interval_s)
        if not self._engine.failure:
            self._reconcile(unsettled)
        for local in self._table:
            if not local.task.stopping:
                self._report(local)
        if self._wanted and not self._engine.failure and self._boot != self._engine.boot:
            self._boot = self._engine.boot
            self._buffer.put(BOOTS, self._me, StoredNumber(self._boot))
        for waiter in waiters:
            waiter.set()

    def _reconcile(self, unsettled: set[ContainerKey]) -> None:
        containers = self._engine.survey.containers
        leftovers = sorted(key for key in {*containers, *unsettled} if key not in self._wanted)
        leftovers = [key for key in leftovers if not self._is_spared(key)]
        needed = self._stop_order.needed(leftovers)
        held_back = self._stop_order.held_back(leftovers, needed)
        # Remove the containers that no task wants, dependants first.
        for key in leftovers:
            if key in held_back and key in containers and containers[key].running:
                self._pass_by(self._clock.now() + _RECHECK_S)
            elif key not in unsettled:
                self._act(key, None, partial(self._starter.remove, key))
        # Note what has happened to the wanted ones, and then take each a step towards running.
        settled = [wanted for key, wanted in self._wanted.items() if key not in unsettled]
        for wanted in settled:
            self._observer.observe(wanted)
            found = containers.get(wanted.key)
            if found and found.is_orphaned and found.revision == wanted.run.revision and not found.paused:
                self.restart(wanted.key, "a container that it shares with has started anew")
        crowded = {(key.stack, key.replica) for key in leftovers}
        departing = {key[:2] for key in leftovers}
        made = (wanted for key, wanted in self._wanted.items() if key in containers)
        outdated = [wanted for wanted in made if containers[wanted.key].revision != wanted.run.revision]
        for wanted in settled:
            key = wanted.key
            is_crowded = _data_key(key.stack) in unsettled or (key.stack, key.replica) in crowded
            is_crowded |= key[:2] in departing
            self._advance(wanted, outdated, unsettled, is_needed=key[:2] in needed, is_crowded=is_crowded)
        # Data is deleted, and a task is forgotten, only once its containers are gone.
        to_purge = self._volumes.to_purge
        for stack in (*to_purge, *self._volumes.copies):
            if all(key.stack != stack for key in (*leftovers, *self._wanted)):
                remove = self._volumes.purge if stack in to_purge else self._volumes.remove_copies
                self._act(_data_key(stack), None, partial(remove, stack))
        for local in (local for local in self._table if local.task.stopping):
            task = local.task
            if (task.stack, task.replica) not in crowded and task.stack not in to_purge:
                self._table.forget(task.slot)
            elif held_back:
                self._report_stopping(local, leftovers)

    def _advance(
        self,
        wanted: WantedContainer,
        outdated: list[WantedContainer],
        unsettled: set[ContainerKey],
        *,
        is_needed: bool,
        is_crowded: bool,
    ) -> None:
        run, launch, survey = wanted.run, wanted.launch, self._engine.survey
        container = survey.containers.get(launch.key)
        is_made = container is not None and container.revision == launch.revision
        if run.state in (State.RUNNING, State.STOPPED, *FINAL) or launch.key in self._busy:
            return
        if self._buffer.has_gaps and not is_made:  # The task may be older than the containers.
            run.detail = "its node is recovering its state"
        elif self._clock.now() < run.not_before:
            self._pass_by(run.not_before)
        elif not self._starter.is_supplied(launch, is_made=is_made):
            self._await(wanted, self._supply)
        elif awaited := (dependencies := self._dependencies_of(wanted, is_made=is_made))[Readiness.PENDING]:
            run.detail, run.waits_since = f"waits for {awaited}", run.waits_since or self._clock.now()
            self._pass_by(self._clock.now() + _RECHECK_S)
        elif container and not is_made and not is_needed:
            self._replace(wanted)
        elif not is_made and (container or is_crowded or self._make_way(launch, outdated, unsettled)):
            # What is on its way out may hold the same port, name or volume.
            run.detail = "waits for an old container to stop"
        elif self._starter.needs_lease(wanted.local, launch.key):
            self._await(wanted, self._acquire)
        else:
            if skipped := dependencies[Readiness.SKIPPED]:
                message = f"{launch.key} starts without {skipped}, which it does not require"
                self._events.record("dependency-skipped", message, launch.key.stack)
            self._act(launch.key, run, partial(self._start, wanted))

    def _dependencies_of(self, wanted: WantedContainer, *, is_made: bool) -> dict[Readiness, str]:
        """Returns the names of the service's dependencies, by their readiness."""
        run, now = wanted.run, self._clock.now()
        container = self._engine.survey.containers.get(wanted.key)
        is_down = run.is_old_down or (not container and wanted.local.task.attempt > 1)
        judge = partial(
            self._dependencies.readiness,
            local=wanted.local,
            status_of=lambda key: self._wanted[key].run.status(key.service),
            has_run=is_made or run.has_started,
            is_down=is_down and not wanted.launch.service.is_job,
            waited_s=now - (run.waits_since or now),
        )
        found = [(each.service, judge(each)) for each in wanted.launch.service.depends_on]
        return {state: ", ".join(name for name, its in found if its is state) for state in Readiness}

    def _make_way(
        self, launch: Launch, outdated: list[WantedContainer], unsettled: set[ContainerKey]
    ) -> bool:
        """Removes the outdated containers that have what `launch` needs. Returns whether there are any.

        They would otherwise run until their successors can start, which may wait for this very launch.
        """
        containers = self._engine.survey.containers
        siblings = (other for other in outdated if other.key.stack == launch.key.stack)
        blocking = [o for o in siblings if is_in_the_way(containers[o.key], o.former, o.launch, launch)]
        for other in blocking:
            is_idle = other.key not in unsettled and other.key not in self._busy
            if is_idle and self._starter.is_supplied(other.launch, is_made=False):
                self._replace(other)
        return bool(blocking)

    def _replace(self, wanted: WantedContainer) -> None:
        self._act(wanted.key, wanted.run, partial(self._starter.remove, wanted.key, for_update=True))

    def _await(self, wanted: WantedContainer, need: Callable[[WantedContainer], Awaitable[None]]) -> None:
        self._waits[wanted.key] = self._act(wanted.key, wanted.run, partial(need, wanted), is_failure=False)

    def _pass_by(self, time: float) -> None:
        self._next_pass_at = min(self._next_pass_at, time)

    def _report(self, local: LocalTask) -> None:
        engine, slot = self._engine, local.task.slot
        statuses, trouble = [], ""
        for key, last in zip(keys_of(slot, local.group), local.task.services, strict=True):
            wanted = self._wanted[key]
            if not engine.failure or wanted.run.state in FINAL:
                self._pass_by(self._observer.judge(wanted, local))
                if wanted.run.has_given_up:
                    trouble = f"cannot start {key.service}"
            elif self._clock.now() >= (due := engine.failing_since + self._timing.engine_grace_s):
                trouble = engine.failure
            else:
                self._pass_by(due)
            statuses.append(self._observer.status(wanted, last))
        self._table.report(slot, tuple(statuses))
        self._table.set_trouble(slot, "start", trouble)

    def _report_stopping(self, local: LocalTask, leftovers: list[ContainerKey]) -> None:
        """Reports which services have stopped, since services on other nodes may be waiting for that."""
        pairs = zip(keys_of(local.task.slot, local.group), local.task.services, strict=True)
        statuses = (last if key in leftovers else replace(last, state=State.STOPPED) for key, last in pairs)
        self._table.report(local.task.slot, tuple(statuses))

    def _act(
        self,
        key: ContainerKey,
        run: Run | None,
        action: Callable[[], Awaitable[None]],
        *,
        is_failure: bool = True,
    ) -> asyncio.Task[None]:
        async def attempt() -> None:
            try:
                await action()
            except FogorchError as error:
                if not run:
                    self._events.record("stop-failed", f"{key}: {error}", key.stack)
                if not run or (is_failure and isinstance(error, StoreError)) or await self._engine.is_down():
                    await sleep(self._timing.engine_grace_s / 10)
                else:
                    self._failed(key, run, str(error), is_failure and not isinstance(error, LostDataError))

        def finished(_: object) -> None:
            self._busy.discard(key)
            self._waits.pop(key, None)
            self.resurvey()

        self._busy.add(key)
        task = self._routines.spawn(attempt())
        task.add_done_callback(finished)
        return task

    def _failed(self, key: ContainerKey, run: Run, error: str, is_failure: bool) -> None:
        if not run.failed_starts:
            self._events.record("start-failed", f"{key}: {error}", key.stack)
        run.could_not_start(error, self._clock.now(), is_failure=is_failure)
        if run.has_given_up and key in self._wanted and self._wanted[key].run is run:
            self.gave_up.emit(self._wanted[key].local, run.detail)

    async def _supply(self, wanted: WantedContainer) -> None:
        told_at = -math.inf

        def progress(made: SupplyStep) -> None:
            nonlocal told_at
            is_step = not made.detail
            if self._clock.now() - told_at >= PROGRESS_EVERY_S or is_step:
                told_at = self._clock.now()
                if not (is_step and wanted.run.failed_starts):
                    wanted.run.detail = str(made)
                    self._wakeup.set()

        await self._starter.supply(wanted.local, wanted.launch, progress)

    async def _acquire(self, wanted: WantedContainer) -> None:
        def tell(why: str) -> None:
            wanted.run.state, wanted.run.detail = State.STANDBY, why
            self._wakeup.set()

        await self._starter.acquire_lease(wanted.key, tell)

    async def _start(self, wanted: WantedContainer) -> None:
        if container := await self._starter.start(wanted.local, wanted.launch):
            wanted.run.expects_stop = False
            wanted.run.started(self._clock.now(), self._engine.boot, container.health)
            self._events.record("started", str(wanted.key), wanted.key.stack)


def _carried_over(old: WantedContainer | None, local: LocalTask, launch: Launch) -> WantedContainer:
    """Keeps the history of a container whose spec has not changed."""
    if not old:
        return WantedContainer(local, launch, Run(launch.revision))
    # A job that has ended runs again if its restart policy now says otherwise.
    runs_again = old.run.state in FINAL and old.launch.service.restart != launch.service.restart
    run = old.run if old.launch.revision == launch.revision and not runs_again else Run(launch.revision)
    former = old.launch if old.run.has_started else old.former
    return WantedContainer(local, launch, run, None if run.has_started else former)


def _data_key(stack: str) -> ContainerKey:
    """What counts as busy while the stack's data is being deleted."""
    return ContainerKey(stack, "", 0)
