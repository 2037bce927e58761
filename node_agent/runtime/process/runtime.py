"""Runs services as plain local processes, for machines without Docker.

Each key has a folder, with the service's working folder `work`, its output `log.1` and `log`, and `state`.
The service is the child of a small shim, which leads its session and outlives the agent. `state` has up to
three lines: what to run, then the shim's pid once it has started, then the exit code once it has ended.

The shim holds a lock on `state` for as long as it lives. That lock, and never a pid, says whether the
service runs, so neither a reboot, a reused pid nor a jump of the clock can mislead an agent that adopts it.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import threading
import time
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import psutil

from fogorch.errors import EngineError
from fogorch.spec.stack import Options, Pin, Port, Service
from node_agent.runtime import hold_file, watchdog
from node_agent.runtime.boots import machine_boot
from node_agent.runtime.interface import Container, ContainerKey, Execution, Launch, Output, Survey
from node_agent.runtime.oom_kills import OomKills, as_killed
from node_agent.runtime.process import shim
from node_agent.runtime.process.compatibility import argv_of, stop_signal_of, why_unsupported
from node_agent.runtime.process.logs import Log, open_log
from node_agent.runtime.process.streams import ProcessExecution
from node_agent.runtime.watchdogs import WatchdogHandle, Watchdogs, spawn_script

T = TypeVar("T")

FORMAT = 1
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")
_FIELDS = {"format", "key", "name", "revision", "argv", "environment", "ports"}
_MARK = "FOGORCH_PROCESS"
_ADDRESSES = {"127.0.0.1": "127.0.0.1"}
_KILLED = 128 + signal.SIGKILL
_LOST = 255
_PATIENCE_S = 30
_POLL_S = 0.02


class ProcessRuntime:
    """It owns the processes whose state is in its folder."""

    kind = "process"
    stop_grace_s = 10.0
    log_bytes = shim.LOG_BYTES

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        # One worker, so that a cancelled call has finished before the next begins.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="processes")
        self._watchdogs = Watchdogs(self._folder)
        self._followed: dict[Path, int] = {}
        self._kills = OomKills()
        self._log_starts: dict[Path, os.stat_result] = {}
        self._watchers: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}

    def objection(self, service: Service) -> str | None:
        return why_unsupported(service)

    def has_image(self, survey: Survey, image: str) -> bool:
        return True

    async def has_platform(self, image: str, platform: str) -> bool:
        return True

    async def ping(self) -> None:
        """There is no engine that could hang."""

    async def survey(self, *, anew: bool = False) -> Survey:
        return Survey(await self._do("list the processes", self._list_with_kills), boot=machine_boot())

    async def watch(self, changed: Callable[[], None]) -> None:
        news = asyncio.Event()
        self._watchers[news] = asyncio.get_running_loop()
        try:
            await self.survey()  # adopts what an earlier agent left running
            while True:
                changed()
                await news.wait()
                news.clear()
        finally:
            del self._watchers[news]

    async def resolve(self, image: str, credentials: bytes = b"") -> Pin | None:
        return None

    async def declared_volumes(
        self, image: str, credentials: bytes = b"", *, is_local: bool = False
    ) -> tuple[str, ...] | None:
        return None

    async def image_volumes(self, launch: Launch) -> list[str]:
        return []

    def image_volume_name(self, key: ContainerKey, path: str) -> str:
        return ""

    async def pull(
        self, image: str, progress: Callable[[str], None], credentials: bytes = b"", platform: str = ""
    ) -> None:
        """Images are ignored."""

    async def remove_image(self, image_id: str) -> None:
        """It has none."""

    async def create_volume(self, name: str, stack: str = "", options: Options | None = None) -> None:
        raise EngineError(f"cannot create the volume {name}: volumes need a container")

    async def remove_volume(self, name: str) -> None:
        """It has none."""

    async def has_volume(self, name: str) -> bool:
        return False

    async def has_path(self, path: str) -> bool:
        return await asyncio.to_thread(os.path.exists, path)

    async def has_hold(self, container: Container) -> bool:
        return hold_file.has_hold(container.pid)

    async def has_files(self, stack: str, replica: int, source: str) -> bool:
        return False

    async def place_files(self, launch: Launch) -> list[str]:
        return []

    async def remove_data(self, stack: str, keep: Collection[str]) -> None:
        """A process has none that outlives it."""

    async def start(self, launch: Launch) -> Container:
        goal, home = f"start {launch.name}", self._home(launch.key)
        async with self._watchdogs.starting(launch) as handle:
            if handle.until and await self._do(goal, lambda: self._runs(home) and not handle.ask()):
                await self.stop(launch.key)  # Its shim cannot take up a lease.
            return await self._do(goal, lambda: self._start(launch, handle))

    async def extend_lease(self, key: ContainerKey, until: float) -> None:
        await self._watchdogs.extend(key, until)

    async def set_hosts(self, key: ContainerKey, hosts: Mapping[str, str]) -> None:
        """A process resolves names as its machine does."""

    async def logs(
        self, key: ContainerKey, *, tail: int | None, follow: bool, since_start: bool = False
    ) -> AsyncGenerator[Output, None]:
        goal, home = f"read the log of {key}", self._home(key)

        def open_parts() -> list[BinaryIO]:
            if not self._read(home):
                raise EngineError("it is not here")
            return open_log(home, self._log_starts.get(home) if since_start else None)

        with contextlib.closing(Log(home, await self._do(goal, open_parts))) as log:
            async for output in log.read(tail, lambda: self._do(goal, lambda: follow and self._runs(home))):
                yield output

    async def execute(
        self, key: ContainerKey, argv: Sequence[str], *, tty: bool, stdin: bool, user: str = ""
    ) -> Execution:
        goal, home = f"execute in {key}", self._home(key)
        found = await self._do(goal, lambda: self._read(home))
        if not found or not found[1].running:
            raise EngineError(f"cannot {goal}: it is not running")
        if user:
            raise EngineError(f"cannot {goal}: choosing a user needs a container")
        try:
            return ProcessExecution(argv, home / "work", found[0]["environment"], tty=tty, stdin=stdin)
        except (OSError, ValueError) as error:
            raise EngineError(f"cannot {goal}: {error}") from error

    async def stop(self, key: ContainerKey) -> None:
        goal, home = f"stop {key}", self._home(key)
        asked_at = time.monotonic()
        await self._do(goal, lambda: self._signal(home, os.kill, signal.SIGTERM))
        while (found := await self._do(goal, lambda: self._read(home))) and found[1].running:
            overdue_s = time.monotonic() - asked_at - found[0].get("stop_grace_s", self.stop_grace_s)
            if overdue_s > _PATIENCE_S:
                raise EngineError(f"cannot {goal}: its process does not die")
            if overdue_s > 0:
                await self._do(goal, lambda: self._signal(home, os.killpg, signal.SIGKILL))
            await asyncio.sleep(_POLL_S)

    async def remove(self, key: ContainerKey) -> None:
        await self.stop(key)
        await self._do(f"remove {key}", lambda: self._delete(key))

    async def disk_usage(self) -> Mapping[ContainerKey, int]:
        keys = (await self.survey()).containers
        return await asyncio.to_thread(lambda: {key: _size_of(self._home(key)) for key in keys})

    async def close(self) -> None:
        self._worker.shutdown(wait=False)

    async def _do(self, goal: str, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._worker.submit(work))
        except (EngineError, OSError) as error:
            raise EngineError(" ".join(f"cannot {goal}: {error}".split())) from error

    def _home(self, key: ContainerKey) -> Path:
        return self._folder / f"{key.stack}.{key.service}.{key.replica}"

    def _announce(self) -> None:
        for news, loop in self._watchers.copy().items():
            with contextlib.suppress(RuntimeError):  # the loop has closed since
                loop.call_soon_threadsafe(news.set)

    # The rest blocks, and runs in the worker.

    def _list(self) -> dict[ContainerKey, Container]:
        found = filter(None, (self._read(state.parent) for state in sorted(self._folder.glob("*/state"))))
        return {ContainerKey(*spec["key"]): container for spec, container in found}

    def _list_with_kills(self) -> dict[ContainerKey, Container]:
        runs = {(key, self._followed.get(self._home(key))): found for key, found in self._list().items()}
        causes = self._kills.review(runs, {})
        return {run[0]: as_killed(found, causes.get(run)) for run, found in runs.items()}

    def _read(self, home: Path) -> tuple[dict[str, Any], Container] | None:
        try:
            with (home / "state").open("rb") as state:
                running, spec, numbers = _read_state(state)
        except (FileNotFoundError, IsADirectoryError, ValueError):  # a power cut can leave the file empty
            return None
        if spec["format"] != FORMAT:
            raise EngineError(
                f"{home / 'state'} has format {spec['format']}, and this release reads {FORMAT}"
            )
        if running:
            self._follow(home, numbers[0])
            ports = tuple(Port(**port) for port in spec["ports"])
            return spec, Container(
                spec["revision"], spec["name"], True, pid=numbers[0], ports=ports, addresses=_ADDRESSES
            )
        if len(numbers) == 1:
            numbers.append(self._clean_up_after(home, numbers[0]))
        return spec, Container(spec["revision"], spec["name"], False, numbers[1] if numbers else None)

    def _runs(self, home: Path) -> bool:
        return bool((found := self._read(home)) and found[1].running)

    def _follow(self, home: Path, pid: int) -> None:
        """Has a thread announce the shim's end."""

        def wait(state: BinaryIO) -> None:
            with state:
                fcntl.flock(state, fcntl.LOCK_SH)
            self._announce()

        if self._followed.get(home) != pid:
            threading.Thread(target=wait, args=[(home / "state").open("rb")], daemon=True).start()
            self._followed[home] = pid

    def _clean_up_after(self, home: Path, pid: int) -> int:
        """Kills what is left and records an exit code, for a shim that was killed or lost its machine."""
        code = _KILLED if self._followed.get(home) == pid else _LOST
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == pid and process.environ().get(_MARK) == str(home):
                    os.killpg(pid, signal.SIGKILL)
                    code = _KILLED
        with contextlib.suppress(OSError), (home / "state").open("a") as state:  # the disk may be full
            state.write(f"{code}\n")
        return code

    def _start(self, launch: Launch, handle: WatchdogHandle) -> Container:
        home = self._home(launch.key)
        found = self._read(home)
        if found and found[1].running:
            return found[1]
        if not found and home.exists():
            _kill_strays(home)
        spec = found[0] if found else self._describe(launch)
        ports = [Port(**port) for port in spec["ports"]]
        for key, other in self._list().items():
            if other.name == spec["name"] and key != launch.key:
                raise EngineError("the name is already in use")
            for port in ports:
                if any(map(port.clashes_with, other.ports)):
                    raise EngineError(f"port {port.published} is already allocated to {other.name}")
        self._followed.pop(home, None)
        if (home / "log").exists():
            self._log_starts[home] = (home / "log").stat()
        handle.wait_until_gone()  # A shim that has just ended may not have closed its socket yet.
        try:
            complaint = _spawn_shim(home, spec, handle)
        finally:
            self._announce()
        found = self._read(home)
        if not found or not (found[1].running or found[1].exit_code is not None):
            raise EngineError(complaint or f"its shim failed; see {home / 'log'}")
        return found[1]

    def _describe(self, launch: Launch) -> dict[str, Any]:
        service = launch.service
        if objection := self.objection(service):
            raise EngineError(objection)
        inherited = {"PATH": os.defpath} | {
            name: os.environ[name] for name in _INHERITED if name in os.environ
        }
        grace_s = service.option("stop_grace_period")
        return ({} if grace_s is None else {"stop_grace_s": grace_s}) | {
            "format": FORMAT,
            "key": launch.key,
            "name": launch.name,
            "revision": launch.revision,
            "argv": argv_of(service),
            "log_bytes": self.log_bytes,
            "stop_signal": stop_signal_of(service),
            "environment": {**inherited, **service.environment, _MARK: str(self._home(launch.key))},
            "ports": [asdict(port) for port in service.ports],
        }

    def _signal(self, home: Path, send: Callable[[int, int], None], number: int) -> None:
        if (found := self._read(home)) and found[1].running:
            # macOS answers EPERM for a group that has only zombies left.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(found[1].pid, number)

    def _delete(self, key: ContainerKey) -> None:
        home = self._home(key)
        self._watchdogs.handle_of(key).clear()
        (home / "state").unlink(missing_ok=True)
        shutil.rmtree(home, ignore_errors=True)
        self._log_starts.pop(home, None)
        self._followed.pop(home, None)
        self._announce()


