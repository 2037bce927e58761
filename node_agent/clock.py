"""The seam between the agent and time."""

import asyncio
import contextlib
import time


class Clock:
    """Intervals follow the running event loop, which the simulator replaces. The calendar is for display."""

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    def wall(self) -> float:
        return time.time()

    async def sleep(self, duration_s: float) -> None:
        await asyncio.sleep(duration_s)

    async def wait(self, wakeup: asyncio.Event, until: float | None = None) -> None:
        """Returns when `wakeup` is set or `until` has come, and clears `wakeup` for the next time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if until is None else until - self.now()):
                await wakeup.wait()
        wakeup.clear()
