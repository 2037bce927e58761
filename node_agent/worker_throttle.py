"""Holds the worker back while the machine has no core to spare, but leaves it a small share of one.

Its low priority counts only within its own cgroup. Against a container's, it would get an equal share.
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import psutil

_SLICE_S = 0.2
_SHARE_CORES = 0.04
"""What it may use even on a full machine, so that every job ends."""
_CROWDED_CORES, _ROOMY_CORES = 0.25, 0.75


class Slice(NamedTuple):
    spare_cores: float
    used_cores: float
    """By the worker."""


@asynccontextmanager
async def throttled(process: asyncio.subprocess.Process) -> AsyncIterator[None]:
    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            process.send_signal(number)

    throttling = asyncio.create_task(throttle(send, partial(measure_slice, process.pid)))
    try:
        yield
    finally:
        throttling.cancel()
        send(signal.SIGCONT)


async def throttle(send: Callable[[int], None], measure: Callable[[], Awaitable[Slice]]) -> None:
    with suppress(psutil.NoSuchProcess):
        while True:
            spare_cores, used_cores = await measure()
            slices_owed = round(min(1, used_cores) / _SHARE_CORES) - 1
            if spare_cores < _CROWDED_CORES and slices_owed > 0:
                send(signal.SIGSTOP)
                for _ in range(slices_owed):
                    if (await measure()).spare_cores >= _ROOMY_CORES:
                        break
                send(signal.SIGCONT)


async def measure_slice(worker_pid: int) -> Slice:
    """Measures the next slice. Work under `nice` leaves nothing spare, since it may be in another cgroup."""
    worker = psutil.Process(worker_pid)
    before, own_before = psutil.cpu_times(), worker.cpu_times()
    await asyncio.sleep(_SLICE_S)
    after, own_after = psutil.cpu_times(), worker.cpu_times()
    idle_s = after.idle + after.iowait - before.idle - before.iowait
    used_s = own_after.user + own_after.system - own_before.user - own_before.system
    return Slice(idle_s / _SLICE_S, used_s / _SLICE_S)
