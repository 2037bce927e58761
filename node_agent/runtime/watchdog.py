"""Starts one fenced container, and ends it before its lease does. It runs as a script, with the standard
library alone and in a session of its own, so nothing that happens to the agent can delay it.

Its standard input is a listening socket. A caller sends a later deadline, and is told whether that holds. Its
standard output tells the agent why the container could not start. The shim of a process uses `Lease` too.

An engine that hangs may get round to a start long after it was asked. So the container mounts an empty file,
its permit, which the watchdog deletes when the lease ends. Without that, the engine cannot start it.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

HELD, ENDED = b"held", b"ended"
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_TICK_S = 0.1
_TROUBLE = (OSError, ValueError, KeyError)


def now() -> float:
    """Unlike the event loop's clock, it goes on while the machine sleeps."""
    return time.clock_gettime(_CLOCK)


class Lease:
    """`enforce` calls `ask` at `last_call_s` before the deadline, and `kill` at half. Neither may block."""

    def __init__(self, listener: int, until: float, last_call_s: float) -> None:
        self._listener = socket.socket(fileno=listener)
        self._listener.set_inheritable(False)
        self._until = until
        self._last_call_s = last_call_s
        self._callers: list[socket.socket] = []

    @property
    def holds(self) -> bool:
        return now() < self._until - self._last_call_s

    def give_up(self) -> None:
        self._until = min(self._until, now() + self._last_call_s)

    def enforce(self, ask: Callable[[], None], kill: Callable[[], None]) -> None:
        """Never returns. Start no child after this: the kernel would spare it too when memory runs out."""
        # The agent warns if this is not allowed.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
            score.write("-1000")
        while self.holds:
            self._answer()
        ask()
        while now() < self._until - self._last_call_s / 2:
            self._answer()
        while True:
            kill()
            self._answer()

    def close(self) -> None:
        _delete(self._listener.getsockname())

    def _answer(self) -> None:
        """Takes a tick at most, also if a caller is frozen in the middle of a call."""
        for ready in select.select([self._listener, *self._callers], [], [], _TICK_S)[0]:
            with contextlib.suppress(OSError, ValueError):
                if ready is self._listener:
                    self._callers.append(self._listener.accept()[0])
                    continue
                self._callers.remove(ready)
                with ready:
                    until = float(ready.recv(64))
                    if self.holds:
                        self._until = max(self._until, until)
                    ready.send(HELD if self.holds else ENDED)


class _GuardedContainer:
    """A Docker container. `path` is its own in the engine's API."""

    def __init__(self, engine: str, path: str, permit: str) -> None:
        self._permit = permit
        self._engine = engine
        self._path = path
        self._stop_signal = "SIGTERM"
        self._process: int | None = None
        self._killing: threading.Thread | None = None

    def start(self) -> str:
        """Returns why the container did not start, or "" if it did."""
        try:
            status, body = self._call("POST", "start")
        except OSError as error:
            return f"the Docker engine does not answer ({error})"
        if status >= 400:
            return body.decode(errors="replace")
        with contextlib.suppress(*_TROUBLE):
            self._runs()
        return ""

    def wait_until_stopped(self) -> None:
        """Returns only once the container is known not to run."""
        while self._process is None or not select.select([self._process], [], [], 0)[0]:
            try:
                if not self._runs():
                    return
                self._call("POST", "wait")
            except _TROUBLE:
                time.sleep(_TICK_S)

    def ask(self) -> None:
        _delete(self._permit)
        self._signal(self._stop_signal)

    def kill(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError):
                signal.pidfd_send_signal(self._process, signal.SIGKILL)
        if not (self._killing and self._killing.is_alive()):
            self._killing = self._signal("SIGKILL")

    def _runs(self) -> bool:
        """Whether the container runs. This also notes its stop signal and its process."""
        status, body = self._call("GET", "json")
        if status == 404 or not (details := json.loads(body))["State"]["Running"]:
            return False
        self._stop_signal = details["Config"].get("StopSignal") or self._stop_signal
        self._open_pidfd(details["State"]["Pid"], details["Id"])
        return True

    def _open_pidfd(self, pid: int, container_id: str) -> None:
        """Checks the pid first, since it is another process's if the engine is in another namespace."""
        if self._process is None and hasattr(os, "pidfd_open"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup") as groups:  # noqa: PTH123
                process = os.pidfd_open(pid)
                if container_id in groups.read():
                    self._process = process
                else:
                    os.close(process)

    def _signal(self, name: str) -> threading.Thread:
        def send() -> None:
            with contextlib.suppress(OSError):
                self._call("POST", f"kill?signal={name.replace('+', '%2B')}")

        thread = threading.Thread(target=send)
        thread.start()
        return thread

    def _call(self, method: str, action: str) -> tuple[int, bytes]:
        with socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self._engine)
            engine.sendall(f"{method} {self._path}/{action} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
            head, _, body = engine.makefile("rb").read().partition(b"\r\n\r\n")
        if not head:
            raise ConnectionResetError("it hung up")
        return int(head.split()[1]), body


def _delete(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)  # noqa: PTH108


def _guard(until: float, last_call_s: float, engine: str, path: str, permit: str) -> None:
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)  # noqa: PTH208
    os.chdir("/")
    lease, container = Lease(0, until, last_call_s), _GuardedContainer(engine, path, permit)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: lease.give_up())

    def start_and_wait() -> None:
        complaint = container.start() if lease.holds else "its lease has ended"
        with contextlib.suppress(OSError):  # The agent may be gone.
            os.write(1, f"{complaint[:2000]}\n".encode())
        container.wait_until_stopped()
        _delete(permit)
        lease.close()
        os._exit(0)

    threading.Thread(target=start_and_wait).start()
    lease.enforce(container.ask, container.kill)


if __name__ == "__main__":
    _guard(float(sys.argv[1]), float(sys.argv[2]), *sys.argv[3:])
