"""Holds the worker back while the machine has no core to spare.

Its low priority counts only within its own cgroup. Against a container's, it would get an equal share.
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import psutil

_SLICE_S = 0.2
_MOST_SLICES_HELD = 24
"""So it gets one slice in 25 even on a full machine, and a job ends in time."""
_CROWDED_CORES, _ROOMY_CORES = 0.25, 0.75


@asynccontextmanager
async def throttled(process: asyncio.subprocess.Process) -> AsyncIterator[None]:
    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            process.send_signal(number)

    throttling = asyncio.create_task(throttle(send, partial(spare_cores, process.pid)))
    try:
        yield
    finally:
        throttling.cancel()
        send(signal.SIGCONT)


async def throttle(send: Callable[[int], None], spare: Callable[[], Awaitable[float]]) -> None:
    with suppress(psutil.NoSuchProcess):
        while True:
            if await spare() < _CROWDED_CORES:
                send(signal.SIGSTOP)
                for _ in range(_MOST_SLICES_HELD):
                    if await spare() >= _ROOMY_CORES:
                        break
                send(signal.SIGCONT)


async def spare_cores(worker_pid: int) -> float:
    """Measures the next slice. What others use under `nice` counts as spare, since they can wait too."""
    worker = psutil.Process(worker_pid)
    before, own_before = psutil.cpu_times(), worker.cpu_times()
    await asyncio.sleep(_SLICE_S)
    after, own_after = psutil.cpu_times(), worker.cpu_times()
    idle_s = after.idle + after.iowait - before.idle - before.iowait
    patient_s = after.nice - before.nice - (own_after.user - own_before.user)
    return (idle_s + max(0.0, patient_s)) / _SLICE_S
