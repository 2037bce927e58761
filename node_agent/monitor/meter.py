"""The seam between the agent and the machine that it measures, and the real thing behind it."""

import contextlib
import errno
import platform
import socket
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import psutil

from fogorch.core.resources import Resources
from fogorch.core.stack import Port
from node_agent.clock import Clock

_LINK_BYTES_PER_S = 125_000_000  # Virtual and wireless links report no speed, so all count as gigabit.
_VIRTUAL_LINKS = ("lo", "docker", "br-", "veth")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "armv6l": "arm"}


class Meter(Protocol):
    capacity: Resources
    """What this node offers."""
    arch: str
    os: str

    def read(self, pids: Iterable[int]) -> Resources:
        """The load against `capacity` since the last reading. `pids` are the roots of this node's tasks."""

    def port_in_use(self, port: Port) -> bool: ...


class HostMeter:
    """Given `cpu_millis` or `memory_bytes`, it offers that much and counts only its own tasks against it."""

    def __init__(self, clock: Clock, folder: Path, cpu_millis: int = 0, memory_bytes: int = 0) -> None:
        self.capacity = Resources(
            cpu_millis or 1000 * (psutil.cpu_count() or 1),
            memory_bytes or psutil.virtual_memory().total,
            psutil.disk_usage(str(folder)).total,
            _LINK_BYTES_PER_S,
            _LINK_BYTES_PER_S,
        )
        self.arch = _ARCHITECTURES.get(platform.machine(), platform.machine())
        self.os = platform.system().lower()
        self._clock = clock
        self._folder = folder
        self._shares_cpu = bool(cpu_millis)
        self._shares_memory = bool(memory_bytes)
        self._counters: dict[object, float] = {}
        self._read_at = 0.0
        psutil.cpu_percent()

    def read(self, pids: Iterable[int]) -> Resources:
        now = self._clock.now()
        elapsed_s, before = max(now - self._read_at, 1e-3), self._counters
        self._read_at, self._counters = now, {}

        def rate(counter: object, value: float) -> float:
            self._counters[counter] = value
            return max(0.0, value - before.get(counter, value)) / elapsed_s

        links = [item for item in psutil.net_io_counters(pernic=True).items() if is_physical(item[0])]
        memory = psutil.virtual_memory()
        used = Resources(
            round(psutil.cpu_percent() / 100 * self.capacity.cpu_millis),
            memory.total - memory.available,
            max(0, self.capacity.disk_bytes - psutil.disk_usage(str(self._folder)).free),
            round(sum(rate((name, "in"), link.bytes_recv) for name, link in links)),
            round(sum(rate((name, "out"), link.bytes_sent) for name, link in links)),
        )
        if not (self._shares_cpu or self._shares_memory):
            return used
        cores, resident = 0.0, 0
        for process in _descendants(pids):
            with contextlib.suppress(psutil.Error):
                cores += rate(process.pid, sum(process.cpu_times()[:2]))
                resident += process.memory_info().rss
        return replace(
            used,
            cpu_millis=round(1000 * cores) if self._shares_cpu else used.cpu_millis,
            memory_bytes=resident if self._shares_memory else used.memory_bytes,
        )

    def port_in_use(self, port: Port) -> bool:
        family = socket.AF_INET6 if ":" in port.host_ip else socket.AF_INET
        kind = socket.SOCK_DGRAM if port.protocol == "udp" else socket.SOCK_STREAM
        try:
            with socket.socket(family, kind) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
                trial.bind((port.host_ip, port.published))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
        return False


def is_physical(link: str) -> bool:
    return not link.startswith(_VIRTUAL_LINKS)


def _descendants(pids: Iterable[int]) -> list[psutil.Process]:
    """The processes and all below them, found in one walk of the process table."""
    roots = set(pids)
    if not roots:
        return []
    found: list[psutil.Process] = []
    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.process_iter(["ppid"]):
        if process.pid in roots:
            found.append(process)
        else:
            children.setdefault(process.info["ppid"], []).append(process)
    for process in found:
        found.extend(children.get(process.pid, ()))
    return found
