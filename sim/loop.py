"""An asyncio event loop on virtual time: where a real one would sleep, this one moves its clock.

It has no sockets, threads or context variables, which makes it several times faster than asyncio's own.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


class _Handle(list[Any]):
    """A callback and its arguments."""

    __slots__ = ()

    def cancel(self) -> None:
        self[:] = None, ()


class VirtualLoop(asyncio.BaseEventLoop):
    """What a real loop would only log, such as a bug in a background task, ends `run` with that exception."""

    def __init__(self) -> None:
        super().__init__()
        self._now = 0.0
        self._ready: deque[_Handle] = deque()
        self._timers: list[tuple[float, int, _Handle]] = []
        self._turns = count()
        self._bugs: list[BaseException] = []

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        task, ready, timers, bugs = asyncio.Task(work, loop=self), self._ready, self._timers, self._bugs
        asyncio._set_running_loop(self)
        try:
            while not task.done() and not bugs:
                if ready:
                    callback, args = ready.popleft()
                elif timers:
                    when, _, (callback, args) = heappop(timers)
                    if callback and when > self._now:
                        self._now = when
                else:
                    raise RuntimeError("the simulation waits for something that nothing will ever bring")
                if callback:
                    callback(*args)
        finally:
            asyncio._set_running_loop(None)
        if bugs:
            bug, self._bugs = bugs[0], []
            raise bug from None
        return task.result()

    def shut_down(self) -> None:
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            asyncio._set_running_loop(self)
            try:
                while self._ready:
                    callback, args = self._ready.popleft()
                    if callback:
                        callback(*args)
            finally:
                asyncio._set_running_loop(None)
        self._timers.clear()
        self.close()

    def time(self) -> float:
        return self._now

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle((callback, args))
        self._ready.append(handle)
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle((callback, args))
        heappush(self._timers, (when, next(self._turns), handle))
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle((callback, args))
        heappush(self._timers, (self._now + delay, next(self._turns), handle))
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **_: Any) -> asyncio.Task[Any]:
        return asyncio.Task(coro, loop=self)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self._bugs.append(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self) -> bool:
        return False
