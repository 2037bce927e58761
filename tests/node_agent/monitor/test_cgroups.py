"""`cgroups/` holds the files of Linux 6.1, booted once with each version, after the same load in one cgroup.

The load spun for 3 s, held 40 MiB, and wrote 8 MiB to tmpfs and 16 MiB to a disk. It read 64 MiB three times,
which left that in the active page cache. On v2 its first process is one level down, as under an init system.

`cgroups/systemd` is what the agent sees under its unit on Debian 13, with Docker 26. That container holds
40 MiB, and has written 8 MiB to tmpfs and 16 MiB to a disk. Other hosts are made by moving its cgroup.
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


ID = "9b8b92a155005175faab52a95412331f899f8b90cb71a147c6887d9599318d1e"
SCOPE = f"system.slice/docker-{ID}.scope"
ROOTLESS = "user.slice/user-1000.slice/user@1000.service/user.slice"
FROM_CGROUP = {"cpu": 0.160878, "throttled": 0, "disk_read": 20480, "disk_write": 16 * MIB}


@pytest.fixture
def box(tmp_path):
    return shutil.copytree(RECORDED / "systemd", tmp_path / "root")


def assert_read_from_its_cgroup(root):
    found = read(root, 616, ID)
    assert FROM_CGROUP.items() <= found.items()
    assert found["memory"] == pytest.approx(48.5 * MIB, rel=0.01)


def test_under_the_unit_a_mount_of_one_file_of_the_hierarchy_does_not_hide_the_rest(box):
    assert (box / "proc/self/mountinfo").read_text().count(" - cgroup2 ") == 2
    assert_read_from_its_cgroup(box)


@pytest.mark.parametrize(
    ("mounts", "cgroup", "folder"),
    [
        pytest.param(["/ /cg", "/other /mnt/other"], f"/{SCOPE}", f"cg/{SCOPE}", id="a part mounted later"),
        pytest.param(["/ /cg", "/ /hidden"], f"/{SCOPE}", f"cg/{SCOPE}", id="a mount that is covered"),
        pytest.param([r"/ /my\040cg"], f"/{SCOPE}", f"my cg/{SCOPE}", id="a space"),
        pytest.param(["/lxc/7 /cg"], f"/lxc/7/docker/{ID}", f"cg/docker/{ID}", id="a part alone"),
        pytest.param(["/../.. /cg"], f"/../docker-{ID}.scope", f"cg/{SCOPE}", id="a sibling's namespace"),
        pytest.param(["/../.. /cg"], f"/../../docker/{ID}", f"cg/docker/{ID}", id="a cousin's namespace"),
        pytest.param(
            ["/ /cg"], f"/{ROOTLESS}/docker-{ID}.scope", f"cg/{ROOTLESS}/docker-{ID}.scope", id="rootless"
        ),
        pytest.param(
            ["/ /cg"],
            f"/machine.slice/libpod-{ID}.scope/container",
            f"cg/machine.slice/libpod-{ID}.scope",
            id="podman",
        ),
    ],
)
def test_a_cgroup_is_found_wherever_it_is_mounted(box, mounts, cgroup, folder):
    lines = (f"1 1 0:26 {mount} rw - cgroup2 cgroup2 rw\n" for mount in mounts)
    (box / "proc/self/mountinfo").write_text("".join(lines))
    (box / "proc/616/cgroup").write_text(f"0::{cgroup}\n")
    (box / "sys/fs/cgroup" / SCOPE).rename(box / "moved")
    (box / "moved").rename(made(box / folder))
    assert_read_from_its_cgroup(box)


def made(folder):
    folder.mkdir(parents=True)
    return folder


def test_on_a_hybrid_host_each_metric_comes_from_the_hierarchy_that_has_it(box):
    with (box / "proc/self/mountinfo").open("a") as mounts, (box / "proc/616/cgroup").open("a") as cgroup:
        mounts.write("1 1 0:27 / /v1 rw - cgroup cgroup rw,memory\n")
        cgroup.write(f"4:memory:/{SCOPE}\n")
    (box / "sys/fs/cgroup" / SCOPE / "memory.stat").unlink()
    (made(box / "v1" / SCOPE) / "memory.stat").write_text(f"total_rss {int(48.5 * MIB)}\n")
    assert_read_from_its_cgroup(box)


def test_with_the_memory_controller_off_the_memory_of_its_processes_counts(box):
    (box / "sys/fs/cgroup" / SCOPE / "memory.stat").unlink()
    assert read(box, 616, ID)["memory"] == pytest.approx(40.5 * MIB, rel=0.02)  # No process maps the file.


def test_a_container_with_no_cgroup_of_its_own_is_measured_by_its_processes(box):
    (box / "proc/616/cgroup").write_text("0::/user.slice/user-1000.slice/session-1.scope\n")
    found = read(box, 616, ID)
    assert found["memory"] == pytest.approx(40.5 * MIB, rel=0.02)
    assert found["disk_write"] == pytest.approx(16 * MIB, rel=0.01)
    assert 0.05 < found["cpu"] < FROM_CGROUP["cpu"]
    assert read(box, 616, "0ther") == {}


def test_what_goes_through_lvm_to_a_disk_counts_once(box):
    made(box / "sys/dev/block/253:0/slaves/vda1")
    made(box / "sys/dev/block/254:0/slaves")
    stat = box / "sys/fs/cgroup" / SCOPE / "io.stat"
    stat.write_text(stat.read_text().replace("254:0", "253:0") + stat.read_text())
    assert_read_from_its_cgroup(box)
