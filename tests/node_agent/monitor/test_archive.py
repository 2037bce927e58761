import sqlite3
from contextlib import closing

import numpy as np
import pytest

from fogorch.errors import StoreError
from node_agent.monitor.archive import HOUR, KEPT, ROW, Archive

MIB = 2**20


def fill(archive, hours, subjects=("host",)):
    """Each row holds its own tick."""
    for end in range(archive.tick + HOUR, archive.tick + hours * HOUR + 1, HOUR):
        rows = np.broadcast_to(np.arange(end - HOUR, end, dtype=float)[:, None, None], (HOUR, *ROW))
        archive.append(end, dict.fromkeys(subjects, rows))


def test_rows_models_and_the_tick_outlive_the_agent_and_a_gap_stays_a_gap(tmp_path):
    with closing(Archive(tmp_path / "samples", MIB)) as archive:
        archive.append(7, {"web": np.full((2, *ROW), 1.5)})
        archive.append(10, {"web": np.full((1, *ROW), 2.5)})
        archive.keep_model("web", 9, {"mean": np.arange(3)})
    with closing(Archive(tmp_path / "samples", MIB)) as archive:
        np.testing.assert_equal(
            archive.rows("web", 0, archive.tick)[:, 0, 0], [1.5, 1.5, np.nan, np.nan, 2.5]
        )
        np.testing.assert_equal(archive.rows("web", 6, 10)[:, 0, 0], [1.5, np.nan, np.nan, 2.5])
        np.testing.assert_equal(archive.model("web"), (9, {"mean": [0, 1, 2]}))
        assert (len(archive.rows("db", 0, 10)), archive.model("db")) == (0, None)


def test_minutes_are_kept_for_a_week_and_their_hourly_means_and_peaks_for_longer():
    archive = Archive(None, 64 * MIB)
    archive.keep_model("gone", 0, {})
    fill(archive, hours=9 * 24)
    minutes, hours = (archive.rows("host", 0, archive.tick, span) for span in (1, HOUR))
    assert KEPT[1] <= len(minutes) <= KEPT[1] + HOUR
    assert (len(hours), hours[1, :, 0].tolist(), archive.model("gone")) == (9 * 24, [89.5, 119], None)


def test_the_file_never_outgrows_its_cap_and_the_oldest_minutes_go_first(tmp_path):
    path, subjects = tmp_path / "samples", [f"shop/web/{replica}@revision" for replica in range(50)]
    with closing(Archive(path, 3 * MIB)) as archive:
        for _ in range(30):
            fill(archive, 1, subjects)
            archive.keep_model("host", archive.tick, {"forest": np.zeros(20_000)})
            assert path.stat().st_size <= 3 * MIB
        minutes = archive.rows(subjects[0], 0, archive.tick)[:, 0, 0]
        assert 5 * HOUR < len(minutes) < 25 * HOUR
        assert (minutes[-1], len(archive.rows(subjects[0], 0, archive.tick, HOUR))) == (archive.tick - 1, 30)
    with closing(Archive(path, MIB)) as archive:
        assert (path.stat().st_size <= MIB, bool(archive.model("host"))) == (True, True)


def test_a_newer_or_damaged_file_is_refused_and_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(tmp_path / "newer")) as newer:
        newer.execute("PRAGMA user_version = 2")
    (tmp_path / "damaged").write_bytes(b"not a database, though it is long enough to be one" * 100)
    for name, cause in (("newer", "has format 2"), ("damaged", "not a database")):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=cause):
            Archive(tmp_path / name, MIB)
        assert (tmp_path / name).read_bytes() == before
