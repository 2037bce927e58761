"""The file behind the store: how damage to it is noticed, what can be saved, and how it is made anew.

SQLite notices neither a changed value nor a file that has gone back in time, as it does when its log is lost.
So each row has a checksum, a tally sums them and counts the commits, and a witness beside the file repeats
that count. The witness is written after each commit and never synced, so it is never ahead of a sound file.
"""

import os
import shutil
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from fogorch.codec import files
from fogorch.errors import StoreError

FORMAT = 1

_LAST_FORMAT = 999
"""A higher number is noise, and no release's."""
_LAST_ROWID = 2**48
_SIDE_FILES = ("-wal", "-shm", "-journal", "")
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (kind TEXT, key TEXT, checksum INTEGER, value BLOB, PRIMARY KEY (kind, key));
    CREATE TABLE tally (commits INTEGER, checksums INTEGER);
    INSERT INTO tally VALUES (0, 0);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


def checksum(kind: str, key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{kind}\0{key}\0".encode()))


def blank() -> sqlite3.Connection:
    """Returns an empty database in memory."""
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.executescript(_SCHEMA)
    return db


def put(db: sqlite3.Connection, kind: str, key: str, value: bytes | None) -> None:
    """Writes a row within the caller's transaction. A value of None deletes the row."""
    old = db.execute("SELECT checksum FROM records WHERE kind = ? AND key = ?", (kind, key)).fetchone()
    new = 0 if value is None else checksum(kind, key, value)
    if value is None:
        db.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
    else:
        db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", (kind, key, new, value))
    db.execute("UPDATE tally SET checksums = checksums + ? - ?", (new, old[0] if old else 0))


def commits_in(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT total(commits) FROM tally").fetchone()[0])


def witness(path: Path, commits: int) -> None:
    """Writes the count of commits in place, so that it needs no room on the disk."""
    with suppress(OSError):
        file = os.open(_witness_of(path), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(file, b"%018d\n" % commits)
        finally:
            os.close(file)


def format_of(db: sqlite3.Connection, path: Path, known: int) -> int:
    found = int(db.execute("PRAGMA user_version").fetchone()[0])
    if known < found <= _LAST_FORMAT:
        raise StoreError(f"{path} has format {found}, and this release reads {known}")
    return found


def is_disk_trouble(error: Exception) -> bool:
    """Whether the error says nothing against the file."""
    troubles = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in troubles


def open_to_read(path: Path) -> sqlite3.Connection:
    """Works even on a full or read-only disk, and with a file that has lost its end."""
    failure = sqlite3.Error()
    # The second way needs no room for the index of the log. The last overlooks the log.
    for query, locking in (("mode=ro", "NORMAL"), ("mode=rw", "EXCLUSIVE"), ("immutable=1", "NORMAL")):
        try:
            db = sqlite3.connect(f"{path.absolute().as_uri()}?{query}", uri=True, check_same_thread=False)
        except sqlite3.Error as error:
            failure = error
            continue
        try:
            db.executescript(f"PRAGMA writable_schema = ON; PRAGMA locking_mode = {locking}")
            db.execute("SELECT count(*) FROM sqlite_master")
        except (sqlite3.Error, UnicodeError) as error:
            db.close()
            failure = sqlite3.Error(error)
        else:
            return db
    raise failure


def examine(path: Path, into: sqlite3.Connection | None = None) -> str:
    """Says what is damaged, if anything. It copies the sound rows `into` a blank database."""
    if not path.is_file():
        return "it is not a file" if path.exists() else "it is missing"
    if not path.stat().st_size:
        return "it is empty"
    try:
        with closing(open_to_read(path)) as db:
            return examine_open(db, path, into)
    except sqlite3.Error as error:
        return f"it cannot be read ({error})"


def examine_open(db: sqlite3.Connection, path: Path, into: sqlite3.Connection | None) -> str:
    found, sound, spoilt, checksums = format_of(db, path, FORMAT), 0, 0, 0
    for row in _rows(db):
        if row:
            sound, checksums = sound + 1, checksums + checksum(*row)
            if into:
                put(into, *row)
        else:
            spoilt += 1
    try:
        is_whole = found == FORMAT and not spoilt
        is_whole = is_whole and db.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
        is_whole &= db.execute("SELECT checksums FROM tally").fetchall() == [(checksums,)]
        commits = commits_in(db)
    except (sqlite3.Error, UnicodeError):
        is_whole = False
    if not is_whole:
        return f"it is damaged, and {sound} of its records can still be read"
    if (behind := _witnessed(path) - commits) > 0:
        return f"it is an older copy, which lacks the last {behind} writes"
    if into:
        into.execute("UPDATE tally SET commits = ?", [commits])
    return ""


def rebuild(path: Path, content: sqlite3.Connection) -> None:
    """Replaces the file. A crash leaves either the old one as it was, or what `finish_rebuild` needs."""
    draft = _beside(path, ".draft")
    try:
        with content:  # The count never falls, or a copy from before now would pass for newer.
            content.execute("UPDATE tally SET commits = max(commits, ?)", [_witnessed(path)])
        _remove(draft)
        draft.touch(mode=0o600)  # Requests hold passwords. SQLite gives its side files the same mode.
        with closing(sqlite3.connect(draft)) as db:
            db.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = FULL")
            content.backup(db)
        if not os.access(_witness_of(path), os.W_OK) or _witness_of(path).is_dir():
            _remove(_witness_of(path))
        draft.replace(_beside(path, ".new"))
    finally:
        _remove(draft)
    finish_rebuild(path)


def finish_rebuild(path: Path) -> None:
    if (new := _beside(path, ".new")).is_file():
        files.sync(path.parent)
        set_aside(path)
        files.sync(path.parent)  # The old log must never be replayed into the new file.
        new.replace(path)
        files.sync(path.parent)


def set_aside(path: Path) -> None:
    """Keeps one earlier file at most, as `NAME.old`."""
    if os.path.lexists(path):
        for suffix in _SIDE_FILES:
            _remove(_beside(path, f".old{suffix}"))
        path.replace(_beside(path, ".old"))
    for suffix in _SIDE_FILES[:-1]:
        if os.path.lexists(side := _beside(path, suffix)):
            _remove(_beside(path, f".old{suffix}"))
            side.replace(_beside(path, f".old{suffix}"))


def _rows(db: sqlite3.Connection) -> Iterator[tuple[str, str, bytes] | None]:
    """Yields None for each damaged row. It skips damaged pages in growing steps."""
    columns = ", ".join(f"CAST({name} AS BLOB)" for name in ("kind", "key", "value"))
    query = f"SELECT rowid, checksum, {columns} FROM records WHERE rowid > ? LIMIT 1"
    after = failures = 0
    while after < _LAST_ROWID:
        try:
            found = db.execute(query, [after]).fetchone()
        except (sqlite3.Error, UnicodeError, MemoryError):
            failures += 1
            after += int(1.05**failures)
            yield None
            continue
        if not found:
            return
        rowid, stored, *fields = found
        after, failures = max(after + 1, rowid), 0
        kind, key, value = (field or b"" for field in fields)
        row = (kind.decode(errors="replace"), key.decode(errors="replace"), value)
        yield row if stored == checksum(*row) else None


def _witnessed(path: Path) -> int:
    try:
        with _witness_of(path).open("rb") as file:
            return int(file.read(18))
    except (OSError, ValueError):
        return 0


def _witness_of(path: Path) -> Path:
    return path.with_suffix(".count")


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
