"""Translates between fogorch's records and the JSON of the Docker Engine API. Nothing here does I/O."""

import hashlib
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fogorch.core.stack import Mount, MountKind, Port, Service
from node_agent.execute.runtime import Container, ContainerKey, Launch

Json = dict[str, Any]

OWNER = "fogorch.owner"
STACK = "fogorch.stack"
SERVICE = "fogorch.service"
REPLICA = "fogorch.replica"
REVISION = "fogorch.revision"
NETWORK = "fogorch.network"

MIN_MEMORY_BYTES = 6 * 2**20
_CPU_PERIOD_US = 100_000
_MIN_CPU_QUOTA_US = 1000
_DEFAULT_CPU_SHARES = 1024
_MAX_CPU_SHARES = 2**18


def labels_of(owner: str, key: ContainerKey) -> dict[str, str]:
    return {OWNER: owner, STACK: key.stack, SERVICE: key.service, REPLICA: str(key.replica)}


def key_of(owner: str, labels: Mapping[str, str] | None) -> ContainerKey | None:
    """None for a container that is not the owner's."""
    if not labels or labels.get(OWNER) != owner or not labels.get(REPLICA, "").isdecimal():
        return None
    return ContainerKey(labels.get(STACK, ""), labels.get(SERVICE, ""), int(labels[REPLICA]))


def scratch_volume(owner: str, key: ContainerKey, target: str) -> str:
    """Stands in for the anonymous volume that the engine would make, and lose at the next update."""
    return f"fogorch-{hashlib.sha256(repr((owner, *key, target)).encode()).hexdigest()[:16]}"


def create_request(owner: str, launch: Launch, network: str, image_volumes: Iterable[str]) -> Json:
    service = launch.service
    bare = {posixpath.normpath(path) for path in image_volumes} - {mount.target for mount in service.mounts}
    scratch = (
        Mount(MountKind.VOLUME, scratch_volume(owner, launch.key, path), path) for path in sorted(bare)
    )
    mounts = (*service.mounts, *scratch)
    bindings: dict[str, list[Json]] = {}
    for port in service.ports:
        binding = {"HostIp": port.host_ip, "HostPort": str(port.published or "")}
        bindings.setdefault(f"{port.target}/{port.protocol}", []).append(binding)
    return {
        "Image": service.image,
        "Cmd": service.command and list(service.command.words),
        "Entrypoint": service.entrypoint and list(service.entrypoint.words or [""]),
        "Env": [f"{name}={value}" for name, value in service.environment.items()],
        "Labels": labels_of(owner, launch.key) | {REVISION: launch.revision, NETWORK: network},
        "ExposedPorts": {port: {} for port in bindings},
        "NetworkingConfig": {"EndpointsConfig": {network: {"Aliases": [launch.key.service]}}},
        "HostConfig": {
            "NetworkMode": network,
            "RestartPolicy": {"Name": "no"},
            "PortBindings": bindings,
            "Binds": [_bind(mount) for mount in mounts if _is_plain_bind(mount)],
            "Mounts": [_mount(mount) for mount in mounts if not _is_plain_bind(mount)],
            **_resources(service),
        },
    }


def read_container(details: Json) -> Container:
    """From the answer to an inspection."""
    state = details["State"]
    running = state["Running"]
    return Container(
        revision=(details["Config"]["Labels"] or {}).get(REVISION, ""),
        name=details["Name"].removeprefix("/"),
        running=running,
        exit_code=None if running or state["Status"] == "created" else state["ExitCode"],
        oom_killed=state["OOMKilled"] and not running,
        pid=state["Pid"],
        ports=_read_ports(details["NetworkSettings"]["Ports"] or {}) if running else (),
        id=details["Id"],
    )


def read_disk_usage(owner: str, report: Json) -> dict[ContainerKey, int]:
    """From the answer to `df`. A volume counts for each container that mounts it, and -1 is no size."""
    volumes = {volume["Name"]: max(0, volume["UsageData"]["Size"]) for volume in report["Volumes"] or ()}
    return {
        key: max(0, entry.get("SizeRw", 0))
        + sum(volumes.get(m.get("Name"), 0) for m in entry["Mounts"] or ())
        for entry in report["Containers"] or ()
        if (key := key_of(owner, entry["Labels"]))
    }


def _read_ports(bindings: Json) -> tuple[Port, ...]:
    ports = []
    for exposed, published in bindings.items():
        target, _, protocol = exposed.partition("/")
        for binding in published or ():
            host_ip = "" if binding["HostIp"] == "0.0.0.0" else binding["HostIp"]
            ports.append(Port(int(target), int(binding["HostPort"]), protocol, host_ip))
    # A port on every address is listed once for IPv4 and once for IPv6.
    return tuple(port for port in ports if port.host_ip != "::" or replace(port, host_ip="") not in ports)


def _is_plain_bind(mount: Mount) -> bool:
    """Only `Binds` creates a missing source, but its syntax cannot hold a colon."""
    return mount.kind is MountKind.BIND and ":" not in mount.source + mount.target


def _bind(mount: Mount) -> str:
    return f"{mount.source}:{mount.target}:{'ro' if mount.read_only else 'rw'}"


def _mount(mount: Mount) -> Json:
    return {"Type": mount.kind, "Source": mount.source, "Target": mount.target, "ReadOnly": mount.read_only}


def _resources(service: Service) -> Json:
    limits, reserved = service.limits, service.reservations
    resources = {"Memory": limits.memory_bytes}
    if limits.cpu_millis:
        # Not NanoCpus, which a node with fewer cores than the limit refuses.
        resources["CpuPeriod"] = _CPU_PERIOD_US
        resources["CpuQuota"] = max(limits.cpu_millis * _CPU_PERIOD_US // 1000, _MIN_CPU_QUOTA_US)
    if reserved.cpu_millis:
        # On top of the default weight, so that reserving a little is never worse than reserving nothing.
        shares = _DEFAULT_CPU_SHARES * (1000 + reserved.cpu_millis) // 1000
        resources["CpuShares"] = min(shares, _MAX_CPU_SHARES)
    if reserved.memory_bytes:
        resources["MemoryReservation"] = max(reserved.memory_bytes, MIN_MEMORY_BYTES)
    return resources
