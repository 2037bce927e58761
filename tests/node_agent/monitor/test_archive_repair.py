from contextlib import closing

import numpy as np
import pytest

from node_agent.monitor.archive import ROW, Archive
from node_agent.monitor.archive_repair import open_archive
from tests.support import damage

CAP_BYTES = 2**20


@pytest.fixture
def path(tmp_path):
    with closing(Archive(tmp_path / "samples.sqlite", CAP_BYTES)) as archive:
        archive.append(15, {f"subject {number}": np.ones((15, *ROW)) for number in range(50)})
    return tmp_path / "samples.sqlite"


def reopened(path):
    archive, finding = open_archive(path, CAP_BYTES)
    with closing(archive):
        tick = archive.tick
        archive.append(tick + 1, {"host": np.ones((1, *ROW))})
    return tick, finding


def lose_the_clock(path):
    damage.run_sql(path, "DELETE FROM clock")


@pytest.mark.parametrize(
    "harm",
    [damage.truncate, damage.fill_with_noise, damage.spoil_a_page, damage.put_a_folder, lose_the_clock],
)
def test_damaged_samples_are_set_aside_and_new_ones_are_kept(path, harm):
    assert reopened(path) == (15, "")
    harm(path)
    tick, finding = reopened(path)
    assert (tick, "set aside" in finding, reopened(path)) == (0, True, (1, ""))


def test_samples_of_a_newer_format_are_left_alone(path):
    damage.run_sql(path, "PRAGMA user_version = 2")
    before = path.read_bytes()
    assert "has format 2" in reopened(path)[1]
    assert path.read_bytes() == before
