"""Reads a container's counters straight from the kernel, on cgroup v1, v2 or a mix.

Docker's own statistics take a call and a second for each container. These are a few small files.

What its cgroup does not count is summed over its processes. Raspberry Pi OS boots with the memory controller
off, and a rootless engine has some controllers or none.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from os import sysconf
from pathlib import Path
from typing import NamedTuple

from node_agent.monitor.cgroup_mounts import UNIFIED, find_cgroups

Counters = dict[str, float]
"""By metric: the amount for memory, and otherwise a total that only grows. What is unknown is left out."""

_Parser = Callable[[str], Counters]


class Probe(NamedTuple):
    """One way to learn `metric`, and those that come with it: the sum of what some files say."""

    metric: str
    files: Callable[[], list[Path]]
    parse: _Parser


def locate(pid: int, container_id: str, root: Path = Path("/")) -> list[Probe]:
    """Returns no probes if the process is not that container's, as when the engine is on another machine."""
    folders, process = find_cgroups(pid, container_id, root), root / "proc" / str(pid)
    if not folders and not _has_files_of(process, container_id):
        return []

    def in_cgroup(metric: str, hierarchy: str, name: str, parse: _Parser) -> list[Probe]:
        return [Probe(metric, lambda: [folders[hierarchy] / name], parse)] if hierarchy in folders else []

    def in_processes(metric: str, name: str, parse: _Parser) -> Probe:
        pids = partial(members, min(folders.values())) if folders else partial(descendants, process)
        return Probe(metric, lambda: [process.with_name(pid) / name for pid in pids()], parse)

    return [
        *in_cgroup("cpu", "cpuacct", "cpuacct.usage", lambda text: {"cpu": int(text) / 1e9}),
        *in_cgroup("cpu", UNIFIED, "cpu.stat", lambda text: {"cpu": read_table(text)["usage_usec"] / 1e6}),
        in_processes("cpu", "stat", _process_cpu),
        *in_cgroup("throttled", "cpu", "cpu.stat", _throttling),
        *in_cgroup("throttled", UNIFIED, "cpu.stat", _throttling),
        *in_cgroup("memory", "memory", "memory.stat", partial(_working_set, "total_rss", "total_shmem")),
        *in_cgroup("memory", UNIFIED, "memory.stat", partial(_working_set, "anon", "shmem")),
        in_processes("memory", "smaps_rollup", _process_memory),
        # v1's own count misses buffered writes, and on some kernels stays at 0.
        *in_cgroup("disk_read", UNIFIED, "io.stat", partial(_io, root / "sys/dev/block")),
        in_processes("disk_read", "io", _process_io),
        Probe("net_in", lambda: [process / "net/dev"], _network),
    ]


def read(probes: list[Probe]) -> Counters:
    """Of the probes for one metric, the first that knows it counts."""
    counters: Counters = {}
    for probe in probes:
        for path in () if probe.metric in counters else probe.files():
            with suppress(OSError, ValueError, LookupError):  # It has just ended, or the controller is off.
                for metric, amount in probe.parse(path.read_text(errors="replace")).items():
                    counters[metric] = counters.get(metric, 0) + amount
    return counters


def read_table(text: str) -> dict[str, int]:
    """Parses lines such as `anon 4096` and `Pss_Anon: 4 kB`."""
    rows = (line.split() for line in text.splitlines())
    return {row[0].removesuffix(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}


def _has_files_of(process: Path, container_id: str) -> bool:
    """Each engine mounts files such as /etc/hostname from a folder that has the container's id."""
    with suppress(OSError):
        mounts = (process / "mountinfo").read_bytes().splitlines()
        return any(container_id.encode() in mount.split(b" ")[3] for mount in mounts)
    return False


def members(cgroup: Path) -> Iterator[str]:
    with suppress(OSError):
        for listing in cgroup.rglob("cgroup.procs"):
            yield from listing.read_text().split()


def descendants(process: Path) -> list[str]:
    pids = [process.name]
    for pid in pids:
        with suppress(OSError):
            for listing in process.with_name(pid).glob("task/*/children"):
                pids += listing.read_text().split()
    return pids


def _throttling(text: str) -> Counters:
    """The seconds in which it ran into its CPU limit. Docker's periods are a tenth of a second."""
    return {"throttled": read_table(text)["nr_throttled"] / 10}


def _working_set(anonymous: str, shared: str, text: str) -> Counters:
    """What the kernel cannot take back. Cached files are left out, active or not.

    A running program always has some memory, so 0 means that the kernel does not count it.
    """
    table = read_table(text)
    amount = table[anonymous] + table.get(shared, 0)
    return {"memory": amount} if amount else {}


def _io(devices: Path, text: str) -> Counters:
    """What goes through LVM, RAID or encryption is listed again for the disks below, and counts there."""
    counters, is_stacked = {"disk_read": 0.0, "disk_write": 0.0}, False
    for key, is_figure, value in (word.partition("=") for word in text.split()):
        if not is_figure:
            is_stacked = any((devices / key).glob("slaves/*"))
        elif not is_stacked and (metric := {"rbytes": "disk_read", "wbytes": "disk_write"}.get(key)):
            counters[metric] += int(value)
    return counters


def _process_cpu(text: str) -> Counters:
    """Includes the time of children that have ended, so that the sum only grows."""
    return {"cpu": sum(map(int, text.rpartition(")")[2].split()[11:15])) / sysconf("SC_CLK_TCK")}


def _process_memory(text: str) -> Counters:
    """A page that several processes share counts once in all, from Linux 5.3."""
    kib = read_table(text)
    return {"memory": 1024 * (kib.get("Pss_Anon", kib["Anonymous"]) + kib.get("Pss_Shmem", 0))}


def _process_io(text: str) -> Counters:
    table = read_table(text)
    return {"disk_read": table["read_bytes"], "disk_write": table["write_bytes"]}


def _network(text: str) -> Counters:
    lines = (line.partition(":") for line in text.splitlines()[2:])
    links = [numbers.split() for name, _, numbers in lines if name.strip() != "lo"]
    return {"net_in": sum(int(link[0]) for link in links), "net_out": sum(int(link[8]) for link in links)}
