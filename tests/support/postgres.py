"""A real PostgreSQL server on loopback, with its data in a temporary folder."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from fogorch.cli.demo.cluster import free_port
from tests.support.fleet import eventually

_PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
_USER = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.


def missing():
    return None if _PROGRAMS else "this needs a PostgreSQL server (Debian: postgresql)"


class Postgres:
    def __init__(self, folder):
        self._folder, self._port, self._databases = folder, free_port(), 0
        if _USER:
            shutil.chown(folder, _USER)
        assert self._launch("initdb", "--no-sync", "--auth=trust", "--username=fog").wait() == 0
        self.start()

    def new_database(self):
        """Returns its URL."""
        self._databases += 1
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE d{self._databases}")
        return self._url(f"d{self._databases}")

    def start(self):
        def answers():
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
                return True

        self._server = self._launch("postgres", "-F", "-h", "127.0.0.1", "-p", str(self._port), "-k", "")
        eventually(answers, "PostgreSQL")

    def stop(self):
        self._server.send_signal(signal.SIGINT)
        self._server.wait()

    def _url(self, database):
        return f"postgresql://fog@127.0.0.1:{self._port}/{database}"

    def _launch(self, program, *flags):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(
            [_PROGRAMS / program, "-D", self._folder, *flags], user=_USER, cwd="/", **quiet
        )


@contextlib.contextmanager
def server():
    # Not under TMPDIR, which the server's user may be unable to enter.
    with tempfile.TemporaryDirectory(prefix="postgres", dir="/tmp") as folder:
        postgres = Postgres(folder)
        try:
            yield postgres
        finally:
            postgres.stop()
