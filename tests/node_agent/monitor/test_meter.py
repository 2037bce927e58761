import asyncio
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from fogorch.core.stack import Port
from node_agent.monitor.meter import HostMeter
from node_agent.monitor.samples import Life, Subject

MIB = 2**20
APP = Subject("shop", "app", 0, "r1")


def read(meter, running=()):
    return asyncio.run(meter.read(dict(running)))


def test_a_share_of_the_machine_counts_only_its_own_tasks_and_their_children(tmp_path):
    meter = HostMeter(tmp_path, cpu_millis=500, memory_bytes=256 * MIB)
    assert (meter.capacity.cpu_millis, read(meter).host["memory"]) == (500, 0)
    hog = "import sys; data = b'x' * 50 * 2**20; print(flush=True); sys.stdin.read()"
    argv = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, hog]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        task.stdout.readline()
        sample = read(meter, {APP: Life("app", task.pid, disk_bytes=7)})
    assert 50 * MIB < sample.host["memory"] < 100 * MIB
    assert sample.containers == {APP: {"memory": sample.host["memory"], "disk": 7}}


def test_a_process_that_is_not_the_containers_is_not_measured(tmp_path):
    meter, elsewhere = HostMeter(tmp_path), {APP: Life("app", psutil.Process().pid, "c0ffee" * 10)}
    assert [read(meter, elsewhere).containers for _ in range(2)] == [{APP: {}}] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_cached_files_do_not_count_against_the_host(tmp_path, monkeypatch):
    figures = {"MemTotal": 1000, "MemFree": 10, "MemAvailable": 850, "Cached": 860}
    figures |= dict.fromkeys(("Buffers", "Shmem", "Active", "Inactive"), 0)
    (tmp_path / "meminfo").write_text("".join(f"{name}: {mib * 1024} kB\n" for name, mib in figures.items()))
    for name in ("stat", "diskstats", "net"):
        (tmp_path / name).symlink_to(f"/proc/{name}")
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert read(HostMeter(tmp_path)).host["memory"] == 150 * MIB


def test_a_counter_that_resets_gives_no_rate_at_all(tmp_path, monkeypatch):
    counts = iter([5000, 9000, 10, 610])
    monkeypatch.setattr(
        psutil,
        "net_io_counters",
        lambda **_: {"eth0": SimpleNamespace(bytes_recv=next(counts), bytes_sent=0)},
    )
    meter = HostMeter(tmp_path, now=iter([1, 3, 5, 7]).__next__)
    assert [read(meter).host.get("net_in") for _ in range(4)] == [None, 2000, None, 300]


def test_a_port_that_any_program_holds_is_in_use(tmp_path):
    meter = HostMeter(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = Port(80, server.getsockname()[1], host_ip="127.0.0.1")
        assert meter.port_in_use(port)
    assert not meter.port_in_use(port)