def _kill_strays(home: Path) -> None:
    """Ends what a `state` that is now lost or damaged has started, so that it does not run twice."""
    shutil.rmtree(home / "state", ignore_errors=True)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(_MARK) == str(home):
                process.kill()


def _size_of(home: Path) -> int:
    total = 0
    for folder, _, names in os.walk(home):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(folder, name).lstat().st_size
    return total


def _read_state(state: BinaryIO) -> tuple[bool, dict[str, Any], list[int]]:
    """Whether the shim lives, what it runs, and the numbers that it has recorded."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(state, fcntl.LOCK_SH | fcntl.LOCK_NB)
            running = False
        except BlockingIOError:
            running = True
        state.seek(0)
        line, *numbers = state.read().splitlines()
        spec = json.loads(line)
        if not isinstance(spec, dict) or (spec.get("format", FORMAT) == FORMAT and _FIELDS - spec.keys()):
            raise ValueError("it is damaged")
        if numbers or not running:
            return running, spec, [int(number) for number in numbers]
        time.sleep(_POLL_S)  # the agent before us died just as it was starting this shim
    raise EngineError(f"the shim of {state.name} does not start")


def _spawn_shim(home: Path, spec: dict[str, Any], handle: WatchdogHandle) -> str:
    """Returns once the service has started, or else with the reason why not."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)  # the environment may hold secrets
    (home / "work").mkdir(exist_ok=True)
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, errors="replace") as complaints:
        with (
            os.fdopen(write_end),
            (home / "state.new").open("w+b") as state,
            (home / "log").open("ab") as log,
        ):
            fcntl.flock(state, fcntl.LOCK_EX)
            state.write(json.dumps(spec).encode() + b"\n")
            state.seek(0)
            (home / "state.new").replace(home / "state")
            arguments, descriptors = [str(home / "work")], [state.fileno(), write_end, log.fileno()]
            with contextlib.ExitStack() as fence:
                if handle.until:
                    listener, lease = handle.listen()
                    descriptors.append(fence.enter_context(listener).fileno())
                    arguments += [str(Path(watchdog.__file__).parent), *lease]
                spawn_script(shim.__file__, arguments, descriptors)
        return complaints.read()
