"""One contract for SQLite and PostgreSQL."""

import contextlib
import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from controller.database import Database
from controller.estimator.releases import MAX_VERSIONS, CurrentRelease
from controller.estimator.rounds import MAX_ROUNDS, LastSeen, Policy, Rounds
from fogorch.errors import StoreError
from fogorch.learning import models
from fogorch.learning.estimator.network import untrained
from fogorch.learning.messages import Model


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path):
    """Each call stands for another controller on the same database."""
    place = (
        request.getfixturevalue("postgres").new_database() if request.param == "postgres" else tmp_path / "db"
    )

    def connect(cluster="ours"):
        database = cleanup.enter_context(contextlib.closing(getattr(Database, request.param)(place)))
        database.prepare(cluster)
        return database

    with contextlib.ExitStack() as cleanup:
        yield connect


def test_records_are_filed_by_kind_and_by_any_name(connect):
    odd = "'; DROP TABLE fogorch_records; -- ? %s"
    with connect().transaction() as records:
        for record, name in (
            (LastSeen(1), "a"),
            (LastSeen(2), odd),
            (LastSeen(3), "a"),
            (CurrentRelease(4, 5), "a"),
        ):
            records.put(record, name)
    with connect().transaction() as records:
        assert records.all(LastSeen) == {"a": LastSeen(3), odd: LastSeen(2)}
        records.delete(LastSeen, "a")
        assert (records.get(LastSeen, "a"), records.get(LastSeen, odd)) == (None, LastSeen(2))
        records.clear(LastSeen)
        assert (records.all(LastSeen), records.all(CurrentRelease)) == ({}, {"a": CurrentRelease(4, 5)})


def test_a_transaction_that_fails_leaves_nothing(connect):
    database = connect()
    with contextlib.suppress(LookupError), database.transaction() as records:
        records.put(LastSeen(1))
        raise LookupError
    with database.transaction() as records:
        assert records.get(LastSeen) is None


def test_controllers_that_start_and_write_at_once_lose_nothing(connect):
    def count(_):
        database = connect()
        for _ in range(20):
            with database.transaction() as records:
                records.put(LastSeen((records.get(LastSeen) or LastSeen(0)).at + 1))

    with ThreadPoolExecutor() as pool:
        list(pool.map(count, range(3)))
    with connect().transaction() as records:
        assert records.get(LastSeen) == LastSeen(60)


def test_old_versions_and_rounds_go_but_never_the_first_or_a_pinned_one(connect):
    first, hours = untrained(), itertools.count(1)

    def attended():
        rounds = Rounds(records, first, Policy(), 3600 * next(hours))
        rounds.check_in("zone")
        rounds.cancel("it is over")
        rounds.save()
        return rounds

    with connect().transaction() as records:
        for number in range(MAX_ROUNDS + 10):
            rounds = attended()
            if number < MAX_VERSIONS + 10:
                rounds.releases.add(models.pack(first))
        kept = [0, *range(11, MAX_VERSIONS + 11)]
        assert sorted(map(int, records.all(Model))) == [v.number for v in rounds.releases.versions()] == kept
        assert len(rounds.history()) == MAX_ROUNDS

        rounds.releases.choose(11, pinned=True)
        later = attended()
        assert (later.current.number, later.releases.release().number) == (rounds.current.number, 11)


def test_the_database_of_another_cluster_is_refused(connect):
    connect()
    with pytest.raises(StoreError, match="belongs to another cluster"):
        connect("theirs")


def test_a_later_format_is_refused(tmp_path):
    with contextlib.closing(Database.sqlite(tmp_path / "db")) as database:
        database.prepare("ours")
        with contextlib.closing(sqlite3.connect(tmp_path / "db")) as raw, raw:
            raw.execute("UPDATE fogorch_format SET version = 2")
        with pytest.raises(StoreError, match="has format 2, and this release reads 1"):
            database.prepare("ours")


def test_a_controller_that_freezes_in_a_transaction_does_not_hold_up_the_other(postgres):
    url = postgres.new_database()
    with (
        contextlib.closing(Database.postgres(url)) as frozen,
        contextlib.closing(Database.postgres(url)) as other,
    ):

        def freeze():
            with frozen.transaction() as late:
                late.put(LastSeen(1))
                with other.transaction() as records:
                    records.put(LastSeen(2))

        frozen.prepare("ours")
        with pytest.raises(StoreError, match="cannot use the database"):
            freeze()
        with frozen.transaction() as records:
            assert records.get(LastSeen) == LastSeen(2)


def test_a_controller_carries_on_after_the_server_has_restarted(postgres):
    with contextlib.closing(Database.postgres(postgres.new_database())) as database:
        database.prepare("ours")
        with database.transaction() as records:
            records.put(LastSeen(1))
        postgres.stop()
        postgres.start()
        with pytest.raises(StoreError, match="cannot use the database"), database.transaction():
            pass
        with database.transaction() as records:
            assert records.get(LastSeen) == LastSeen(1)
