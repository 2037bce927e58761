"""Has a real host's kernel honour the containers' reservations of memory, for as long as they run.

A container is made with a score for the OOM killer. That is kept right here: for a container of many
processes, for one that was made without a score, and for a plain process.
"""

import asyncio
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fogorch.spec.stack import Service
from node_agent.clock import Wakeup
from node_agent.monitor import memory
from node_agent.monitor.cgroups import descendants, members
from node_agent.monitor.samples import RunningContainer
from node_agent.runtime.engine import Engine
from node_agent.runtime.oom_scores import NEVER_KILLED, oom_score_adj
from node_agent.runtime.watchdogs import can_lower_oom_scores
from node_agent.task_table.table import TaskTable

_SYSTEMD_PATIENCE_S = 30
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


@dataclass(eq=False, repr=False)
class MemoryProtection:
    _table: TaskTable
    _engine: Engine

    def __post_init__(self) -> None:
        self._due = Wakeup()

    def mark(self, *_: object) -> None:
        self._due.set()

    async def run(self) -> None:
        kernel = Kernel(may_lower=can_lower_oom_scores(Path("/proc/self")))
        while True:
            found = ((self._table.find(*s[:3]), container) for s, container in self._engine.running().items())
            running = [(held[1], container) for held, container in found if held]
            if any(service.reservations.memory_bytes for service, _ in running):
                await asyncio.to_thread(kernel.protect, running)
            await self._due.wait()


class Kernel:
    """What the agent may not change keeps the settings that it was made with."""

    def __init__(self, *, may_lower: bool, root: Path = Path("/")) -> None:
        self._may_lower = may_lower
        self._root = root
        self._cgroups: dict[tuple[int, str], Path | None] = {}
        self._asked: dict[Path, int] = {}

    def protect(self, running: Sequence[tuple[Service, RunningContainer]]) -> None:
        known, self._cgroups = self._cgroups, {}
        totals: dict[Path | None, int] = {}
        reserved: dict[Path, int] = {}
        scored: list[tuple[Service, list[Path], int, int]] = []
        for service, container in running:
            key = (container.pid, container.id)
            cgroup = self._cgroups[key] = known.get(key) or memory.find_memory_cgroup(*key, self._root)
            parent = cgroup and cgroup.parent
            totals[parent] = totals.get(parent) or memory.total_bytes(parent, self._root)
            if "oom_score_adj" not in service.options:
                processes = self._processes(container, cgroup)
                scored.append((service, processes, totals[parent], _beside_the_largest(processes, cgroup)))
            for above in cgroup.parents if cgroup else ():
                reserved[above] = reserved.get(above, 0) + service.reservations.memory_bytes
        # Scores that may not be lowered begin at the highest there is, so the others make way for the worst.
        beyond = (elsewhere - service.reservations.memory_bytes for service, _, _, elsewhere in scored)
        worst = 0 if self._may_lower else max([0, *beyond])
        for service, processes, host_bytes, elsewhere in scored:
            self._score(service, processes, host_bytes, elsewhere - worst)
        for cgroup, amount in reserved.items():
            self._raise_memory_low(cgroup, amount)

    def _processes(self, container: RunningContainer, cgroup: Path | None) -> list[Path]:
        """A plain process is below its shim. Without a cgroup, a container's pid may be another machine's."""
        proc = self._root / "proc"
        if container.id:
            return [proc / pid for pid in members(cgroup)] if cgroup else []
        return [proc / pid for pid in descendants(proc / str(container.pid))[1:]]

    def _score(self, service: Service, processes: list[Path], host_bytes: int, elsewhere: int) -> None:
        score = oom_score_adj(service, host_bytes, may_lower=self._may_lower, elsewhere_bytes=elsewhere)
        for path in (process / "oom_score_adj" for process in processes):
            if memory.read_number(path) not in (score, NEVER_KILLED, None):
                with suppress(OSError):
                    path.write_text(str(score))

    def _raise_memory_low(self, cgroup: Path, amount: int) -> None:
        """A container's `memory.low` counts only as far as those of the slices above it cover it.

        Those belong to systemd, which would undo a direct change. It forgets this one at the next boot.
        """
        low = memory.read_number(cgroup / "memory.low") if cgroup.suffix == ".slice" else None
        if low is not None and max(low, self._asked.get(cgroup, 0)) < amount:
            self._asked[cgroup] = amount
            argv = ["systemctl", "--no-ask-password", "--runtime", "set-property", "--", cgroup.name]
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(
                    [*argv, f"MemoryLow={amount}"],
                    capture_output=True,
                    timeout=_SYSTEMD_PATIENCE_S,
                    check=False,
                )


def _beside_the_largest(processes: Sequence[Path], cgroup: Path | None) -> int:
    """What a container uses, less what the kernel holds against its largest process.

    That is negative if the process has mapped many files, which count there but not against a reservation.
    """
    largest = private = 0
    for process in processes:
        with suppress(OSError, ValueError):
            _, resident, shared, *_ = (_PAGE_BYTES * int(n) for n in (process / "statm").read_text().split())
            largest, private = max(largest, resident), private + resident - shared
    return ((memory.used_bytes(cgroup) if cgroup else 0) or private) - largest
