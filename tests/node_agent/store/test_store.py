import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from fogorch.errors import StoreError
from fogorch.rpc.messages import Query
from node_agent.store.tables import LOSSES, SqliteStore, Table, create
from node_agent.store.write_buffer import WriteBuffer
from tests.support import damage, hosts

NOTES = Table("notes", Query)
WRITTEN = {f"{number:03}": Query(f"{number} " * 50) for number in range(300)}


@pytest.fixture
def path(tmp_path):
    """A file of some twenty pages, which holds `WRITTEN`."""
    path = tmp_path / "state.sqlite"
    create(path)
    write(path, WRITTEN)
    return path


def write(path, notes):
    with closing(SqliteStore(path)) as store:
        asyncio.run(store.write({(NOTES, key): note for key, note in notes.items()}))


def read(path):
    with closing(SqliteStore(path)) as store:
        return store.load(NOTES), " ".join(store.load(LOSSES))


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
        buffer = WriteBuffer(store)
        store._db.execute("PRAGMA max_page_count = 8")
        buffer.put(NOTES, "small", Query("1"))
        buffer.put(NOTES, "large", Query("x" * 100_000))
        with pytest.raises(StoreError, match="full"):
            await buffer.flush()
        assert (store.load(NOTES), bool(buffer.failure)) == ({}, True)
        store._db.execute("PRAGMA max_page_count = 1000")
        await buffer.flush()
        assert (list(store.load(NOTES)), buffer.failure) == (["large", "small"], None)

    with closing(SqliteStore(tmp_path / "db")) as store:
        asyncio.run(story(store))


def test_a_newer_file_is_refused_and_left_alone(path):
    damage.run_sql(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="has format 99"):
        SqliteStore(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("harm", "finding", "least_kept"),
    [
        (damage.delete, "is missing", 0),
        (damage.empty, "is empty", 0),
        (damage.put_a_folder, "is not a file", 0),
        (damage.fill_with_noise, "cannot be read", 0),
        (damage.truncate, "is damaged", 150),
        (damage.spoil_a_page, "is damaged", 270),
        (damage.change_a_row, "is damaged", 299),
        (damage.drop_a_row, "is damaged", 299),
    ],
)
def test_damage_is_named_and_what_is_sound_is_kept(path, harm, finding, least_kept):
    harm(path)
    write(path, {"new": Query("1")})
    notes, losses = read(path)
    assert finding in losses
    assert notes.pop("new") == Query("1")
    assert notes.items() <= WRITTEN.items()
    assert len(notes) >= least_kept


def test_no_changed_byte_goes_unnoticed_or_stops_the_store(path):
    rng, sound = Random(0), path.read_bytes()
    for position in [*range(0, 64, 6), *range(3800, 4096, 40), *rng.sample(range(len(sound)), 10)]:
        damage.delete(path)
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 0x84]) + sound[position + 1 :])
        write(path, {"000": WRITTEN["000"]})
        notes, losses = read(path)
        assert notes.items() <= WRITTEN.items() if losses else notes == WRITTEN, position


def test_an_older_copy_is_noticed_even_from_before_the_last_repair(path):
    write(path, {"a": Query("1")})
    older = path.read_bytes()
    path.unlink()
    write(path, {"b": Query("2")})
    path.write_bytes(older)
    notes, losses = read(path)
    assert (notes, "an older copy" in losses) == (WRITTEN | {"a": Query("1")}, True)


@pytest.mark.parametrize(("lost", "is_harmless"), [("-wal", False), ("-shm", True)])
def test_a_side_file_that_a_killed_agent_left_is_replaced_by_a_folder(
    path, tmp_path_factory, lost, is_harmless
):
    with closing(SqliteStore(path)) as store:
        asyncio.run(store.write({(NOTES, "a"): Query("1")}))
        left = Path(shutil.copytree(path.parent, tmp_path_factory.mktemp("left") / "node"), path.name)
    Path(f"{left}{lost}").unlink()
    Path(f"{left}{lost}").mkdir()
    write(left, {"b": Query("2")})
    notes, losses = read(left)
    assert ("a" in notes, "b" in notes, not losses) == (is_harmless, True, is_harmless)


def test_one_damaged_file_is_kept_and_no_more(path):
    for _ in range(3):
        damage.drop_a_row(path)
        spoilt = path.read_bytes()
        read(path)
    assert [file.name for file in path.parent.glob("*.old")] == ["state.sqlite.old"]
    assert Path(f"{path}.old").read_bytes() == spoilt


@pytest.mark.parametrize("renames", range(4))
def test_a_crash_during_a_repair_loses_nothing_more(path, monkeypatch, renames):
    class Crash(BaseException):
        pass

    def rename_or_crash(source, target):
        if next(done) == renames:
            raise Crash
        os.rename(source, target)  # noqa: PTH104

    damage.drop_a_row(path)
    done = iter(range(99))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename_or_crash)
        with pytest.raises(Crash):
            SqliteStore(path)
    notes, losses = read(path)
    assert (len(notes), "is damaged" in losses) == (299, True)


def test_a_file_that_is_removed_while_in_use_is_written_again(path):
    with closing(SqliteStore(path)) as store:
        damage.delete(path)
        asyncio.run(store.write({(NOTES, "a"): Query("1")}))
    assert read(path) == (WRITTEN | {"a": Query("1")}, "")


def start_on_a_bad_disk(source, disk, trouble, is_damaged):
    """Runs with mounts of its own."""
    subprocess.run(["mount", "--types=tmpfs", "--options=size=1m", "disk", disk], check=True)
    path = Path(shutil.copy(source, disk))
    if is_damaged:
        damage.drop_a_row(path)
    if trouble == "full":
        subprocess.run(["cp", "/dev/zero", f"{disk}/ballast"], capture_output=True)
    else:
        subprocess.run(["mount", "--options=remount,ro", disk], check=True)
    with closing(SqliteStore(path)) as store:
        assert (len(store.load(NOTES)), bool(store.load(LOSSES))) == (300 - is_damaged, is_damaged)
        with pytest.raises(StoreError, match="cannot write"):
            asyncio.run(store.write({(NOTES, "refused"): Query("1")}))
        subprocess.run(["mount", "--options=remount,rw,size=9m", disk], check=True)
        asyncio.run(store.write({(NOTES, "a"): Query("1")}))
    notes, losses = read(path)
    assert (notes.keys() - WRITTEN, len(notes), bool(losses)) == ({"a"}, 301 - is_damaged, is_damaged)


def test_the_store_opens_on_a_full_or_read_only_disk_and_writes_once_it_can(path, tmp_path_factory):
    if reason := hosts.missing():
        pytest.skip(reason)
    cases = [(trouble, is_damaged) for trouble in ("full", "read-only") for is_damaged in (False, True)]
    script = f"""
import runpy, sys
for case in {cases}:
    runpy.run_path({__file__!r})["start_on_a_bad_disk"](*sys.argv[1:], *case)
"""
    argv = ["unshare", "--mount", sys.executable, "-c", script, path, tmp_path_factory.mktemp("disk")]
    done = subprocess.run(argv, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
