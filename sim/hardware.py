"""A simulated machine's clock, disk, meter and worker."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, tzinfo
from random import Random
from typing import Any, TypeVar

import numpy as np

from fogorch.errors import StoreError
from fogorch.learning.arrays import Arrays, Floats
from fogorch.rpc.messages import Nothing
from fogorch.spec.addresses import Address
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.stack import Port
from fogorch.spec.usage import Usage, to_usage
from node_agent.clock import Clock, sleep
from node_agent.monitor.archive import ROW, Archive
from node_agent.monitor.samples import RunningContainer, Sample, Subject
from node_agent.store.tables import LOSSES, Changes, Table
from node_agent.worker import Job
from sim.loop import VirtualLoop
from sim.oom_killer import OomKiller

R = TypeVar("R")
Tables = dict[Table[Any], dict[str, Any]]


class SimClock(Clock):
    calendar_offset_s = 1_800_000_000.0
    """Set it to 0 for a box that boots in 1970."""
    timezone: tzinfo | None = UTC

    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop

    def now(self) -> float:
        return self._loop.now

    def wall(self) -> float:
        return self.now() + self.calendar_offset_s


class SimStore:
    """A crash in the middle of a write may come before or after the write is durable.

    `on_write` is told of each write just before it takes effect, and `on_written` just after.
    """

    half_write_s = (0.0005, 0.005)

    def __init__(self, rng: Random) -> None:
        self.is_full = False
        self.writes = 0
        self.on_write: list[Callable[[Changes], None]] = []
        self.on_written: list[Callable[[Changes], None]] = []
        self.on_damage: list[Callable[[], None]] = []
        self._rng = rng
        self._tables: Tables = {}

    def table(self, table: Table[R]) -> dict[str, R]:
        return self._tables.setdefault(table, {})

    def copy(self) -> Tables:
        return {table: dict(rows) for table, rows in self._tables.items()}

    def damage(self, left: Tables) -> None:
        """Keeps only the rows in `left`, and notes the loss as the real store does.

        No agent may be running.
        """
        self._tables = {table: dict(rows) for table, rows in left.items()}
        self.table(LOSSES)["its disk is damaged"] = Nothing()
        for listener in self.on_damage:
            listener()

    def load(self, table: Table[R]) -> dict[str, R]:
        return dict(sorted(self._tables.get(table, {}).items()))

    async def read(self, table: Table[R], key: str) -> R | None:
        return self.table(table).get(key)

    async def write(self, changes: Changes) -> None:
        await sleep(self._rng.uniform(*self.half_write_s))
        if self.is_full:
            raise StoreError("cannot write: the disk is full")
        for listener in self.on_write:
            listener(changes)
        for (table, key), record in changes.items():
            if record is None:
                self.table(table).pop(key, None)
            else:
                self.table(table)[key] = record
        self.writes += 1
        for listener in self.on_written:
            listener(changes)
        await sleep(self._rng.uniform(*self.half_write_s))


class SimChunkDisk:
    """It takes no time, and is full whenever the store on the same disk is."""

    def __init__(self, store: SimStore) -> None:
        self.files: dict[tuple[str, bytes], bytes] = {}
        self._store = store

    async def run(self, work: Callable[[], R]) -> R:
        return work()

    def spaces(self) -> list[str]:
        return sorted({space for space, _ in self.files})

    def chunks(self, space: str) -> Iterator[tuple[bytes, int]]:
        return ((digest, len(chunk)) for (its, digest), chunk in self.files.items() if its == space)

    def size_of(self, space: str, digest: bytes) -> int:
        return len(self.files.get((space, digest), b""))

    def read(self, space: str, digest: bytes, offset: int, length: int) -> bytes:
        return self.files.get((space, digest), b"")[offset : offset + length]

    def write(self, space: str, chunks: Mapping[bytes, bytes], spare_bytes: int) -> None:
        if self._store.is_full:
            raise StoreError("the disk is full")
        self.files |= {(space, digest): chunk for digest, chunk in chunks.items()}

    def flush(self) -> None:
        """Each write is durable at once."""

    def remove(self, space: str, digest: bytes) -> None:
        self.files.pop((space, digest), None)

    def remove_space(self, space: str) -> None:
        self.files = {key: chunk for key, chunk in self.files.items() if key[0] != space}


class SimArchive(Archive):
    """In memory, and opened only when there is something to keep: an empty SQLite file takes 50 KiB."""

    def __init__(self, cap_bytes: int) -> None:
        self.tick = 0
        self._unopened_cap_bytes = cap_bytes

    def append(self, tick: int, blocks: Mapping[str, Floats]) -> None:
        self._open()
        super().append(tick, blocks)

    def keep_model(self, name: str, tick: int, model: Arrays) -> None:
        self._open()
        super().keep_model(name, tick, model)

    def rows(self, subject: str, start: int, end: int, span: int = 1) -> Floats:
        return np.zeros((0, *ROW)) if self._unopened_cap_bytes else super().rows(subject, start, end, span)

    def model(self, name: str) -> tuple[int, Arrays] | None:
        return None if self._unopened_cap_bytes else super().model(name)

    def size_bytes(self) -> int:
        return 0 if self._unopened_cap_bytes else self._page_bytes * self._one("PRAGMA page_count")

    def close(self) -> None:
        if not self._unopened_cap_bytes:
            super().close()

    def _open(self) -> None:
        if self._unopened_cap_bytes:
            super().__init__(None, self._unopened_cap_bytes)
            self._unopened_cap_bytes = 0


class SimMeter:
    """Reports what `behaviour` says that each container uses, and for the host that plus `load`.

    What does not fit in memory is killed first.
    """

    arch = "amd64"
    os = "linux"

    def __init__(self, capacity: Resources, oom_killer: OomKiller) -> None:
        self.capacity = capacity
        self._oom_killer = oom_killer
        self.load = Resources()
        self.behaviour: Callable[[Subject], Usage] = lambda _: {"cpu": 0, "memory": 0}
        self.throttled: Callable[[Subject], float] = lambda _: 0
        self.distance: Callable[[Address], float | None] = lambda _: None

    async def read(self, running: Mapping[Subject, RunningContainer]) -> Sample:
        if not running:
            return Sample(to_usage(self.load))
        containers = {subject: self.behaviour(subject) for subject in running}
        pressure, killed = self._oom_killer.enforce(
            containers, self.load.memory_bytes, self.capacity.memory_bytes
        )
        host = dict(to_usage(self.load))
        for usage in containers.values():
            for axis in AXES:
                host[axis] += usage.get(axis, 0)
        return Sample(
            host, containers, {subject: self.throttled(subject) for subject in containers}, pressure, killed
        )

    def port_in_use(self, port: Port) -> bool:
        return False

    async def round_trip_s(self, address: Address, timeout_s: float) -> float | None:
        found = self.distance(address)
        await asyncio.sleep(min(timeout_s, timeout_s if found is None else found))
        return found if found is not None and found <= timeout_s else None


class SimWorker:
    """Does each job on the spot, after `delay_s`. `tamper` can spoil the result."""

    def __init__(self) -> None:
        self.jobs = 0
        self.delay_s = 0.0
        self.tamper: Callable[[Arrays, Arrays], Arrays] = lambda _, result: result

    async def wait_for(self, blocking: Callable[[], R]) -> R:
        return blocking()

    async def compute(self, job: Job, arrays: Arrays) -> Arrays:
        if self.delay_s:
            await asyncio.sleep(self.delay_s)
        self.jobs += 1
        return self.tamper(arrays, job(arrays))

    async def rest(self) -> None:
        """Holds nothing."""
