"""The seam between the agent and its disk, and the real thing behind it."""

import asyncio
import logging
import sqlite3
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from fogorch.codec import wire
from fogorch.errors import ProtocolError, StoreError
from fogorch.rpc.messages import Nothing
from node_agent.store import statefile

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)

R = TypeVar("R")
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Table(Generic[R]):
    name: str
    kind: type[R]


@dataclass(frozen=True, slots=True)
class StoredNumber:
    """Such as a fencing token or a purge number."""

    number: int


LOSSES = Table("losses", Nothing)
"""Each key says how this node came to forget something. It stays until the node has recovered."""

Changes = Mapping[tuple[Table[Any], str], object | None]
"""New records by table and key. None deletes."""


class Store(Protocol):
    def load(self, table: Table[R]) -> dict[str, R]:
        """The whole table, in the order of its keys. For start-up only."""

    async def read(self, table: Table[R], key: str) -> R | None:
        """For records that are too large to be kept in memory."""

    async def write(self, changes: Changes) -> None:
        """Makes all of the changes durable or, raising `StoreError`, none."""


class SqliteStore:
    """Writes on a thread of its own: an SD card can take a second to sync, and probes must go on.

    It opens whatever it finds, but for a newer format, and notes in `LOSSES` what was wrong. While the file
    cannot be written or made anew, what could be read is served from memory, and each write tries again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._inode: int | None = None
        """That of the file, unless the records are in memory."""
        with suppress(OSError):
            statefile.finish_rebuild(path)
        self._is_file_sound = not statefile.examine(path)
        self._db = statefile.blank()
        if self._is_file_sound:
            with suppress(sqlite3.Error, OSError):
                self._attach()
        if self._inode is None:
            self._note(statefile.examine(path, into=self._db))
            with suppress(sqlite3.Error, OSError):
                self._return_to_disk()

    def load(self, table: Table[R]) -> dict[str, R]:
        return _select(self._db, self._path, table, "ORDER BY key")

    async def read(self, table: Table[R], key: str) -> R | None:
        def select() -> R | None:
            with suppress(StoreError):
                return _select(self._db, self._path, table, "AND key = ?", key).get(key)
            return None

        return await asyncio.get_running_loop().run_in_executor(self._writer, select)

    async def write(self, changes: Changes) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writer, self._write, changes)

    def close(self) -> None:
        self._writer.shutdown()
        self._db.close()

    def _write(self, changes: Changes) -> None:
        try:
            if self._inode is not None and self._inode != (self._path.exists() and self._path.stat().st_ino):
                self._leave_disk("it was removed or replaced while in use")
            if self._inode is None:
                self._return_to_disk()
            with self._db:
                for (table, key), record in changes.items():
                    statefile.put(self._db, table.name, key, None if record is None else wire.encode(record))
                self._db.execute("UPDATE tally SET commits = commits + 1")
            statefile.witness(self._path, statefile.commits_in(self._db))
        except (sqlite3.Error, OSError) as error:
            if self._inode is not None and getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                self._leave_disk("")
            raise StoreError(f"cannot write {self._path}: {error}") from None

    def _attach(self) -> None:
        db = sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=rw", uri=True, check_same_thread=False)
        try:
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            db.executescript("BEGIN; UPDATE tally SET commits = commits + 1; ROLLBACK")
            self._inode = self._path.stat().st_ino
        except (sqlite3.Error, OSError):
            db.close()
            raise
        self._db.close()
        self._db = db

    def _leave_disk(self, why: str) -> None:
        old, self._db, self._inode, self._is_file_sound = self._db, statefile.blank(), None, False
        log.error("%s is made anew: %s", self._path, why or "it is damaged")
        damage = "it cannot be read"
        with closing(old), suppress(sqlite3.Error, StoreError):
            damage = statefile.examine_open(old, self._path, self._db)
        self._note(damage)

    def _return_to_disk(self) -> None:
        if self._is_file_sound:
            try:
                return self._attach()
            except sqlite3.Error as error:
                if statefile.is_disk_trouble(error):
                    raise
        statefile.rebuild(self._path, self._db)
        self._is_file_sound = True
        return self._attach()

    def _note(self, damage: str) -> None:
        with self._db:
            if damage:
                statefile.put(self._db, LOSSES.name, f"{self._path.name}: {damage}", b"")


def create(path: Path) -> None:
    """For a node that is about to be enrolled. From then on, a missing file is a loss."""
    try:
        with closing(statefile.blank()) as db:
            statefile.rebuild(path, db)
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"cannot make {path}: {error}") from None


def peek(path: Path, table: Table[R]) -> dict[str, R]:
    """Reads a file that an agent may be using, and mends nothing."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as db:
            statefile.format_of(db, path, statefile.FORMAT)
            return _select(db, path, table, "ORDER BY key")
    except sqlite3.Error as error:
        raise StoreError(f"cannot open {path}: {error}") from None


def _select(db: sqlite3.Connection, path: Path, table: Table[R], clause: str, *values: str) -> dict[str, R]:
    query = f"SELECT key, CAST(value AS BLOB) FROM records WHERE kind = ? {clause}"
    try:
        rows = db.execute(query, [table.name, *values])
        return {key: wire.decode(table.kind, value) for key, value in rows}
    except (sqlite3.Error, ProtocolError) as error:
        raise StoreError(f"cannot read {path}: {error}") from None
