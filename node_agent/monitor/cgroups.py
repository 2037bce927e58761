"""Reads a container's counters straight from the kernel, on cgroup v1, v2 or a mix.

Docker's own statistics take a call and a second for each container. These are a few small files.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

Counters = dict[str, float]
"""By metric: the amount for memory, and otherwise a total that only grows. What is unknown is left out."""

Probe = tuple[Path, Callable[[str], Counters]]
"""A file, and how to read it."""

_UNIFIED = ""


def _table(text: str) -> dict[str, str]:
    words = text.split()
    return dict(zip(words[::2], words[1::2], strict=True))


def _working_set(anonymous: str, shared: str) -> Callable[[str], Counters]:
    """What the kernel cannot take back. Cached files are left out, active or not.

    A running program always has some memory, so 0 means that the kernel does not count it.
    """

    def read(text: str) -> Counters:
        table = _table(text)
        amount = int(table[anonymous]) + int(table.get(shared, 0))
        return {"memory": amount} if amount else {}

    return read


def _io_v1(pids: str, proc: Path) -> Counters:
    """From the processes. v1's own count misses buffered writes, and on some kernels stays at 0."""
    tables = []
    for pid in pids.split():
        with suppress(FileNotFoundError, ProcessLookupError):  # Its parent has taken over its totals.
            tables.append(_table((proc / pid / "io").read_text()))
    keys = {"disk_read": "read_bytes:", "disk_write": "write_bytes:"} if tables else {}
    return {metric: sum(int(table[key]) for table in tables) for metric, key in keys.items()}


def _io_v2(text: str) -> Counters:
    pairs = [word.partition("=") for word in text.split()]
    return {
        metric: sum(int(value) for key, _, value in pairs if key == operation)
        for metric, operation in (("disk_read", "rbytes"), ("disk_write", "wbytes"))
    }


def _throttling(text: str) -> Counters:
    """The seconds in which it ran into its CPU limit. Docker's periods are a tenth of a second."""
    return {"throttled": int(_table(text)["nr_throttled"]) / 10}


def _network(text: str) -> Counters:
    lines = (line.partition(":") for line in text.splitlines()[2:])
    links = [numbers.split() for name, _, numbers in lines if name.strip() != "lo"]
    return {"net_in": sum(int(link[0]) for link in links), "net_out": sum(int(link[8]) for link in links)}


def _files(proc: Path) -> dict[str, tuple[tuple[str, Callable[[str], Counters]], ...]]:
    """By v1 controller: the file of v1, and then that of v2."""
    return {
        "cpuacct": (
            ("cpuacct.usage", lambda text: {"cpu": int(text) / 1e9}),
            ("cpu.stat", lambda text: {"cpu": int(_table(text)["usage_usec"]) / 1e6}),
        ),
        "cpu": (("cpu.stat", _throttling), ("cpu.stat", _throttling)),
        "memory": (
            ("memory.stat", _working_set("total_rss", "total_shmem")),
            ("memory.stat", _working_set("anon", "shmem")),
        ),
        "blkio": (("cgroup.procs", partial(_io_v1, proc=proc)), ("io.stat", _io_v2)),
    }


def locate(pid: int, container_id: str, root: Path = Path("/")) -> list[Probe]:
    """Nothing, if the process is not that container's: the engine may be on another machine."""
    with suppress(OSError):
        mounts, process = dict(_mounts(root)), root / "proc" / str(pid)
        memberships = (line.split(":", 2) for line in (process / "cgroup").read_text().splitlines())
        paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
        probes: list[Probe] = []
        for controller, versions in _files(process.parent).items():
            hierarchy = controller if controller in paths else _UNIFIED
            file, read = versions[hierarchy == _UNIFIED]
            # An init system in the container may have moved its first process further down.
            path = paths.get(hierarchy, PurePosixPath())
            own = next((folder for folder in (path, *path.parents) if container_id in folder.name), None)
            if own and hierarchy in mounts and own.is_relative_to(mounts[hierarchy][0]):
                top, mount_point = mounts[hierarchy]
                probes.append((mount_point / own.relative_to(top) / file, read))
        return probes and [*probes, (process / "net" / "dev", _network)]
    return []


def read(probes: list[Probe]) -> Counters:
    counters: Counters = {}
    for path, parse in probes:
        with suppress(OSError, ValueError, LookupError):  # It has just ended, or the controller is off.
            counters |= parse(path.read_text())
    return counters


def _mounts(root: Path) -> Iterator[tuple[str, tuple[str, Path]]]:
    """Each hierarchy, with the cgroup that is at the top of its mount, and where that is."""
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        _, _, _, top, mount_point, *_, kind, _, options = line.split(" ")
        for name in {"cgroup": options.split(","), "cgroup2": [_UNIFIED]}.get(kind, ()):
            yield name, (top, root / mount_point.lstrip("/"))
