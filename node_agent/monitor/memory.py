"""What the kernel says about a shortage of memory, on cgroup v1 or v2.

A host may itself be a cgroup with a limit, such as a slice that an operator has made for the containers.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from node_agent.monitor.cgroup_mounts import UNIFIED, find_cgroups
from node_agent.monitor.cgroups import Counters, read_table
from node_agent.monitor.samples import RunningContainer, Subject

_ROOT = Path("/")


def find_memory_cgroup(pid: int, container_id: str, root: Path = _ROOT) -> Path | None:
    folders = find_cgroups(pid, container_id, root) if container_id else {}
    return folders.get("memory") or folders.get(UNIFIED)


def read_count(path: Path, name: str) -> int | None:
    with suppress(OSError):
        return read_table(path.read_text()).get(name)
    return None


def read_number(path: Path) -> int | None:
    """None for a limit of `max`, too."""
    with suppress(OSError, ValueError):
        return int(path.read_text())
    return None


def read_stalls(root: Path = _ROOT) -> Counters:
    """The seconds in which some process has waited for memory. Empty if the kernel keeps no PSI."""
    with suppress(OSError, ValueError):
        some = (root / "proc/pressure/memory").read_text().partition("\n")[0]
        return {"stalled": int(some.rpartition("total=")[2]) / 1e6}
    return {}


def kills_in(cgroup: Path) -> int | None:
    on_v2 = read_count(cgroup / "memory.events", "oom_kill")
    return read_count(cgroup / "memory.oom_control", "oom_kill") if on_v2 is None else on_v2


def kills_on_machine(root: Path = _ROOT) -> int:
    return read_count(root / "proc/vmstat", "oom_kill") or 0


def total_bytes(parent: Path | None, root: Path = _ROOT) -> int:
    """The memory that the children of this cgroup compete for, as the OOM killer counts it. 0 if unknown."""
    sizes_kib = (read_count(root / "proc/meminfo", name) or 0 for name in ("MemTotal", "SwapTotal"))
    return min([1024 * sum(sizes_kib), *(limit for _, limit in _limits(parent))])


def available_bytes(parent: Path | None, root: Path = _ROOT) -> int:
    """How much more a child of this cgroup could take."""
    available = 1024 * (read_count(root / "proc/meminfo", "MemAvailable") or 0)
    return min([available, *(limit - used_bytes(cgroup) for cgroup, limit in _limits(parent))])


def used_bytes(cgroup: Path) -> int:
    """Without cached files. 0 if the kernel does not count it."""
    with suppress(OSError):
        table = read_table((cgroup / "memory.stat").read_text())
        names = ("total_rss", "total_shmem") if "total_rss" in table else ("anon", "shmem")
        return sum(table.get(name, 0) for name in names)
    return 0


def _limits(innermost: Path | None) -> Iterator[tuple[Path, int]]:
    for cgroup in (innermost, *innermost.parents) if innermost else ():
        if limit := read_number(cgroup / "memory.max") or read_number(cgroup / "memory.limit_in_bytes"):
            yield cgroup, limit


class LostProcesses:
    """Finds the containers in which the host's shortage has killed a process, such as one of many workers.

    Those run on, so no engine tells of it.
    """

    def __init__(self, root: Path = _ROOT) -> None:
        self._root = root
        self._on_machine: int | None = None
        self._kills: dict[Path, int] = {}

    def find(self, running: Mapping[Subject, RunningContainer]) -> tuple[Subject, ...]:
        """Returns those that have lost one since the last call."""
        before, self._on_machine = self._on_machine, kills_on_machine(self._root)
        if before == self._on_machine:
            return ()
        known, self._kills, found = self._kills, {}, []
        for subject, container in running.items():
            if cgroup := find_memory_cgroup(container.pid, container.id, self._root):
                kills = self._kills[cgroup] = kills_in(cgroup) or 0
                is_new = before is not None and kills != known.get(cgroup, 0)
                if is_new and kills > _times_at_limit(cgroup):
                    found.append(subject)
        return tuple(found)


def _times_at_limit(cgroup: Path) -> int:
    """At least as many as the kills that its own limit has caused."""
    on_v1 = (read_number(cgroup / name) or 0 for name in ("memory.failcnt", "memory.memsw.failcnt"))
    return read_count(cgroup / "memory.events", "oom") or sum(on_v1)
