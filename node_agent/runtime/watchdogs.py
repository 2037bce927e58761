"""The agent's side of the watchdogs, which end fenced containers in time.

A key has at most one watchdog, which listens on a socket of that key's. The agent binds it and hands it over,
so from the moment that a watchdog exists, any later agent can find it. Deadlines are absolute, so a
message that is delayed can never grant more than was meant.
"""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fogorch.errors import EngineError
from node_agent.runtime import watchdog
from node_agent.runtime.interface import LAST_CALL_S, MIN_LEASE_S, ContainerKey, Launch
from node_agent.runtime.volatile import volatile_path

UNPROTECTED = "the watchdogs of fenced work can be killed when memory runs out"

_PATIENCE_S = 10
_CAP_SYS_RESOURCE = 24
_ALL_USERS = ["0", "0", "4294967295"]

log = logging.getLogger(__name__)


@dataclass(slots=True)
class WatchdogHandle:
    """The socket of a key's watchdog, if it has one. `until` is by that one's clock. Its methods block."""

    path: Path
    until: float | None = None

    @property
    def permit(self) -> Path:
        return self.path.with_suffix(".permit")

    def ask(self) -> bool | None:
        """Whether the lease holds, now that it is extended to `until`. None if no watchdog is there."""
        try:
            if self.path.lstat().st_uid != os.geteuid():
                raise EngineError(f"{self.path} belongs to another user; remove it")
            with socket.socket(socket.AF_UNIX) as call:
                call.settimeout(_PATIENCE_S)
                call.connect(str(self.path))
                call.send(repr(self.until or 0.0).encode())
                return {watchdog.HELD: True, watchdog.ENDED: False}.get(call.recv(64))
        except (FileNotFoundError, ConnectionError):
            return None
        except OSError as error:
            raise EngineError(f"its watchdog does not answer ({error})") from error

    def guards(self, is_running: Callable[[], bool]) -> bool:
        """Whether a watchdog has the container running. One that is coming or going is waited for."""
        deadline = time.monotonic() + _PATIENCE_S
        while (holds := self.ask()) is not None:
            if holds and is_running():
                return True
            if time.monotonic() > deadline:
                raise EngineError("the watchdog of its last lease is still at work")
            time.sleep(0.02)
        return False

    def wait_until_gone(self) -> None:
        self.guards(lambda: False)

    def listen(self) -> tuple[socket.socket, list[str]]:
        """A new watchdog's socket, and the arguments for its `Lease`. There must be no other."""
        assert self.until is not None
        if self.until - watchdog.now() < MIN_LEASE_S:
            raise EngineError("its lease is about to end")
        self.path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(str(self.path))
            self.path.chmod(0o600)
            listener.listen()
        except OSError:
            listener.close()
            raise
        return listener, [repr(self.until), repr(LAST_CALL_S)]

    def clear(self) -> None:
        """Removes what a watchdog has left, if it was killed."""
        if self.ask() is None:
            self.path.unlink(missing_ok=True)
            self.permit.unlink(missing_ok=True)


class Watchdogs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._starting: dict[ContainerKey, WatchdogHandle] = {}
        self._must_warn = not can_lower_oom_scores(Path("/proc/self"))
        # Its own, so that a renewal never queues behind slow work.
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="leases")

    def handle_of(self, key: ContainerKey) -> WatchdogHandle:
        return WatchdogHandle(volatile_path(self._folder, key, "lease"))

    @contextlib.asynccontextmanager
    async def starting(self, launch: Launch) -> AsyncIterator[WatchdogHandle]:
        """Remembers extensions of the lease that arrive before the watchdog exists, and passes them on."""
        handle = self.handle_of(launch.key)
        if launch.lease_until is None:
            yield handle
            return
        if self._must_warn:
            self._must_warn = False
            log.warning("%s; `fogorch doctor` says how to mend that", UNPROTECTED)
        handle.until = first = _by_watchdog(launch.lease_until)
        if first - watchdog.now() < MIN_LEASE_S:
            raise EngineError(f"cannot start {launch.name}: its lease is about to end")
        self._starting[launch.key] = handle
        try:
            yield handle
        finally:
            self._starting.pop(launch.key, None)
        if handle.until != first:
            await asyncio.wrap_future(self._threads.submit(handle.ask))

    async def extend(self, key: ContainerKey, until: float) -> None:
        handle, starting = self.handle_of(key), self._starting.get(key)
        handle.until, is_kept = _by_watchdog(until), False
        if starting and starting.until and starting.until - watchdog.now() > LAST_CALL_S:
            starting.until, is_kept = max(starting.until, handle.until), True
        try:
            holds = await asyncio.wrap_future(self._threads.submit(handle.ask))
            if not (is_kept if holds is None else holds):
                raise EngineError(
                    "it has ended" if holds is False else "it has ended, or its watchdog has died"
                )
        except EngineError as error:
            raise EngineError(f"cannot extend the lease of {key}: {error}") from None


def can_lower_oom_scores(process: Path) -> bool:
    """Whether the agent with this folder in /proc may shield a process from the OOM killer.

    That takes CAP_SYS_RESOURCE, which counts for nothing in a user namespace.
    """
    with contextlib.suppress(OSError):
        capabilities = (process / "status").read_text().partition("CapEff:")[2].split()[0]
        users = process / "uid_map"
        is_confined = users.exists() and users.read_text().split() != _ALL_USERS
        return bool(int(capabilities, 16) >> _CAP_SYS_RESOURCE & 1) and not is_confined
    return False


def spawn_script(script: str, arguments: Sequence[str], descriptors: Sequence[int]) -> None:
    """Runs a script in a session of its own, with these as its first descriptors."""
    # Unlike subprocess, posix_spawn never forks, so gRPC's fork handlers have no chance to hang.
    pid = os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", "-S", script, *arguments],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(descriptors)],
        setsid=True,
    )
    threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()


def _by_watchdog(until: float) -> float:
    # Its clock is read first, so a pause between the two readings can only shorten the lease.
    return watchdog.now() + until - asyncio.get_running_loop().time()
