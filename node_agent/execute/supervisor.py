"""Makes the engine's containers match this node's tasks. It needs no other node for that.

Each pass compares what is wanted with the last survey and begins at most one action for each container.
Nothing depends on having seen an event, so a restart of the agent or the engine is just another pass.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from fogorch.core.errors import EngineError, StoreError
from fogorch.core.stack import Dependency
from fogorch.core.tasks import FINAL, ServiceStatus, State
from node_agent.clock import Wakeup
from node_agent.cluster.knowledge import Knowledge
from node_agent.execute.engine import Engine
from node_agent.execute.holdings import Holding, Holdings
from node_agent.execute.launches import keys_of, launches_of
from node_agent.execute.lifecycle import Run
from node_agent.execute.runtime import ContainerKey, Launch
from node_agent.execute.volumes import prepare_volumes
from node_agent.monitor.samples import Subject
from node_agent.plan.territory import Territory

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
    def __init__(self, knowledge: Knowledge, engine: Engine, holdings: Holdings) -> None:
        self.on_hopeless: list[Callable[[Holding, str], None]] = []
        self.on_out_of_memory: list[Callable[[Subject], None]] = []
        self._k = knowledge
        self._engine = engine
        self._holdings = holdings
        self._wanted: dict[ContainerKey, _Wanted] = {}
        self._busy: set[ContainerKey] = set()
        self._pulls: dict[ContainerKey, asyncio.Task[None]] = {}
        self._wakeup = Wakeup()
        self._is_replanned = self._is_surveyed = False
        self._next_pass_at = 0.0
        holdings.on_change.append(self._replan)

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
            await self._k.clock.sleep(_BETWEEN_PASSES_S)

    def restart(self, key: ContainerKey, why: str) -> str:
        """Returns the reason if it cannot be done now."""
        wanted = self._wanted.get(key)
        if not wanted or key in self._busy or wanted.run.state is not State.RUNNING:
            return "it is starting or stopping"

        async def stop() -> None:
            await self._engine.runtime.stop(key)
            wanted.run.interrupted(why, self._k.clock.now())

        self._k.events.record("restarting", f"{_label(key)}: {why}", key.stack)
        self._act(key, None, stop)
        return ""

    def resurvey(self) -> None:
        self._is_surveyed = False
        self._wakeup.set()

    def _replan(self) -> None:
        self._is_replanned = False
        self._wakeup.set()

    def _plan(self) -> None:
        self._is_replanned = True
        before, self._wanted = self._wanted, {}
        for holding in self._holdings:
            if not holding.task.stopping:
                for launch in launches_of(self._k.me, holding.task.slot, holding.group):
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
        for key, pull in self._pulls.items():
            if key not in self._wanted or self._wanted[key].run is not before[key].run:
                pull.cancel()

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
            for key in leftovers:
                if key not in unsettled:
                    self._act(key, None, partial(self._remove, key))
            crowded = {(key.stack, key.replica) for key in leftovers}
            for key, wanted in self._wanted.items():
                if key not in unsettled:
                    self._observe(wanted)
            for key, wanted in self._wanted.items():
                if key not in unsettled:
                    self._advance(wanted, is_crowded=(key.stack, key.replica) in crowded)
            for holding in self._holdings:
                if holding.task.stopping and (holding.task.stack, holding.task.replica) not in crowded:
                    self._holdings.forget(holding.task.slot)
        for holding in self._holdings:
            if not holding.task.stopping:
                self._report(holding)

    def _observe(self, wanted: _Wanted) -> None:
        run, key, now = wanted.run, wanted.launch.key, self._k.clock.now()
        container = self._engine.survey.containers.get(key)
        if run.state in FINAL or (container and container.revision != run.revision):
            return
        if container and container.running:
            run.started(now)
            return
        if container and container.exit_code is not None and not run.has_started and not run.failed_starts:
            run.started(now)  # It ran and ended while no agent was looking.
        if run.up_since is not None:
            run.ended(wanted.launch.service, container, now)
            self._k.events.record("exited", f"{_label(key)}: {run.detail}", key.stack)
            for listener in self.on_out_of_memory if container and container.oom_killed else ():
                listener(Subject(*key, run.revision))

    def _advance(self, wanted: _Wanted, *, is_crowded: bool) -> None:
        run, launch, survey = wanted.run, wanted.launch, self._engine.survey
        container = survey.containers.get(launch.key)
        is_made = container is not None and container.revision == launch.revision
        if run.state in (State.RUNNING, *FINAL):
            return
        if self._k.clock.now() < run.not_before:
            self._next_pass_at = min(self._next_pass_at, run.not_before)
        elif not is_made and not self._engine.runtime.has_image(survey, launch.service.image):
            self._pulls[launch.key] = self._act(launch.key, run, partial(self._pull, wanted))
        elif container and not is_made:
            self._act(launch.key, run, partial(self._remove, launch.key, for_update=True))
        elif is_crowded and not is_made:
            # What is on its way out may hold the same port, name or volume.
            run.detail = "waits for an old container to stop"
        elif awaited := [
            d.service for d in launch.service.depends_on if not self._is_met(wanted, d, is_made)
        ]:
            run.detail = f"waits for {', '.join(awaited)}"
            self._next_pass_at = min(self._next_pass_at, self._k.clock.now() + _RECHECK_S)
        else:
            self._act(launch.key, run, partial(self._start, wanted))

    def _is_met(self, wanted: _Wanted, dependency: Dependency, is_made: bool) -> bool:
        stack = wanted.launch.key.stack
        beside = self._wanted.get(wanted.launch.key._replace(service=dependency.service))
        if beside and beside.holding.task.slot == wanted.holding.task.slot:
            return beside.run.state is State.DONE if dependency.completed else beside.run.has_started
        request = self._k.ledger.requests.get(stack)
        group = request and request.record.stack.group_of(dependency.service)
        if is_made or not request or not group or not group.replicas:
            return True  # A node that reboots offline starts what it has, without waiting for other nodes.
        for progress in Territory(self._k.ledger, request.record).allotment.progress:
            is_it = (progress.service, progress.revision) == (dependency.service, group.revision)
            if is_it and (progress.is_done or not dependency.completed):
                return True
        enough = (State.DONE,) if dependency.completed else (State.RUNNING, State.RESTARTING, *FINAL)
        tasks = (task for tasks in self._k.ledger.tasks_of(stack).values() for task in tasks)
        statuses = (status for task in tasks if task.revision == group.revision for status in task.services)
        return any(status.service == dependency.service and status.state in enough for status in statuses)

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
            ports, detail = container.ports if container else (), run.detail
            if detail and container and container.running and container.revision != run.revision:
                detail += "; the old container still runs"
            statuses.append(ServiceStatus(key.service, run.state, detail, run.restarts, ports))
            if run.is_hopeless:
                trouble = f"cannot start {key.service}"
        self._holdings.report(slot, tuple(statuses))
        self._holdings.complain(slot, "start", trouble)

    def _act(
        self, key: ContainerKey, run: Run | None, action: Callable[[], Awaitable[None]]
    ) -> asyncio.Task[None]:
        async def attempt() -> None:
            try:
                await action()
            except (EngineError, StoreError) as error:
                if run:
                    self._failed(key, run, str(error))
                else:
                    self._k.events.record("stop-failed", f"{_label(key)}: {error}", key.stack)
                    await self._k.clock.sleep(self._k.timing.engine_grace_s / 10)

        def finished(_: object) -> None:
            self._busy.discard(key)
            self._pulls.pop(key, None)
            self.resurvey()

        self._busy.add(key)
        task = self._k.routines.spawn(attempt())
        task.add_done_callback(finished)
        return task

    def _failed(self, key: ContainerKey, run: Run, error: str) -> None:
        if not run.failed_starts:
            self._k.events.record("start-failed", f"{_label(key)}: {error}", key.stack)
        run.could_not_start(error, self._k.clock.now())
        if run.is_hopeless and key in self._wanted and self._wanted[key].run is run:
            for listener in self.on_hopeless:
                listener(self._wanted[key].holding, run.detail)

    async def _pull(self, wanted: _Wanted) -> None:
        image, told_at = wanted.launch.service.image, self._k.clock.now()

        def progress(text: str) -> None:
            nonlocal told_at
            if self._k.clock.now() - told_at >= _PROGRESS_EVERY_S:
                told_at, wanted.run.detail = self._k.clock.now(), f"pulling {image}: {text}"
                self._wakeup.set()

        if not wanted.run.failed_starts:
            wanted.run.detail = f"pulling {image}"
            self._wakeup.set()
        await self._engine.runtime.pull(image, progress)

    async def _start(self, wanted: _Wanted) -> None:
        key = wanted.launch.key
        await self._k.journal.try_flush()
        await prepare_volumes(self._k, self._engine, wanted.holding)
        holding = self._holdings.get(wanted.holding.task.slot)
        if holding and not holding.task.stopping and holding.group == wanted.holding.group:
            await self._engine.runtime.start(wanted.launch)
            wanted.run.started(self._k.clock.now())
            self._k.events.record("started", _label(key), key.stack)

    async def _remove(self, key: ContainerKey, *, for_update: bool = False) -> None:
        # Were the reason lost in a crash, the container would come back. But a full disk must not keep it.
        await self._k.journal.try_flush()
        await self._engine.runtime.remove(key, for_update=for_update)


def _label(key: ContainerKey) -> str:
    return f"{key.stack}/{key.service}/{key.replica}"
