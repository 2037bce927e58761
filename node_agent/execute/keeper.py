"""The parent of one service of the process runtime. It runs as a script, with the standard library alone.

Its argument is the service's working folder, and its standard input the locked state file. Its standard
output tells the agent why the service could not start.
"""

import json
import os
import signal
import sys

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def keep(folder: str) -> None:
    os.setsid()
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
    spec = json.loads(sys.stdin.buffer.readline())
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        child = _spawn(folder, spec["argv"], spec["environment"])
    except (OSError, ValueError) as error:
        print(error)
        sys.exit(1)
    try:
        _record(os.getpid())
        os.close(1)
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: os.kill(child, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        _record(code if code >= 0 else 128 - code)
    finally:
        os.killpg(0, signal.SIGKILL)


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
    keep(sys.argv[1])
