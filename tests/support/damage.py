"""What can happen to an agent's `state.sqlite` while the agent is down."""

import shutil
import sqlite3
from contextlib import closing
from random import Random

_PAGE_BYTES = 4096


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def delete(path):
    for file in path.parent.glob(f"{path.stem}.*"):
        shutil.rmtree(file) if file.is_dir() else file.unlink()


def empty(path):
    delete(path)
    path.touch()


def truncate(path):
    run_sql(path, "PRAGMA wal_checkpoint")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])


def fill_with_noise(path):
    for file in path.parent.glob(f"{path.stem}.*"):
        file.write_bytes(Random(0).randbytes(file.stat().st_size))


def spoil_a_page(path):
    run_sql(path, "PRAGMA wal_checkpoint")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2 // _PAGE_BYTES * _PAGE_BYTES)
        file.write(Random(0).randbytes(_PAGE_BYTES))


def change_a_row(path):
    """It still decodes."""
    run_sql(path, "UPDATE records SET value = x'' WHERE rowid = (SELECT max(rowid) FROM records)")


def drop_a_row(path):
    run_sql(path, "DELETE FROM records WHERE rowid = (SELECT max(rowid) FROM records)")


def put_a_folder(path):
    delete(path)
    (path / "lost+found").mkdir(parents=True)
