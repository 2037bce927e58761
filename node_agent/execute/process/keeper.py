"""The parent of one service of the process runtime. It runs as a script, with the standard library alone.

Its argument is the service's working folder, and its standard input the locked state file. Its standard
output tells the agent why the service could not start. For a fenced service it is the watchdog too: further
arguments are the folder of that script and the terms of the lease, and descriptor 3 is the lease's socket.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from node_agent.execute.watchdog import Lease

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def keep(folder: str, *fence: str) -> None:
    os.closerange(4 if fence else 3, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
    spec = json.loads(sys.stdin.buffer.readline())
    stop_signal = spec.get("stop_signal", signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        lease = _lease(*fence) if fence else None
        child = _spawn(folder, spec["argv"], spec["environment"])
    except (OSError, ValueError) as error:
        print(error)
        sys.exit(1)
    try:
        if lease:  # Before anything that waits for the disk.
            duties = (lambda: _signal(child, stop_signal), lambda: os.killpg(0, signal.SIGKILL))
            threading.Thread(target=lease.enforce, args=duties).start()
        _record(os.getpid())
        os.close(1)
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: _signal(child, number))
        signal.signal(signal.SIGTERM, lambda *_: _signal(child, stop_signal))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        _record(code if code >= 0 else 128 - code)
    finally:
        os.killpg(0, signal.SIGKILL)


def _lease(folder: str, until: str, last_call_s: str) -> "Lease":
    # Imported here, so that the keepers of other services stay small.
    sys.path.append(folder)
    lease: Lease = importlib.import_module("watchdog").Lease(3, float(until), float(last_call_s))
    if not lease.holds:
        raise ValueError("its lease has ended")
    return lease


def _signal(child: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, number)


def _spawn(folder: str, argv: list[str], environment: dict[str, str]) -> int:
    os.chdir(folder)
    os.putenv("PATH", environment["PATH"])
    return os.posix_spawnp(
        argv[0],
        argv,
        environment,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
        setsigmask=(),
        setsigdef=_PASSED_ON | {signal.SIGPIPE, signal.SIGXFSZ},
    )


def _record(number: int) -> None:
    os.write(0, b"%d\n" % number)
    os.fsync(0)


if __name__ == "__main__":
    keep(*sys.argv[1:])
