"""Holds the worker back while the machine has no core to spare.

Its low priority counts only within its own cgroup. Against a container's, it would get an equal share.
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import psutil

_SLICE_S = 0.2
_MOST_SLICES_HELD = 24
"""So it gets one slice in 25 even on a full machine, and a job ends in time."""
_CROWDED_CORES, _ROOMY_CORES = 0.25, 0.75


@asynccontextmanager
async def giving_way(process: asyncio.subprocess.Process) -> AsyncIterator[None]:
    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            process.send_signal(number)

    governor = asyncio.create_task(govern(send))
    try:
        yield
    finally:
        governor.cancel()
        send(signal.SIGCONT)


async def govern(send: Callable[[int], None]) -> None:
    while True:
        if await _spare_cores() < _CROWDED_CORES:
            send(signal.SIGSTOP)
            for _ in range(_MOST_SLICES_HELD):
                if await _spare_cores() >= _ROOMY_CORES:
                    break
            send(signal.SIGCONT)


async def _spare_cores() -> float:
    """During the next slice."""
    before = psutil.cpu_times()
    await asyncio.sleep(_SLICE_S)
    after = psutil.cpu_times()
    return (after.idle + after.iowait - before.idle - before.iowait) / _SLICE_S
