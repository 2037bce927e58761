"""Runs work that must not hold up the agent's event loop: the interface, and a real process.

Fitting a model needs libraries that are larger than the agent. They are loaded only in the worker: a process
of low priority, which lives while there are jobs. Jobs and results cross its pipes as arrays.
"""

import asyncio
import os
import pkgutil
import struct
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Protocol, TypeVar

import psutil

from fogorch.errors import FogorchError
from fogorch.learning.arrays import Arrays, from_bytes, to_bytes
from node_agent.worker_throttle import throttled

T = TypeVar("T")
Job = Callable[[Arrays], Arrays]
"""A function that can be imported by its qualified name."""

_LENGTH = struct.Struct("!Q")
_JOB_CPU_S = 900
_STALL_S = 300
_NICE = 14
"""Beside a busy process that is 4% of a core. Under SCHED_IDLE it is 0.3%, and no job would end."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class WorkerError(FogorchError):
    """The worker died, or took too long."""


class Worker(Protocol):
    async def wait_for(self, blocking: Callable[[], T]) -> T:
        """Runs a call that waits for the disk. Such calls run one at a time, in order."""

    async def compute(self, job: Job, arrays: Arrays) -> Arrays:
        """Runs one job at a time, in order. Cancelling the call ends the job. Raises `WorkerError`."""

    async def rest(self) -> None:
        """Gives the memory back until the next job."""


class ProcessWorker:
    """With `beside_containers` the process is throttled, since its low priority has no effect on those."""

    def __init__(self, *, beside_containers: bool = False) -> None:
        self._throttle = throttled if beside_containers else nullcontext
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="samples")
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def wait_for(self, blocking: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(blocking))

    async def compute(self, job: Job, arrays: Arrays) -> Arrays:
        async with self._turn:
            return await self._run(job, arrays)

    async def rest(self) -> None:
        if not self._turn.locked():  # Whoever has the turn will ask too.
            await self._end()

    async def close(self) -> None:
        await self._end()
        self._thread.shutdown()

    async def _run(self, job: Job, arrays: Arrays) -> Arrays:
        try:
            process = self._process = self._process or await _spawn()
            assert process.stdin
            process.stdin.write(_framed(f"{job.__module__}:{job.__qualname__}".encode()))
            process.stdin.write(_framed(to_bytes(arrays)))
            async with self._throttle(process):
                (length,) = _LENGTH.unpack(await _read(process, _LENGTH.size))
            return from_bytes(await _read(process, length))
        except asyncio.CancelledError:
            await self._end()
            raise
        except (OSError, EOFError, psutil.NoSuchProcess) as error:
            await self._end()
            cause = "took too long" if isinstance(error, TimeoutError) else "died, perhaps for want of memory"
            raise WorkerError(f"the worker process {cause}") from error

    async def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


async def _spawn() -> asyncio.subprocess.Process:
    # With close_fds off, Python spawns without forking, so gRPC's fork handlers have no chance to hang.
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | _ONE_THREAD,
        close_fds=False,
    )


async def _read(process: asyncio.subprocess.Process, size: int) -> bytes:
    """A job may take any time on a busy machine. It fails if it stalls, or has used too much CPU."""
    assert process.stdout
    first_s = latest_s = _cpu_s(process)
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STALL_S):
                return await process.stdout.readexactly(size)
        before_s, latest_s = latest_s, _cpu_s(process)
        if latest_s == before_s or latest_s - first_s > _JOB_CPU_S:
            raise TimeoutError


def _cpu_s(process: asyncio.subprocess.Process) -> float:
    times = psutil.Process(process.pid).cpu_times()
    return float(times.user + times.system)


def _framed(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _serve() -> None:
    def read() -> bytes:
        header = sys.stdin.buffer.read(_LENGTH.size)
        return header and sys.stdin.buffer.read(*_LENGTH.unpack(header))

    os.setpgid(0, 0)  # A Ctrl-C is for the agent, which then ends this process.
    os.nice(_NICE)
    with suppress(OSError, AttributeError):  # The second is for what is not Linux.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # It never preempts when it wakes.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this goes before any task.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library that prints must not spoil a result.
    while name := read().decode():
        job: Job = pkgutil.resolve_name(name)
        results.write(_framed(to_bytes(job(from_bytes(read())))))
        results.flush()


if __name__ == "__main__":
    _serve()
