"""Fetches the images and files of a new spec ahead of its turn, while the old containers run."""

import asyncio
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from fogorch.errors import FogorchError
from fogorch.spec.stack import Group
from node_agent.clock import sleep
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.launches import launches_of
from node_agent.signals import Signal
from node_agent.task_table.table import LocalTask
from node_agent.tasks.lifecycle import MAX_DETAIL, pause_after
from node_agent.tasks.starter import PROGRESS_EVERY_S, Starter, SupplyStep


@dataclass(slots=True)
class Fetch:
    """`detail` is its progress for `service`, or its last error. `failures` are counted in a row."""

    service: str = ""
    detail: str = ""
    failures: int = 0
    is_done: bool = False
    work: asyncio.Task[None] | None = None


@dataclass(eq=False, repr=False)
class Prefetcher:
    _me: str
    _now: Callable[[], float]
    _routines: Routines
    _engine: Engine
    _starter: Starter

    def __post_init__(self) -> None:
        self.progressed: Signal[[str]] = Signal()
        """With the stack."""
        self._fetches: dict[str, dict[str, Fetch]] = {}
        """By stack and revision."""

    def fetch(self, local: LocalTask, group: Group) -> Fetch:
        """Begins it, unless that has been done. It is tried again until it succeeds."""
        fetches = self._fetches.setdefault(local.task.stack, {})
        if group.revision not in fetches:
            fetch = fetches[group.revision] = Fetch()
            fetch.work = self._routines.spawn(self._run(fetch, local, group))
        return fetches[group.revision]

    def keep_only(self, stack: str, revisions: Collection[str]) -> None:
        fetches = self._fetches.pop(stack, {})
        for revision in fetches.keys() - revisions:
            if work := fetches.pop(revision).work:
                work.cancel()
        if fetches:
            self._fetches[stack] = fetches

    async def _run(self, fetch: Fetch, local: LocalTask, group: Group) -> None:
        slot, changed, told_at = local.task.slot, group.differences(local.group), -math.inf

        def progress(step: SupplyStep) -> None:
            nonlocal told_at
            is_news = (
                step.detail or not fetch.failures
            )  # A retry leaves its error in view until it gets going.
            if is_news and self._now() - told_at >= PROGRESS_EVERY_S:
                fetch.detail, told_at = str(step), self._now()
                self.progressed.emit(slot.stack)

        for launch in (each for each in launches_of(self._me, slot, group) if each.key.service in changed):
            fetch.service = launch.key.service
            while True:
                try:
                    await self._starter.supply(replace(local, group=group), launch, progress)
                    break
                except FogorchError as error:
                    fetch.detail = str(error)[:MAX_DETAIL]
                    fetch.failures += not await self._engine.is_down()
                    self.progressed.emit(slot.stack)
                    await sleep(pause_after(max(0, fetch.failures - 1)))
            fetch.failures = 0
        fetch.is_done = True
        self.progressed.emit(slot.stack)
