"""The seam between the agent and time."""

import asyncio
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
        alarm = None if until is None else asyncio.get_running_loop().call_at(until, wakeup.set)
        try:
            await wakeup.wait()
        finally:
            if alarm:
                alarm.cancel()
        wakeup.clear()
