"""The seam between the agent and time."""

import asyncio
import time
from collections.abc import Awaitable
from datetime import tzinfo

_ON_TIME_S = 0.05
_TURNS_OF_REST = 8
_LONGEST_REST_S = 4.0


class Wakeup:
    """As `asyncio.Event`, with a deadline. It takes a tenth of the memory, and an agent has many."""

    __slots__ = ("is_set", "waiters")

    def __init__(self) -> None:
        self.is_set = False
        self.waiters: tuple[asyncio.Future[None], ...] = ()

    def set(self) -> None:
        self.is_set, waiters, self.waiters = True, self.waiters, ()
        for waiter in waiters:
            _wake(waiter)

    def clear(self) -> None:
        self.is_set = False

    def wait_for(self, duration_s: float) -> Awaitable[None]:
        return self.wait(asyncio.get_running_loop().time() + duration_s)

    async def wait(self, until: float | None = None) -> None:
        """Returns when it is set or `until` has come, and clears it for the next time."""
        if not self.is_set:
            loop = asyncio.get_running_loop()
            waiter, alarm = loop.create_future(), None if until is None else loop.call_at(until, self.set)
            self.waiters += (waiter,)
            try:
                await waiter
            finally:
                if alarm:
                    alarm.cancel()
        self.is_set = False


class Clock:
    """Intervals follow the running event loop, which the simulator replaces. The calendar orders nothing."""

    timezone: tzinfo | None = None
    """None stands for the system's."""

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    def wall(self) -> float:
        return time.time()


def sleep(duration_s: float) -> Awaitable[None]:
    """As `asyncio.sleep`, without a coroutine for each sleeper. A simulated fleet has a million of them.

    Its timer runs out even if it is cancelled, so it does not suit a long wait that is often cut short.
    """
    loop = asyncio.get_running_loop()
    loop.call_later(duration_s, _wake, sleeper := loop.create_future())
    return sleeper


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def rest(duration_s: float) -> None:
    """A pause between rounds of work that can be done in batches. It grows if the process is starved.

    A call takes several turns of the loop, and would crawl if each of them held a round.
    """
    loop = asyncio.get_running_loop()
    due = loop.time() + duration_s
    await sleep(duration_s)
    if (late_s := loop.time() - due - _ON_TIME_S) > 0:
        await sleep(min(_TURNS_OF_REST * late_s, _LONGEST_REST_S))
