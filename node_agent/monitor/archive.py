"""This node's past samples and its models, in an SQLite file of bounded size. Its methods block.

Time is a count of rows, the tick, which goes on from one run of the agent to the next. So no jump of a clock
can reorder or expire anything. A row has each metric's mean and peak, and NaN where that is unknown.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fogorch.errors import StoreError
from fogorch.learning.arrays import Arrays, Floats, from_bytes, mean_of_known, to_bytes
from fogorch.spec.usage import METRICS

FORMAT = 1
ROW = (2, len(METRICS))
HOUR = 60
KEPT = {1: 7 * 24 * HOUR, HOUR: 90 * 24 * HOUR}
"""For how many ticks rows are kept. The key is the number of ticks that each row covers."""

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE clock (tick INTEGER NOT NULL);
    CREATE TABLE blocks (span INTEGER, first INTEGER, subject TEXT, data BLOB NOT NULL);
    CREATE UNIQUE INDEX blocks_by_age ON blocks (span, first, subject);
    CREATE TABLE models (name TEXT PRIMARY KEY, tick INTEGER NOT NULL, data BLOB NOT NULL);
    INSERT INTO clock VALUES (0);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_SPARE_PAGES = 16


class Archive:
    """Without a path, it lasts as long as the object. When it is full, the oldest fine rows go first."""

    def __init__(self, path: Path | None, cap_bytes: int) -> None:
        self._name = path or "the samples"
        try:
            if path:
                path.touch(mode=0o600)
            self._db = sqlite3.connect(path or ":memory:", check_same_thread=False)
            if (found := self._one("PRAGMA user_version")) not in (0, FORMAT):
                raise StoreError(f"{path} has format {found}, and this release reads {FORMAT}")
            self._db.executescript("PRAGMA journal_mode = TRUNCATE; PRAGMA cache_size = -256")
            if not found:
                self._db.executescript(_SCHEMA)
            self._page_bytes = self._one("PRAGMA page_size")
            self._max_pages = cap_bytes // self._page_bytes
            if self._one("PRAGMA page_count") > self._max_pages:  # The cap has been lowered.
                with self._db:
                    self._make_room(0)
                self._db.execute("VACUUM")
            self._db.execute(f"PRAGMA max_page_count = {self._max_pages}")
            self.tick = self._one("SELECT tick FROM clock")
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot open {self._name}: {error}") from None

    def append(self, tick: int, blocks: Mapping[str, Floats]) -> None:
        """Each subject's rows end just before `tick`. On the hour, that hour is rolled up."""
        self.tick = tick
        with self._errors(), self._db:
            self._db.execute("UPDATE clock SET tick = ?", [tick])
            for subject, rows in blocks.items():
                self._insert(1, tick - len(rows), subject, rows)
            if tick % HOUR == 0:
                query = "SELECT DISTINCT subject FROM blocks WHERE span = 1 AND first >= ?"
                for (subject,) in self._db.execute(query, [tick - HOUR]).fetchall():
                    self._insert(HOUR, tick - HOUR, subject, roll_up(self.rows(subject, tick - HOUR, tick)))
                for span, kept in KEPT.items():
                    self._db.execute(
                        "DELETE FROM blocks WHERE span = ? AND first < ?", (span, tick - kept - HOUR)
                    )
                self._db.execute("DELETE FROM models WHERE tick < ?", [tick - KEPT[1]])

    def rows(self, subject: str, start: int, end: int, span: int = 1) -> Floats:
        """Returns the rows from the subject's first at or after `start`, up to `end`. Gaps are NaN."""
        query = "SELECT first, data FROM blocks WHERE span = ? AND first >= ? AND subject = ? ORDER BY first"
        with self._errors():
            blocks = self._db.execute(query, (span, start - HOUR, subject)).fetchall()
            origin = blocks[0][0] if blocks else end
            rows = np.full(((end - origin) // span, *ROW), np.nan)
            for first, data in blocks:
                place = rows[(first - origin) // span :]
                block = np.frombuffer(data, "<f4").reshape(-1, *ROW)[: len(place)]
                place[: len(block)] = block
        return rows[max(0, -((origin - start) // span)) :]

    def keep_model(self, name: str, tick: int, model: Arrays) -> None:
        data = to_bytes(model)
        with self._errors(), self._db:
            self._db.execute("DELETE FROM models WHERE name = ?", [name])
            self._make_room(len(data))
            self._db.execute("INSERT INTO models VALUES (?, ?, ?)", (name, tick, data))

    def model(self, name: str) -> tuple[int, Arrays] | None:
        """Returns the tick at which the model was fitted, and the model."""
        with self._errors():
            found = self._db.execute("SELECT tick, data FROM models WHERE name = ?", [name]).fetchone()
            return (found[0], from_bytes(found[1])) if found else None

    def close(self) -> None:
        self._db.close()

    def _insert(self, span: int, first: int, subject: str, rows: Floats) -> None:
        data = rows.astype("<f4").tobytes()
        self._make_room(len(data))
        self._db.execute("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?)", (span, first, subject, data))

    def _make_room(self, size_bytes: int) -> None:
        allowed = self._max_pages - _SPARE_PAGES - 1.01 * size_bytes / self._page_bytes
        for table, order in (("blocks", "span, first"), ("models", "tick")):
            oldest = (
                f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} ORDER BY {order} LIMIT 4)"
            )
            while self._one("PRAGMA page_count") - self._one("PRAGMA freelist_count") > allowed:
                if not self._db.execute(oldest).rowcount:
                    break

    def _one(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError, BadZipFile) as error:
            raise StoreError(f"cannot use {self._name}: {error}") from None


def roll_up(rows: Floats) -> Floats:
    """One row for many: the mean of their means, and the highest of their peaks."""
    return np.stack([mean_of_known(rows[:, 0]), np.fmax.reduce(rows[:, 1], initial=np.nan)])
