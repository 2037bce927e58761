"""The seam between the agent and time."""

import asyncio
import time
from collections.abc import Awaitable

_ON_TIME_S = 0.05
_TURNS_OF_REST = 8
_LONGEST_REST_S = 4.0


class Wakeup:
    """As `asyncio.Event`, for `Clock.wait`. It takes a tenth of the memory, and an agent has many."""

    __slots__ = ("is_set", "waiters")

    def __init__(self) -> None:
        self.is_set = False
        self.waiters: tuple[asyncio.Future[None], ...] = ()

    def set(self) -> None:
        self.is_set, waiters, self.waiters = True, self.waiters, ()
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def clear(self) -> None:
        self.is_set = False


class Clock:
    """Intervals follow the running event loop, which the simulator replaces. The calendar is for display."""

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    def wall(self) -> float:
        return time.time()

    def sleep(self, duration_s: float) -> Awaitable[None]:
        return asyncio.sleep(duration_s)

    async def rest(self, duration_s: float) -> None:
        """A pause between rounds of work that can be done in batches. It grows if the process is starved.

        A call takes several turns of the loop, and would crawl if each of them held a round.
        """
        due = self.now() + duration_s
        await self.sleep(duration_s)
        if (late_s := self.now() - due - _ON_TIME_S) > 0:
            await self.sleep(min(_TURNS_OF_REST * late_s, _LONGEST_REST_S))

    async def wait(self, wakeup: Wakeup, until: float | None = None) -> None:
        """Returns when `wakeup` is set or `until` has come, and clears `wakeup` for the next time."""
        if not wakeup.is_set:
            loop = asyncio.get_running_loop()
            waiter, alarm = loop.create_future(), None if until is None else loop.call_at(until, wakeup.set)
            wakeup.waiters += (waiter,)
            try:
                await waiter
            finally:
                if alarm:
                    alarm.cancel()
        wakeup.is_set = False
