import asyncio
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from fogorch.spec.stack import Port
from node_agent.monitor.meter import HostMeter
from node_agent.monitor.samples import RunningContainer, Subject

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
        sample = read(meter, {APP: RunningContainer("app", task.pid, disk_bytes=7)})
    assert 50 * MIB < sample.host["memory"] < 100 * MIB
    assert sample.containers == {APP: {"memory": sample.host["memory"], "disk": 7}}


def test_a_process_that_is_not_the_containers_is_not_measured(tmp_path):
    meter, elsewhere = (
        HostMeter(tmp_path),
        {APP: RunningContainer("app", psutil.Process().pid, "c0ffee" * 10)},
    )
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


PCI, VIRTUAL = "pci0000:00/0000:00:01.0", "virtual"


def rates(tmp_path, monkeypatch, folder, devices):
    """`devices` has each one's place in /sys/devices, its bytes a second, and its files or lower links."""
    sysfs, seconds = tmp_path / "sys", [0]
    (sysfs / folder).mkdir(parents=True)
    for name, (place, _, *files) in devices.items():
        if place:
            home = sysfs / "devices" / place / name.replace("/", "!")
            home.mkdir(parents=True)
            (sysfs / folder / home.name).symlink_to(os.path.relpath(home, sysfs / folder))
            for file, _, text in (each.partition("=") for each in files):
                (home / file).write_text(text)

    def counters(perdisk=False, pernic=False, **_):
        fields = ("read_bytes", "write_bytes", "bytes_recv", "bytes_sent")
        found = {name: rate * seconds[0] for name, (_, rate, *_) in devices.items()}
        each = {name: SimpleNamespace(**dict.fromkeys(fields, total)) for name, total in found.items()}
        return each if perdisk or pernic else SimpleNamespace(**dict.fromkeys(fields, sum(found.values())))

    monkeypatch.setattr(psutil, "disk_io_counters" if folder == "block" else "net_io_counters", counters)
    meter = HostMeter(tmp_path, now=lambda: seconds[0], sysfs=sysfs)
    read(meter)
    seconds[0] += 1
    return read(meter).host


DISKS = {
    "LVM on LUKS": {"sda": (PCI, 100), "sda2": ("", 100), "dm-0": (VIRTUAL, 100), "dm-1": (VIRTUAL, 100)},
    "RAID": {"sda": (PCI, 50), "sdb": (PCI, 50), "md0": (VIRTUAL, 100)},
    "loop and zram": {"mmcblk0": ("platform/mmc", 100), "loop0": (VIRTUAL, 80), "zram0": (VIRTUAL, 900)},
    "NVMe multipath": {"nvme0c0n1": (PCI, 100), "nvme0n1": ("virtual/nvme-subsystem/nvme-subsys0", 100)},
    "a name with a slash": {"cciss/c0d0": (PCI, 100)},
}
LINKS = {
    "a VLAN on a bond, in a bridge": {
        "eno1": (PCI, 60),
        "lom2": (PCI, 40),
        "bond0": (VIRTUAL, 100, "lower_eno1", "lower_lom2"),
        "bond0.7": (VIRTUAL, 100, "lower_bond0"),
        "vmbr0": (VIRTUAL, 100, "lower_bond0.7"),
    },
    "tunnels": {
        "wlan0": (PCI, 100),
        **dict.fromkeys(("wg0", "tailscale0", "flannel.1", "lo"), (VIRTUAL, 90)),
    },
    "a built-in switch": {"eth0": (PCI, 100), "lan": (PCI, 70, "lower_eth0"), "wan": (PCI, 30, "lower_eth0")},
    "a container": {
        "eth0": (VIRTUAL, 100, "type=1", "ifindex=2", "iflink=17"),
        "eth0.7": (VIRTUAL, 100, "type=1", "ifindex=3", "iflink=2", "lower_eth0"),
        "gre1": (VIRTUAL, 90, "type=778", "ifindex=4", "iflink=2"),
        "veth1a2b": (VIRTUAL, 90, "type=1", "ifindex=5", "iflink=2"),
    },
    "no sysfs": {"en0": ("", 100), "lo0": ("", 900)},
}


@pytest.mark.parametrize("devices", DISKS.values(), ids=DISKS)
def test_bytes_count_once_however_disks_are_stacked(tmp_path, monkeypatch, devices):
    host = rates(tmp_path, monkeypatch, "block", devices)
    assert (host["disk_read"], host["disk_write"]) == (100, 100)


@pytest.mark.parametrize("devices", LINKS.values(), ids=LINKS)
def test_bytes_count_once_however_links_are_stacked(tmp_path, monkeypatch, devices):
    host = rates(tmp_path, monkeypatch, "class/net", devices)
    assert (host["net_in"], host["net_out"]) == (100, 100)


TUNNEL_ON_BRIDGE = """
mount -t sysfs sysfs /sys
ip link add uplink type veth peer name veth-far
ip link add lan type bridge
ip link add tunnel type vxlan id 1 remote 192.0.2.2 dstport 4789
ip link set uplink master lan
for link in veth-far uplink lan tunnel; do ip link set $link up; done
ip address add 192.0.2.1/24 dev lan
ip address add 198.51.100.1/24 dev tunnel
ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:02 dev lan
ip neighbour replace 198.51.100.2 lladdr 02:00:00:00:00:03 dev tunnel
exec "$@"
"""
SENDER = """
import asyncio, pathlib, socket
from node_agent.monitor.meter import HostMeter

meter = HostMeter(pathlib.Path("/"), now=iter([1, 2]).__next__)
asyncio.run(meter.read({}))
with socket.socket(type=socket.SOCK_DGRAM) as sender:
    for _ in range(100):
        sender.sendto(bytes(1000), ("198.51.100.2", 9))
print(asyncio.run(meter.read({})).host["net_out"])
"""


def test_bytes_through_a_real_tunnel_and_bridge_count_once():
    apart = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", TUNNEL_ON_BRIDGE, "sh"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this needs a network namespace with a bridge and a VXLAN")
    assert 100_000 < float(subprocess.check_output([*apart, sys.executable, "-c", SENDER])) < 120_000


def test_a_port_that_any_program_holds_is_in_use(tmp_path):
    meter = HostMeter(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = Port(80, server.getsockname()[1], host_ip="127.0.0.1")
        assert meter.port_in_use(port)
    assert not meter.port_in_use(port)
