"""`cgroups/` holds the files of Linux 6.1, booted once with each version, after the same load in one cgroup.

The load spun for 3 s, held 40 MiB, and wrote 8 MiB to tmpfs and 16 MiB to a disk. It read 64 MiB three times,
which left that in the active page cache. On v2 its first process is one level down, as under an init system.
"""

import shutil
from pathlib import Path

import pytest

from node_agent.monitor import cgroups

RECORDED = Path(__file__).with_name("cgroups")
MIB = 2**20


def read(root, pid=100, container_id="4f1c0ffee"):
    return cgroups.read(cgroups.locate(pid, container_id, root))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_same_load_reads_the_same_and_cached_files_do_not_count(version):
    assert read(RECORDED / version) == {
        "cpu": pytest.approx(3.9, abs=0.3),
        "memory": pytest.approx(48 * MIB, rel=0.01),
        "disk_read": 64 * MIB,
        "disk_write": 16 * MIB,
        "net_in": 0,
        "net_out": 0,
    } | ({"throttled": 0} if version == "v2" else {})  # The recording of v1 lacks that file.


@pytest.mark.parametrize("content", [None, "", "anon 0\nshmem 0\n", "anon\n"])
def test_memory_that_the_kernel_does_not_count_is_unknown_and_not_zero(tmp_path, content):
    shutil.copytree(RECORDED / "v2", tmp_path / "root")
    (stat,) = tmp_path.rglob("memory.stat")
    stat.unlink() if content is None else stat.write_text(content)
    assert read(tmp_path / "root").keys() == {
        "cpu",
        "throttled",
        "disk_read",
        "disk_write",
        "net_in",
        "net_out",
    }


def test_nothing_is_read_for_a_process_that_is_gone_or_is_another_containers():
    assert (read(RECORDED / "v2", pid=101), read(RECORDED / "v2", container_id="0ther")) == ({}, {})
