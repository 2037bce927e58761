"""The parent of one service of the process runtime. It runs as a script, with the standard library alone.

Its argument is the service's working folder, and its standard input the locked state file. Its standard
output tells the agent why the service could not start. For a fenced service it is the watchdog too: further
arguments are the folder of that script and the terms of the lease, and descriptor 3 is the lease's socket.

Its standard error is the log, to which it passes on what the service prints. A full log becomes `log.1`.
"""

import contextlib
import importlib
import json
import os
import select
import signal
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from node_agent.runtime.watchdog import Lease

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_LARGEST_PIPE_BYTES = 2**20

LOG_BYTES = 10_000_000


def supervise(folder: str, *fence: str) -> None:
    os.closerange(4 if fence else 3, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
    spec = json.loads(sys.stdin.buffer.readline())
    stop_signal = spec.get("stop_signal", signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        lease = _lease(*fence) if fence else None
        (output, inlet), (ended, end) = os.pipe(), os.pipe()
        child = _spawn(folder, spec["argv"], spec["environment"], inlet)
    except (OSError, ValueError) as error:
        print(error)
        sys.exit(1)
    try:
        if lease:  # Before anything that waits for the disk.
            duties = (lambda: _signal(child, stop_signal), lambda: os.killpg(0, signal.SIGKILL))
            threading.Thread(target=lease.enforce, args=duties).start()
        log = f"{folder.rpartition('/')[0]}/log"
        relay = threading.Thread(target=_relay, args=(output, ended, log, spec.get("log_bytes", LOG_BYTES)))
        relay.start()
        _record(os.getpid())
        os.close(1)
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: _signal(child, number))
        signal.signal(signal.SIGTERM, lambda *_: _signal(child, stop_signal))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        os.close(end)
        relay.join()
        _record(code if code >= 0 else 128 - code)
    finally:
        os.killpg(0, signal.SIGKILL)


def _lease(folder: str, until: str, last_call_s: str) -> "Lease":
    # Imported here, so that the shims of other services stay small.
    sys.path.append(folder)
    lease: Lease = importlib.import_module("watchdog").Lease(3, float(until), float(last_call_s))
    if not lease.holds:
        raise ValueError("its lease has ended")
    return lease


def _relay(output: int, ended: int, log: str, log_bytes: int) -> None:
    """Does not wait for the end of the output, which a child that the service left behind may hold open."""
    os.set_blocking(output, False)
    is_last = False
    while not is_last:
        is_last = ended in select.select([output, ended], [], [])[0]
        with contextlib.suppress(OSError):  # On a full disk the output is lost, and the service runs on.
            data = os.read(output, _LARGEST_PIPE_BYTES)
            if os.fstat(2).st_size + len(data) > log_bytes:
                with contextlib.suppress(FileNotFoundError):
                    os.replace(log, f"{log}.1")  # noqa: PTH105
                with open(log, "ab") as fresh:  # noqa: PTH123
                    os.dup2(fresh.fileno(), 2)
            os.write(2, data)


def _signal(child: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, number)


def _spawn(folder: str, argv: list[str], environment: dict[str, str], output: int) -> int:
    os.chdir(folder)
    os.putenv("PATH", environment["PATH"])
    return os.posix_spawnp(
        argv[0],
        argv,
        environment,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            *((os.POSIX_SPAWN_DUP2, output, target) for target in (1, 2)),
        ],
        setsigmask=(),
        setsigdef=_PASSED_ON | {signal.SIGPIPE, signal.SIGXFSZ},
    )


def _record(number: int) -> None:
    os.write(0, b"%d\n" % number)
    os.fsync(0)


if __name__ == "__main__":
    supervise(*sys.argv[1:])
