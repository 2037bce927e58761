"""Runs a command beside a service, for `fogorch exec`."""

import asyncio
import contextlib
import os
import signal
import termios
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from node_agent.runtime.descriptors import END_OF_INPUT, AsyncDescriptor
from node_agent.runtime.interface import Output

_POLL_S = 0.02
_HANG_UP_S = 1.0


class ProcessExecution:
    def __init__(
        self, argv: Sequence[str], folder: Path, environment: Mapping[str, str], *, tty: bool, stdin: bool
    ) -> None:
        self._tty = tty
        self._stdin = stdin
        self._code: int | None = None
        actions: list[tuple[object, ...]]
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:

            def connect(ours: int, other: int) -> AsyncDescriptor:
                theirs.callback(os.close, other)
                return undo.enter_context(contextlib.closing(AsyncDescriptor(ours)))

            if tty:
                master, terminal = os.openpty()
                self._input = connect(master, terminal)
                self._outputs = [self._input]
                # Opened by name, so that it becomes the new session's controlling terminal.
                actions = [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(terminal), os.O_RDWR, 0)]
                actions += [(os.POSIX_SPAWN_DUP2, 0, target) for target in (1, 2)]
                environment = {"TERM": "xterm", **environment}
            else:
                pipes = [os.pipe()[::-1], os.pipe(), os.pipe()]
                self._input, *self._outputs = (connect(*pipe) for pipe in pipes)
                actions = [(os.POSIX_SPAWN_DUP2, pipe[1], target) for target, pipe in enumerate(pipes)]
            # posix_spawn cannot change the folder.
            command = ["sh", "-c", 'cd "$0" && exec "$@"', str(folder), *argv]
            defaults = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ)
            self._pid = os.posix_spawn(
                "/bin/sh", command, environment, file_actions=actions, setsid=True, setsigdef=defaults
            )
            undo.pop_all()
        if not stdin and not tty:
            self._input.close()

    async def output(self) -> AsyncIterator[Output]:
        reads = {asyncio.create_task(stream.read()): stream for stream in self._outputs}
        try:
            while reads:
                had_ended = self._has_ended()
                done, _ = await asyncio.wait(reads, timeout=_HANG_UP_S, return_when=asyncio.FIRST_COMPLETED)
                if had_ended and not done:
                    return  # A child that it left behind holds the pipes.
                for read in [read for read in reads if read in done]:
                    stream = reads.pop(read)
                    if data := read.result():
                        yield Output(data, is_error=stream is not self._outputs[0])
                        reads[asyncio.create_task(stream.read())] = stream
        finally:
            for read in reads:
                read.cancel()

    async def write(self, data: bytes) -> None:
        if self._stdin and (data or self._tty):
            await self._input.write(data or END_OF_INPUT)
        elif self._stdin:
            self._input.close()

    async def resize(self, rows: int, columns: int) -> None:
        if self._tty and self._input.is_open:
            with contextlib.suppress(OverflowError, termios.error):
                termios.tcsetwinsize(self._input.descriptor, (rows, columns))

    async def exit_code(self) -> int:
        while not self._has_ended():  # noqa: ASYNC110 - or it would take a thread
            await asyncio.sleep(_POLL_S)
        assert self._code is not None
        return self._code

    async def close(self) -> None:
        for stream in (self._input, *self._outputs):
            stream.close()
        for number in (signal.SIGHUP, signal.SIGKILL):
            if not self._has_ended():
                with contextlib.suppress(ProcessLookupError, PermissionError, TimeoutError):
                    os.killpg(self._pid, number)
                    await asyncio.wait_for(self.exit_code(), _HANG_UP_S)

    def _has_ended(self) -> bool:
        if self._code is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._code = code if code >= 0 else 128 - code
        return self._code is not None
