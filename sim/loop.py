"""An asyncio event loop on virtual time: where a real one would sleep, this one moves its clock.

It has no sockets, threads or context variables, which makes it several times faster than asyncio's own.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from contextvars import Context
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, TypeVar

_BUCKET_S = 1 / 16
_NO_CONTEXT = Context()

T = TypeVar("T")
_Timer = tuple[float, int, Sequence[Any]]


class _IdleError(RuntimeError):
    pass


class _Handle(list[Any]):
    """A callback and its arguments."""

    __slots__ = ()

    def cancel(self) -> None:
        self[:] = None, ()


class VirtualLoop(asyncio.BaseEventLoop):
    """What a real loop would only log, such as a bug in a background task, ends `run` with that exception.

    Timers wait in buckets, and only the bucket that is due is a heap, which so stays small.
    """

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self._ready: deque[_Handle] = deque()
        self._due: list[_Timer] = []
        self._due_bucket = 0.0
        self._later: dict[float, list[_Timer]] = {}
        self._buckets: list[float] = []
        self._turns = count()
        self._bugs: list[BaseException] = []

    def run(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work, loop=self)
        stop: list[object] = []
        task.add_done_callback(stop.append)
        self._turn_until(stop)
        if self._bugs:
            bug, self._bugs = self._bugs[0], []
            raise bug from None
        return task.result()

    def shut_down(self) -> None:
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self._bugs.clear()
            self._due.clear()
            self._buckets.clear()
            self._later.clear()
            with suppress(_IdleError):
                self._turn_until([])
        self.close()

    def _turn_until(self, stop: list[object]) -> None:
        ready, due, bugs = self._ready, self._due, self._bugs
        asyncio._set_running_loop(self)
        try:
            while not bugs and not stop:
                if ready:
                    callback, args = ready.popleft()
                elif due:
                    when, _, (callback, args) = heappop(due)
                    if callback and when > self.now:
                        self.now = when
                elif self._buckets:
                    self._due_bucket, callback = heappop(self._buckets), None
                    due += self._later.pop(self._due_bucket)
                    heapify(due)
                else:
                    raise _IdleError("the simulation waits for something that nothing will ever bring")
                if callback:
                    callback(*args)
        finally:
            asyncio._set_running_loop(None)

    def schedule(self, when: float, what: Sequence[Any]) -> None:
        """As `call_at`, for a pair of a callback and its arguments that will not be cancelled."""
        bucket = when // _BUCKET_S
        if bucket <= self._due_bucket:
            heappush(self._due, (when, next(self._turns), what))
        elif bucket in self._later:
            self._later[bucket].append((when, next(self._turns), what))
        elif when < math.inf:
            self._later[bucket] = [(when, next(self._turns), what)]
            heappush(self._buckets, bucket)

    def sleep(self, duration_s: float) -> asyncio.Future[None]:
        future: asyncio.Future[None] = asyncio.Future(loop=self)
        self.schedule(self.now + duration_s, (_wake, (future,)))
        return future

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle((callback, args))
        self._ready.append(handle)
        return handle

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle((callback, args))
        self.schedule(when, handle)
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = _Handle((callback, args))
        self.schedule(self.now + delay, handle)
        return handle

    def create_task(self, coro: Any, **_: Any) -> asyncio.Task[Any]:
        # A name and a context for each task add up in a large fleet.
        return asyncio.Task(coro, loop=self, name="", context=_NO_CONTEXT)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self._bugs.append(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self) -> bool:
        return False


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)
