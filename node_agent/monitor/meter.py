"""How the agent measures its machine: the interface, and its implementation for a real host."""

import asyncio
import errno
import platform
import socket
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil

from fogorch.spec.addresses import Address
from fogorch.spec.resources import Resources
from fogorch.spec.stack import ARCHITECTURES, Port
from node_agent.monitor import cgroups, processes
from node_agent.monitor.cgroups import Counters
from node_agent.monitor.memory import LostProcesses, read_stalls
from node_agent.monitor.samples import HOST, RunningContainer, Sample, Subject

_LINK_BYTES_PER_S = 125_000_000  # Virtual and wireless links report no speed, so all count as gigabit.
_VIRTUAL_LINKS = ("lo", "docker", "br-", "veth")
_ETHERNET = 1
_AMOUNTS = ("memory", "disk")


class Meter(Protocol):
    capacity: Resources
    """What this node offers."""
    arch: str
    os: str

    async def read(self, running: Mapping[Subject, RunningContainer]) -> Sample:
        """Rates are since the last reading. The host's usage is what counts against `capacity`."""

    def port_in_use(self, port: Port) -> bool: ...

    async def round_trip_s(self, address: Address, timeout_s: float) -> float | None:
        """None if nothing comes back."""


class HostMeter:
    """Given `cpu_millis` or `memory_bytes`, it offers that much and counts only its own tasks against it."""

    def __init__(
        self,
        disk: Path,
        cpu_millis: int = 0,
        memory_bytes: int = 0,
        now: Callable[[], float] = time.monotonic,
        sysfs: Path = Path("/sys"),
    ) -> None:
        space = psutil.disk_usage(str(disk))
        self.capacity = Resources(
            cpu_millis or 1000 * (psutil.cpu_count() or 1),
            memory_bytes or psutil.virtual_memory().total,
            space.used + space.free,  # As in `df`, without what is set aside for root.
            _LINK_BYTES_PER_S,
            _LINK_BYTES_PER_S,
        )
        self.arch = ARCHITECTURES.get(platform.machine(), platform.machine())
        self.os = platform.system().lower()
        self._disk = disk
        self._now = now
        self._sysfs = sysfs
        self._shared = [metric for metric, share in (("cpu", cpu_millis), ("memory", memory_bytes)) if share]
        self._probes: dict[tuple[int, str], list[cgroups.Probe]] = {}
        self._last: dict[object, Counters] = {}
        self._read_at = 0.0
        self._lost = LostProcesses()

    async def read(self, running: Mapping[Subject, RunningContainer]) -> Sample:
        return await asyncio.to_thread(self._read, running)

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

    async def round_trip_s(self, address: Address, timeout_s: float) -> float | None:
        return await asyncio.to_thread(_time_handshake, address, timeout_s)

    def _read(self, running: Mapping[Subject, RunningContainer]) -> Sample:
        now = self._now()
        elapsed_s, before = max(now - self._read_at, 1e-3), self._last
        self._read_at, self._last = now, {}

        def usage(source: object, counters: Counters) -> dict[str, float]:
            """A counter that is new, or that has wrapped or been reset, says nothing this time."""
            self._last[source], last = counters, before.get(source, {})
            return {
                metric: value if metric in _AMOUNTS else (value - last[metric]) / elapsed_s
                for metric, value in counters.items()
                if metric in _AMOUNTS or last.get(metric, float("inf")) <= value
            }

        found = self._read_containers(running)
        containers = {subject: usage((subject, running[subject].pid), found[subject]) for subject in running}
        throttled = {subject: each.pop("throttled", 0.0) for subject, each in containers.items()}
        host = usage(HOST, self._read_host() | read_stalls())
        pressure = host.pop("stalled", 0.0)
        for metrics, devices in (
            (("disk_read", "disk_write"), _read_disks(self._sysfs)),
            (("net_in", "net_out"), _read_links(self._sysfs)),
        ):
            parts = [usage((metrics, name), counters) for name, counters in devices.items()]
            host |= {metric: total for metric in metrics if (total := _sum(parts, metric)) is not None}
        for metric in self._shared:
            host[metric] = sum(each.get(metric, 0) for each in containers.values())
        return Sample(host, containers, throttled, pressure, self._lost.find(running))

    def _read_containers(self, running: Mapping[Subject, RunningContainer]) -> dict[Subject, Counters]:
        trees = processes.read_trees({container.pid for container in running.values() if not container.id})
        known, self._probes = self._probes, {}
        found = {}
        for subject, container in running.items():
            if container.id:
                key = (container.pid, container.id)
                probes = self._probes[key] = known.get(key) or cgroups.locate(*key)
            counters = cgroups.read(probes) if container.id else trees.get(container.pid, {})
            found[subject] = (
                counters if container.disk_bytes is None else counters | {"disk": container.disk_bytes}
            )
        return found

    def _read_host(self) -> Counters:
        times, memory = psutil.cpu_times()._asdict(), psutil.virtual_memory()
        # A guest's time is in the user's as well.
        busy_s = sum(
            s for state, s in times.items() if state not in ("idle", "iowait", "guest", "guest_nice")
        )
        counters = {"cpu": busy_s, "memory": memory.total - memory.available}
        with suppress(OSError):
            counters["disk"] = max(0, self.capacity.disk_bytes - psutil.disk_usage(str(self._disk)).free)
        return counters


