"""Makes the engine's containers match this node's tasks. It needs no other node for that.

Each pass compares what is wanted with the last survey and begins at most one action for each container.
Nothing depends on having seen an event, so a restart of the agent or the engine is just another pass.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from fogorch.core.errors import FogorchError
from fogorch.core.requests import Request
from fogorch.core.signing import Verified
from fogorch.core.stack import Dependency
from fogorch.core.tasks import FINAL, Probation, ServiceStatus, State
from node_agent.clock import Wakeup
from node_agent.cluster.knowledge import Knowledge
from node_agent.execute.data import Data
from node_agent.execute.dependencies import is_met_elsewhere, is_met_here
from node_agent.execute.engine import Engine
from node_agent.execute.fence import Fence
from node_agent.execute.holdings import Holding, Holdings
from node_agent.execute.launches import keys_of, launches_of
from node_agent.execute.lifecycle import Run
from node_agent.execute.runtime import ContainerKey, Launch
from node_agent.execute.starter import Starter
from node_agent.monitor.samples import Subject

_RESURVEY_S = 60.0
_RECHECK_S = 0.5
_BETWEEN_PASSES_S = 0.02
_PROGRESS_EVERY_S = 2.0


@dataclass(frozen=True, slots=True)
class _Wanted:
    holding: Holding
    launch: Launch
    run: Run


class Supervisor:
    def __init__(
        self,
        knowledge: Knowledge,
        engine: Engine,
        holdings: Holdings,
        starter: Starter,
        data: Data,
        fence: Fence,
    ) -> None:
        self.on_hopeless: list[Callable[[Holding, str], None]] = []
        self.on_out_of_memory: list[Callable[[Subject], None]] = []
        self.spares: Callable[[ContainerKey], bool] = lambda _: False
        """Whether a container that no task wants may belong to one that this node has forgotten."""
        self._k = knowledge
        self._engine = engine
        self._holdings = holdings
        self._starter = starter
        self._data = data
        self._fence = fence
        self._wanted: dict[ContainerKey, _Wanted] = {}
        self._busy: set[ContainerKey] = set()
        self._waits: dict[ContainerKey, asyncio.Task[None]] = {}
        """Pulls, and pleas for a lease. They are called off when their container is no longer wanted."""
        self._wakeup = Wakeup()
        self._is_replanned = self._is_surveyed = False
        self._next_pass_at = 0.0
        holdings.on_change.append(self._replan)
        fence.on_unguarded.append(self.restart)
        knowledge.ledger.watch(Request, self._on_request)

    async def adopt(self) -> None:
        """The first pass, which finds what survived since the agent last ran."""
        self._plan()
        for holding in self._holdings:
            for key, status in zip(
                keys_of(holding.task.slot, holding.group), holding.task.services, strict=True
            ):
                if key in self._wanted:
                    run = self._wanted[key].run
                    run.restarts = run.exits = status.restarts
                    if status.state in FINAL:
                        run.state, run.detail, run.has_started = status.state, status.detail, True
        await self._pass()

    async def run(self) -> None:
        while True:
            await self._k.clock.wait(self._wakeup, until=self._next_pass_at)
            self._is_surveyed &= self._k.clock.now() < self._next_pass_at
            await self._pass()
            await self._k.clock.rest(_BETWEEN_PASSES_S)

    def restart(self, key: ContainerKey, why: str) -> str:
        """Returns the reason if it cannot be done now."""
        wanted = self._wanted.get(key)
        if not wanted or key in self._busy or wanted.run.state is not State.RUNNING:
            return "it is starting or stopping"

        async def stop() -> None:
            await self._starter.stop(key)
            wanted.run.interrupted(why, self._k.clock.now())

        self._k.events.record("restarting", f"{key}: {why}", key.stack)
        self._act(key, None, stop)
        return ""

    def resurvey(self) -> None:
        self._is_surveyed = False
        self._wakeup.set()

    def _on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if new.record.earlier or new.record.purge:
            self._wakeup.set()

    def _replan(self) -> None:
        self._is_replanned = False
        self._wakeup.set()

    def _plan(self) -> None:
        self._is_replanned = True
        before, self._wanted = self._wanted, {}
        for holding in self._holdings:
            if not holding.task.stopping:
                for launch in self._launches(holding, before):
                    old = before.get(launch.key)
                    # A job that has ended runs again if its restart policy now says otherwise.
                    is_same = old and old.launch.revision == launch.revision
                    if (
                        old
                        and old.run.state in FINAL
                        and old.launch.service.restart != launch.service.restart
                    ):
                        is_same = False
                    run = old.run if old and is_same else Run(launch.revision)
                    self._wanted[launch.key] = _Wanted(holding, launch, run)
        for key, wait in self._waits.items():
            if key not in self._wanted or self._wanted[key].run is not before[key].run:
                wait.cancel()

    def _launches(self, holding: Holding, before: dict[ContainerKey, _Wanted]) -> list[Launch]:
        """They are costly to work out, and stay the same while the task keeps its shape."""
        keys = keys_of(holding.task.slot, holding.group)
        known = [
            old.launch for key in keys if (old := before.get(key)) and old.holding.group is holding.group
        ]
        return known if len(known) == len(keys) else launches_of(self._k.me, holding.task.slot, holding.group)

    async def _pass(self) -> None:
        # What a survey says about a container that was being acted on may be out of date already.
        unsettled = set(self._busy)
        if not self._is_surveyed:
            self._is_surveyed = True
            await self._engine.look()
        unsettled |= self._busy
        if not self._is_replanned:
            self._plan()
        self._next_pass_at = self._k.clock.now() + _RESURVEY_S
        if not self._engine.failure:
            containers = self._engine.survey.containers
            leftovers = sorted(key for key in {*containers, *unsettled} if key not in self._wanted)
            leftovers = [key for key in leftovers if not self.spares(key)]
            for key in leftovers:
                if key not in unsettled:
                    self._act(key, None, partial(self._starter.remove, key))
            crowded = {(key.stack, key.replica) for key in leftovers}
            for key, wanted in self._wanted.items():
                if key not in unsettled:
                    self._observe(wanted)
            for key, wanted in self._wanted.items():
                if key not in unsettled:
                    is_purging = _data_key(key.stack) in unsettled
                    self._advance(wanted, is_crowded=is_purging or (key.stack, key.replica) in crowded)
            doomed = self._data.doomed
            for stack in (*doomed, *self._data.copies):
                if all(key.stack != stack for key in (*leftovers, *self._wanted)):
                    remove = self._data.purge if stack in doomed else self._data.remove_copies
                    self._act(_data_key(stack), None, partial(remove, stack))
            for task in (holding.task for holding in self._holdings):
                if task.stopping and (task.stack, task.replica) not in crowded and task.stack not in doomed:
                    self._holdings.forget(task.slot)
        for holding in self._holdings:
            if not holding.task.stopping:
                self._report(holding)

    def _observe(self, wanted: _Wanted) -> None:
        run, key, now = wanted.run, wanted.launch.key, self._k.clock.now()
        container = self._engine.survey.containers.get(key)
        if container and container.running and wanted.holding.group.is_fenced:
            self._fence.adopt(key)
        if run.state in FINAL or (container and container.revision != run.revision):
            return
        if container and container.running:
            run.started(now, container.health)
            if container.adrift:
                self.restart(key, "a container that it shares with has started anew")
            return
        if container and container.exit_code is not None and not run.has_started and not run.failed_starts:
            run.started(now, None)  # It ran and ended while no agent was looking.
        if run.up_since is not None and wanted.holding.group.is_fenced and self._fence.has_lapsed(key):
            run.interrupted("its lease ended", now)
            self._k.events.record("fenced", f"{key} was stopped, because its lease ended", key.stack)
        elif run.up_since is not None:
            run.ended(wanted.launch.service, container, now)
            self._k.events.record("exited", f"{key}: {run.detail}", key.stack)
            for listener in self.on_out_of_memory if container and container.oom_killed else ():
                listener(Subject(*key, run.revision))

    def _advance(self, wanted: _Wanted, *, is_crowded: bool) -> None:
        run, launch, survey = wanted.run, wanted.launch, self._engine.survey
        container = survey.containers.get(launch.key)
        is_made = container is not None and container.revision == launch.revision
        if run.state in (State.RUNNING, *FINAL) or launch.key in self._busy:
            return
        if self._k.journal.has_gaps and not is_made:  # The task may be older than the containers.
            run.detail = "its node is recovering its state"
        elif self._k.clock.now() < run.not_before:
            self._next_pass_at = min(self._next_pass_at, run.not_before)
        elif not self._starter.is_supplied(launch, is_made=is_made):
            self._waits[launch.key] = self._act(
                launch.key, run, partial(self._supply, wanted), is_trial=False
            )
        elif awaited := [
            d.service for d in launch.service.depends_on if not self._is_met(wanted, d, is_made)
        ]:
            run.detail = f"waits for {', '.join(awaited)}"
            self._next_pass_at = min(self._next_pass_at, self._k.clock.now() + _RECHECK_S)
        elif container and not is_made:
            self._act(launch.key, run, partial(self._starter.remove, launch.key, for_update=True))
        elif is_crowded and not is_made:
            # What is on its way out may hold the same port, name or volume.
            run.detail = "waits for an old container to stop"
        elif wanted.holding.group.is_fenced and not self._fence.is_fresh(launch.key):
            self._waits[launch.key] = self._act(
                launch.key, run, partial(self._acquire, wanted), is_trial=False
            )
        else:
            self._act(launch.key, run, partial(self._start, wanted))

    def _is_met(self, wanted: _Wanted, dependency: Dependency, is_made: bool) -> bool:
        beside = self._wanted.get(wanted.launch.key._replace(service=dependency.service))
        if beside and beside.holding.task.slot == wanted.holding.task.slot:
            return is_met_here(dependency, beside.run)
        # A node that reboots offline starts what it has, without waiting for other nodes.
        return is_made or is_met_elsewhere(dependency, self._k.ledger, wanted.launch.key.stack)

    def _report(self, holding: Holding) -> None:
        k, engine, slot = self._k, self._engine, holding.task.slot
        statuses, trouble = [], ""
        for key in keys_of(slot, holding.group):
            run, container = self._wanted[key].run, engine.survey.containers.get(key)
            if engine.failure and run.state not in FINAL:
                statuses.append(ServiceStatus(key.service, State.UNKNOWN, engine.failure, run.restarts))
                if k.clock.now() - engine.failing_since >= k.timing.engine_grace_s:
                    trouble = engine.failure
                continue
            ports, detail = container.ports if container else (), run.remark
            if detail and container and container.running and container.revision != run.revision:
                detail += "; the old container still runs"
            probation = self._judge(holding, run)
            statuses.append(ServiceStatus(key.service, run.shown, detail, run.restarts, ports, probation))
            if run.is_hopeless:
                trouble = f"cannot start {key.service}"
        self._holdings.report(slot, tuple(statuses))
        self._holdings.complain(slot, "start", trouble)

    def _judge(self, holding: Holding, run: Run) -> Probation:
        """A verdict is news for the whole zone, so none is given unless an update depends on it."""
        if self._k.ledger.requests[holding.task.stack].record.earlier_of(holding.group.name):
            monitor_s = holding.group.update.monitor_s
            if (
                run.judge(self._k.clock.now(), monitor_s) is not Probation.PASSED
                and run.sound_since is not None
            ):
                self._next_pass_at = min(self._next_pass_at, run.sound_since + monitor_s)
        return run.verdict

    def _act(
        self,
        key: ContainerKey,
        run: Run | None,
        action: Callable[[], Awaitable[None]],
        *,
        is_trial: bool = True,
    ) -> asyncio.Task[None]:
        async def attempt() -> None:
            try:
                await action()
            except FogorchError as error:
                if run:
                    self._failed(key, run, str(error), is_trial)
                else:
                    self._k.events.record("stop-failed", f"{key}: {error}", key.stack)
                    await self._k.clock.sleep(self._k.timing.engine_grace_s / 10)

        def finished(_: object) -> None:
            self._busy.discard(key)
            self._waits.pop(key, None)
            self.resurvey()

        self._busy.add(key)
        task = self._k.routines.spawn(attempt())
        task.add_done_callback(finished)
        return task

    def _failed(self, key: ContainerKey, run: Run, error: str, is_trial: bool) -> None:
        if not run.failed_starts:
            self._k.events.record("start-failed", f"{key}: {error}", key.stack)
        run.could_not_start(error, self._k.clock.now(), is_mishap=is_trial)
        if run.is_hopeless and key in self._wanted and self._wanted[key].run is run:
            for listener in self.on_hopeless:
                listener(self._wanted[key].holding, run.detail)

    async def _supply(self, wanted: _Wanted) -> None:
        told_at = -math.inf

        def progress(text: str) -> None:
            nonlocal told_at
            is_step = ": " not in text
            if self._k.clock.now() - told_at >= _PROGRESS_EVERY_S or is_step:
                told_at = self._k.clock.now()
                if not (is_step and wanted.run.failed_starts):
                    wanted.run.detail = text
                    self._wakeup.set()

        await self._starter.supply(wanted.holding, wanted.launch, progress)

    async def _acquire(self, wanted: _Wanted) -> None:
        def tell(why: str) -> None:
            wanted.run.state, wanted.run.detail = State.STANDBY, why
            self._wakeup.set()

        await self._fence.acquire(wanted.launch.key, tell)

    async def _start(self, wanted: _Wanted) -> None:
        if container := await self._starter.start(wanted.holding, wanted.launch):
            wanted.run.started(self._k.clock.now(), container.health)
            self._k.events.record("started", str(wanted.launch.key), wanted.launch.key.stack)


def _data_key(stack: str) -> ContainerKey:
    """What counts as busy while the stack's data is being deleted."""
    return ContainerKey(stack, "", 0)
