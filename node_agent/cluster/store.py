"""The seam between the agent and its disk, and the real thing behind it."""

import asyncio
import sqlite3
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from fogorch.core import wire
from fogorch.core.errors import ProtocolError, StoreError

FORMAT = 1

R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Table(Generic[R]):
    name: str
    kind: type[R]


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
    """Writes on a thread of its own: an SD card can take a second to sync, and probes must go on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="store")
        try:
            path.touch(mode=0o600)  # Requests hold passwords. SQLite gives its side files the same mode.
            self._db = sqlite3.connect(path, check_same_thread=False)
            (found,) = self._db.execute("PRAGMA user_version").fetchone()
            if found not in (0, FORMAT):
                raise StoreError(f"{path} has format {found}, and this release reads {FORMAT}")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            if not found:
                self._db.executescript(
                    f"""
                    BEGIN;
                    CREATE TABLE records (kind TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (kind, key));
                    PRAGMA user_version = {FORMAT};
                    COMMIT;
                    """
                )
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot open {path}: {error}") from None

    def load(self, table: Table[R]) -> dict[str, R]:
        return self._select(table, "ORDER BY key")

    async def read(self, table: Table[R], key: str) -> R | None:
        loop = asyncio.get_running_loop()
        return (await loop.run_in_executor(self._writer, self._select, table, "AND key = ?", key)).get(key)

    async def write(self, changes: Changes) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writer, self._commit, changes)

    def close(self) -> None:
        self._writer.shutdown()
        self._db.close()

    def _select(self, table: Table[R], clause: str, *values: str) -> dict[str, R]:
        try:
            rows = self._db.execute(
                f"SELECT key, value FROM records WHERE kind = ? {clause}", [table.name, *values]
            )
            return {key: wire.decode(table.kind, value) for key, value in rows}
        except (sqlite3.Error, ProtocolError) as error:
            raise StoreError(f"cannot read {self._path}: {error}") from None

    def _commit(self, changes: Changes) -> None:
        try:
            with self._db:
                for (table, key), record in changes.items():
                    if record is None:
                        self._db.execute("DELETE FROM records WHERE kind = ? AND key = ?", (table.name, key))
                    else:
                        self._db.execute(
                            "INSERT OR REPLACE INTO records VALUES (?, ?, ?)",
                            (table.name, key, wire.encode(record)),
                        )
        except sqlite3.Error as error:
            raise StoreError(f"cannot write {self._path}: {error}") from None
