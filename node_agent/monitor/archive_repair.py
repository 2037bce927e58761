"""Opens the archive whatever has become of its file: past samples are not worth keeping a node down for."""

import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from fogorch.errors import StoreError
from node_agent.monitor.archive import FORMAT, Archive
from node_agent.store import statefile

log = logging.getLogger(__name__)


def open_archive(path: Path, cap_bytes: int) -> tuple[Archive, str]:
    """Returns the archive, and a message that says what was wrong with its file, if anything was."""
    try:
        if damage := _damage_to(path):
            statefile.set_aside(path)
            damage = f"{path.name}: {damage}; it is set aside, and the history starts afresh"
            log.error("%s", damage)
        return Archive(path, cap_bytes), damage
    except (StoreError, OSError) as error:
        damage = f"{error}; samples are kept in memory until the agent next starts"
        log.error("%s", damage)
        return Archive(None, cap_bytes // 4), damage


def _damage_to(path: Path) -> str:
    if not path.is_file():
        return "it is not a file" if os.path.lexists(path) else ""
    try:
        with closing(sqlite3.connect(path)) as db:
            if not statefile.format_of(db, path, FORMAT):
                return (
                    "it has lost its format" if db.execute("SELECT 1 FROM sqlite_master").fetchone() else ""
                )
            checks = (
                "SELECT integrity_check = 'ok' FROM pragma_integrity_check",
                f"SELECT user_version = {FORMAT} FROM pragma_user_version",
                "SELECT count(*) = 1 AND typeof(tick) = 'integer' AND tick >= 0 FROM clock",
                "SELECT count(*) = 0 FROM blocks WHERE typeof(data) != 'blob' OR typeof(first) != 'integer'",
                "SELECT count(*) = 0 FROM models WHERE typeof(data) != 'blob' OR typeof(tick) != 'integer'",
            )
            return "" if all(db.execute(check).fetchone()[0] for check in checks) else "it is damaged"
    except (sqlite3.Error, UnicodeError) as error:
        return "" if statefile.is_disk_trouble(error) else f"it cannot be read ({error})"
