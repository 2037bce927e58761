import asyncio
import sqlite3
from contextlib import closing

import pytest

from fogorch.core.errors import StoreError
from fogorch.core.messages import Query
from node_agent.clock import Clock
from node_agent.cluster.journal import Journal
from node_agent.cluster.store import SqliteStore, Table

NOTES = Table("notes", Query)


def test_what_was_written_is_there_after_a_restart(tmp_path):
    with closing(SqliteStore(tmp_path / "db")) as store:
        asyncio.run(
            store.write({(NOTES, "b"): Query("2"), (NOTES, "a"): Query("1"), (NOTES, "c"): Query("3")})
        )
        asyncio.run(store.write({(NOTES, "c"): None}))
    with closing(SqliteStore(tmp_path / "db")) as store:
        assert list(store.load(NOTES).items()) == [("a", Query("1")), ("b", Query("2"))]


def test_a_write_that_fills_the_disk_stores_nothing_and_is_retried_whole(tmp_path):
    async def story(store):
        journal = Journal(store, Clock())
        store._db.execute("PRAGMA max_page_count = 8")
        journal.put(NOTES, "small", Query("1"))
        journal.put(NOTES, "large", Query("x" * 100_000))
        with pytest.raises(StoreError, match="full"):
            await journal.flush()
        assert (store.load(NOTES), bool(journal.failure)) == ({}, True)
        store._db.execute("PRAGMA max_page_count = 1000")
        await journal.flush()
        assert (list(store.load(NOTES)), journal.failure) == (["large", "small"], None)

    with closing(SqliteStore(tmp_path / "db")) as store:
        asyncio.run(story(store))


def test_a_newer_or_damaged_file_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 99")
    (tmp_path / "damaged").write_text("not a database " * 100)
    for name, cause in (("newer", "has format 99"), ("damaged", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=cause):
            SqliteStore(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
