"""Merges the logs of several containers, line by line."""

import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.client.sessions import Process
from fogorch.errors import FogorchError, UnreachableError
from fogorch.rpc.reports import TaskInfo

MAX_FOLLOWED = 200
_LONGEST_LINE = 2**20
_LOOK_EVERY_S = 1.0
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")

Open = Callable[[TaskInfo, int | None], Process]
Container = tuple[str, int, str]
"""Its service, replica and node."""


@dataclass(frozen=True, slots=True)
class LogLine:
    service: str
    replica: int
    node: str
    text: str
    is_error: bool

    def __str__(self) -> str:
        return f"{self.service}/{self.replica} {self.node} | {_COLOURS.sub('', self.text).expandtabs()}"


class _End(NamedTuple):
    container: Container
    failure: FogorchError | None = None


def read(
    tasks: Sequence[TaskInfo], open_log: Open, tail: int | None, on_trouble: Callable[[str], None]
) -> Iterator[LogLine]:
    """Reads one container after the other, and fails only if none can be read."""
    failures = 0
    if not tasks:
        on_trouble("no such container has started; `fogorch ps` shows how they stand")
    for task in tasks:
        try:
            with open_log(task, tail) as process:
                yield from _lines(task, process)
        except FogorchError as error:
            if (failures := failures + 1) == len(tasks):
                raise
            on_trouble(f"the log of {task.service}/{task.replica} is missing: {error}")


def follow(
    find: Callable[[], Sequence[TaskInfo]],
    open_log: Open,
    tail: int | None,
    on_trouble: Callable[[str], None],
    now: Callable[[], float],
) -> Iterator[LogLine]:
    """It picks up containers as they come. After a broken connection, it goes on from the present."""
    lines = queue.Queue[LogLine | _End](maxsize=1000)
    followed: dict[Container, Process] = {}
    tails: dict[Container, int | None] = {_container(task): tail for task in find()}
    is_over, looked_at = threading.Event(), -_LOOK_EVERY_S + now()

    def put(item: LogLine | _End) -> None:
        while not is_over.is_set():
            with suppress(queue.Full):
                lines.put(item, timeout=_LOOK_EVERY_S)
                return

    def pump(task: TaskInfo, process: Process) -> None:
        try:
            for line in _lines(task, process):
                put(line)
        except FogorchError as error:
            put(_End(_container(task), error))
        else:
            put(_End(_container(task)))

    try:
        while True:
            if now() - looked_at >= _LOOK_EVERY_S:
                with suppress(UnreachableError):
                    for task in (task for task in find() if _container(task) not in followed):
                        with suppress(FogorchError):  # It may have no container yet.
                            if len(followed) < MAX_FOLLOWED:
                                process = followed[_container(task)] = open_log(
                                    task, tails.get(_container(task))
                                )
                                threading.Thread(target=pump, args=(task, process), daemon=True).start()
                looked_at = now()
            with suppress(queue.Empty):
                match lines.get(timeout=_LOOK_EVERY_S):
                    case LogLine() as line:
                        yield line
                    case _End(ended, failure):
                        followed.pop(ended).close()
                        tails[ended] = 0 if failure else None
                        if failure:
                            on_trouble(f"lines of {ended[0]}/{ended[1]} may be missing: {failure}")
    finally:
        is_over.set()
        for process in followed.values():
            process.close()


def _container(task: TaskInfo) -> Container:
    return task.service, task.replica, task.node


def _lines(task: TaskInfo, process: Process) -> Iterator[LogLine]:
    unfinished = {False: b"", True: b""}

    def line(data: bytes, is_error: bool) -> LogLine:
        return LogLine(*_container(task), data.decode(errors="replace").removesuffix("\r"), is_error)

    for data, is_error in process:
        *whole, rest = (unfinished[is_error] + data).split(b"\n")
        if len(rest) >= _LONGEST_LINE:
            whole, rest = [*whole, rest], b""
        unfinished[is_error] = rest
        yield from (line(each, is_error) for each in whole)
    yield from (line(rest, is_error) for is_error, rest in unfinished.items() if rest)