def is_physical(link: str) -> bool:
    return not link.startswith(_VIRTUAL_LINKS)


def _read_disks(sysfs: Path) -> dict[str, Counters]:
    """Volumes, arrays and loop devices pass their bytes on to the hardware, so only that counts."""
    try:
        disks = psutil.disk_io_counters(perdisk=True, nowrap=False)
    except (OSError, NotImplementedError):
        return {}
    block = sysfs / "block"
    return {
        name: {"disk_read": n.read_bytes, "disk_write": n.write_bytes}
        for name, n in disks.items()
        if not block.exists() or _is_hardware(block / name.replace("/", "!"))
    }


def _read_links(sysfs: Path) -> dict[str, Counters]:
    links = psutil.net_io_counters(pernic=True, nowrap=False)
    return {
        name: {"net_in": links[name].bytes_recv, "net_out": links[name].bytes_sent}
        for name in _outer_links(links, sysfs / "class/net")
    }


def _outer_links(names: Collection[str], net: Path) -> list[str]:
    """Returns the links by which bytes leave the machine. Bonds, VLANs, bridges and tunnels use those."""
    if hardware := [name for name in names if _is_hardware(net / name)]:
        # Hardware may be stacked too: a switch's ports on their conduit, or Hyper-V's link on its fast path.
        return [
            name for name in hardware if not any((net / up / f"lower_{name}").exists() for up in hardware)
        ]
    lowest = [name for name in names if is_physical(name) and not any((net / name).glob("lower_*"))]
    return [name for name in lowest if _leads_out_of_container(net / name)] or lowest


def _is_hardware(device: Path) -> bool:
    try:
        return "virtual" not in device.readlink().parts
    except OSError:
        return False


def _leads_out_of_container(link: Path) -> bool:
    """It is an Ethernet link with a peer or a parent, as a veth or a macvlan is, and unlike a tunnel."""
    try:
        kind, index, peer = (int((link / name).read_text()) for name in ("type", "ifindex", "iflink"))
    except OSError:
        return False
    return kind == _ETHERNET and peer not in (0, index)


def _sum(parts: list[dict[str, float]], metric: str) -> float | None:
    return sum(part[metric] for part in parts) if all(metric in part for part in parts) else None


def _time_handshake(address: Address, timeout_s: float) -> float | None:
    """Times a TCP handshake, which needs no root. A closed port answers as quickly as an open one."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(
            address.host.strip("[]"), address.port, 0, socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as trial:
            trial.settimeout(timeout_s)
            started_at = time.perf_counter()
            with suppress(ConnectionRefusedError):
                trial.connect(target)
            return time.perf_counter() - started_at
    except (OSError, UnicodeError):
        return None
