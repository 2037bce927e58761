"""Records in SQLite or PostgreSQL. Transactions block, and run one at a time, even across controllers."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fogorch.codec import wire
from fogorch.codec.tags import TAGS
from fogorch.errors import StoreError
from fogorch.extras import needing

FORMAT = 1

R = TypeVar("R")

_LOCK = 0x666F676F
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS fogorch_format (version INTEGER NOT NULL, cluster TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS fogorch_records "
    "(kind TEXT, name TEXT, data BYTEA NOT NULL, PRIMARY KEY (kind, name))",
)


class Records:
    """One transaction. A record is a message of `protos/`, filed by its tag and a name."""

    def __init__(self, execute: Callable[..., Any]) -> None:
        self._execute = execute

    def get(self, kind: type[R], name: str = "") -> R | None:
        """Raises `ProtocolError` if it is damaged beyond reading."""
        query = "SELECT data FROM fogorch_records WHERE kind = ? AND name = ?"
        row = self._execute(query, TAGS[kind], name).fetchone()
        return wire.decode(kind, bytes(row[0])) if row else None

    def all(self, kind: type[R]) -> dict[str, R]:
        rows = self._execute("SELECT name, data FROM fogorch_records WHERE kind = ?", TAGS[kind])
        return {name: wire.decode(kind, bytes(data)) for name, data in sorted(rows)}

    def sizes(self, kind: type, prefix: str = "") -> dict[str, int]:
        """The size of each record whose name starts with `prefix`. The records are not read."""
        query = "SELECT name, length(data) FROM fogorch_records WHERE kind = ? AND substr(name, 1, ?) = ?"
        return dict(sorted(self._execute(query, TAGS[kind], len(prefix), prefix)))

    def put(self, record: object, name: str = "") -> None:
        query = "INSERT INTO fogorch_records VALUES (?, ?, ?) "
        query += "ON CONFLICT (kind, name) DO UPDATE SET data = excluded.data"
        self._execute(query, TAGS[type(record)], name, wire.encode(record))

    def delete(self, kind: type, name: str) -> None:
        self._execute("DELETE FROM fogorch_records WHERE kind = ? AND name = ?", TAGS[kind], name)

    def clear(self, kind: type) -> None:
        self._execute("DELETE FROM fogorch_records WHERE kind = ?", TAGS[kind])


@dataclass(eq=False, repr=False)
class Database:
    """After a failure it connects anew for the next transaction."""

    _connect: Callable[[], Any]
    _errors: type[Exception]
    _begin: tuple[str, ...]
    _placeholder: str
    _connection: Any = None

    @classmethod
    def sqlite(cls, path: Path | None) -> "Database":
        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            return connection

        return cls(connect, sqlite3.Error, ("BEGIN IMMEDIATE",), "?")

    @classmethod
    def postgres(cls, url: str) -> "Database":
        with needing("postgres", "PostgreSQL"):
            import psycopg
        # The server ends the transaction of a frozen controller, so that it cannot hold up the other.
        begin = (
            "BEGIN",
            "SET LOCAL idle_in_transaction_session_timeout = '5s'",
            f"SELECT pg_advisory_xact_lock({_LOCK})",
        )
        options: dict[str, Any] = {"autocommit": True, "connect_timeout": 5, "tcp_user_timeout": 15_000}
        return cls(lambda: psycopg.connect(url, **options), psycopg.Error, begin, "%s")

    def prepare(self, cluster: str) -> None:
        with self.transaction():
            for statement in _SCHEMA:
                self._execute(statement)
            found = self._execute("SELECT version, cluster FROM fogorch_format").fetchone()
            if not found:
                self._execute("INSERT INTO fogorch_format VALUES (?, ?)", FORMAT, cluster)
            elif found[0] != FORMAT:
                raise StoreError(f"the database has format {found[0]}, and this release reads {FORMAT}")
            elif found[1] != cluster:
                raise StoreError("the database belongs to another cluster")

    @contextmanager
    def transaction(self) -> Iterator[Records]:
        try:
            self._connection = self._connection or self._connect()
            for statement in self._begin:
                self._execute(statement)
            try:
                yield Records(self._execute)
                self._connection.commit()
            finally:
                with suppress(self._errors):
                    self._connection.rollback()
        except self._errors as error:
            self.close()
            raise StoreError(f"cannot use the database: {str(error).strip().partition(chr(10))[0]}") from None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _execute(self, query: str, *values: object) -> Any:
        return self._connection.execute(query.replace("?", self._placeholder), values)
