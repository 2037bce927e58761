"""A world whose agents can be frozen, as by SIGSTOP. Their containers, watchdogs and clocks go on."""

import asyncio
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from sim.loop import VirtualLoop
from sim.network import Network, PendingCall
from sim.world import World

_SLACK_S = 0.5


class _Loop(VirtualLoop):
    """A task belongs to the node of the task that made it, or else to the node that is `acting`."""

    def __init__(self) -> None:
        super().__init__()
        self.acting = ""
        self.frozen_until: dict[str, float] = {}
        self._owners = WeakKeyDictionary[asyncio.Task[Any], str]()

    def create_task(self, coro: Any, **_: Any) -> asyncio.Task[Any]:
        parent, task = asyncio.current_task(self), super().create_task(coro)
        self._owners[task] = self._owners.get(parent, "") if parent else self.acting
        return task

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        task = getattr(callback, "__self__", None)
        until = self.frozen_until.get(self._owners.get(task, ""), 0) if isinstance(task, asyncio.Task) else 0
        return (
            self.call_at(until, callback, *args) if until > self.now else super().call_soon(callback, *args)
        )


class _Network(Network):
    loop: _Loop

    def _arrive(self, pending: PendingCall, argument: object) -> None:
        if (until := self.loop.frozen_until.get(pending.peer.name, 0)) > self.loop.now:
            self._set_timer(pending)
            self.loop.schedule(until, (self._arrive, (pending, argument)))
        else:
            self.loop.acting = pending.peer.name
            super()._arrive(pending, argument)
            self.loop.acting = ""


class PausableWorld(World):
    loop_kind, network_kind = _Loop, _Network
    loop: _Loop

    def start(self, *names: str) -> None:
        for name in names or self.machines:
            self.loop.acting = name
            starting = self.loop.create_task(self.machines[name].start())
            self.loop.acting = ""
            self.loop.run(starting)

    def pause(self, name: str, duration_s: float) -> None:
        self.loop.frozen_until[name] = max(self.now + duration_s, self.loop.frozen_until.get(name, 0))

    def thaw(self) -> None:
        """Lets time pass until no agent is frozen."""
        self.run_for(max([self.now, *self.loop.frozen_until.values()]) - self.now)

    def close(self) -> None:
        """A frozen task cannot be cancelled, and a run that has failed may go on failing."""
        while self.now < max(self.loop.frozen_until.values(), default=0) + _SLACK_S:
            with suppress(Exception):
                self.run_for(_SLACK_S)
        super().close()
