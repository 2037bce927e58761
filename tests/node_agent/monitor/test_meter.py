import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil

from fogorch.core.stack import Port
from node_agent.monitor.meter import HostMeter

CLOCK = SimpleNamespace(now=time.monotonic)
MIB = 2**20


def test_a_share_of_the_machine_counts_only_its_own_tasks_and_their_children(tmp_path):
    meter = HostMeter(CLOCK, tmp_path, cpu_millis=500, memory_bytes=256 * MIB)
    assert (meter.capacity.cpu_millis, meter.read([]).memory_bytes) == (500, 0)
    hog = "import sys; data = b'x' * 50 * 2**20; print(flush=True); sys.stdin.read()"
    argv = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, hog]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        task.stdout.readline()
        assert 50 * MIB < meter.read([task.pid]).memory_bytes < 100 * MIB


def test_a_counter_that_resets_gives_no_negative_rate(tmp_path, monkeypatch):
    counts = iter([5000, 9000, 10])
    monkeypatch.setattr(
        psutil,
        "net_io_counters",
        lambda **_: {"eth0": SimpleNamespace(bytes_recv=next(counts), bytes_sent=0)},
    )
    meter = HostMeter(SimpleNamespace(now=iter([1, 3, 5]).__next__), tmp_path)
    assert [meter.read([]).net_in_bytes_per_s for _ in range(3)] == [0, 2000, 0]


def test_a_port_that_any_program_holds_is_in_use(tmp_path):
    meter = HostMeter(CLOCK, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = Port(80, server.getsockname()[1], host_ip="127.0.0.1")
        assert meter.port_in_use(port)
    assert not meter.port_in_use(port)
