"""From a launch to the request that makes its container. Nothing here does I/O."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fogorch.core.stack import Argv, Mount, MountKind, Service
from node_agent.execute.docker import containers
from node_agent.execute.docker.hosts import wanted_hosts
from node_agent.execute.docker.options import CONFIG, HOST_CONFIG, Json, device_file, translate
from node_agent.execute.docker.sharing import volume_lenders
from node_agent.execute.runtime import Launch

MIN_MEMORY_BYTES = 6 * 2**20
_CPU_PERIOD_US = 100_000
_MIN_CPU_QUOTA_US = 1000
_DEFAULT_CPU_SHARES = 1024
_MAX_CPU_SHARES = 2**18


@dataclass(frozen=True, slots=True)
class Setting:
    """What a launch means on this engine.

    `lenders` has the inspections of `service:NAME` and `container:NAME`, and `endpoints` the settings for
    each network by its name, the main one first. `mounts` have the node's paths for bundles and secrets.
    """

    image: Json
    lenders: Mapping[str, Json]
    endpoints: Mapping[str, Json]
    links: Sequence[str]
    mounts: Sequence[Mount]


def create_request(owner: str, launch: Launch, setting: Setting) -> Json:
    service, host = launch.service, _host_config(owner, launch, setting)
    config = translate(service.options, CONFIG)
    main = dict(list(setting.endpoints.items())[:1])
    for endpoint in main.values():
        # Engines before 25 take it only for the whole container, and the latest only for an endpoint.
        if mac_address := endpoint.get("MacAddress"):
            config["MacAddress"] = mac_address
    entrypoint = service.entrypoint and list(service.entrypoint.words or [""])
    if service.command == Argv() and not entrypoint:
        # The engine reads an empty command as none, and drops the image's only if given an entrypoint.
        entrypoint = setting.image.get("Entrypoint") or [""]
    labels = containers.labels_of(owner, launch.key) | {
        containers.REVISION: launch.revision,
        containers.NAME: launch.name,
        containers.IMAGE: service.pinned_image,
        containers.NETWORKS: ",".join(setting.endpoints),
        containers.LENDERS: json.dumps(containers.lender_ids(setting.lenders)),
        containers.HOSTS: json.dumps(wanted_hosts(launch)),
    }
    return config | {
        "Image": service.pinned_image,
        "AttachStdout": True,
        "AttachStderr": True,
        "Cmd": service.command and list(service.command.words),
        "Entrypoint": entrypoint,
        "Env": [f"{name}={value}" for name, value in service.environment.items()] + [*service.unset],
        "Labels": config.get("Labels", {}) | labels,
        "ExposedPorts": config.get("ExposedPorts", {}) | {port: {} for port in host["PortBindings"]},
        "NetworkingConfig": {"EndpointsConfig": main},
        "HostConfig": host,
    }


def declared_volumes(image: Json) -> tuple[str, ...]:
    """From an image's configuration."""
    return tuple(sorted({*map(posixpath.normpath, image.get("Volumes") or ())}))


def image_volumes(service: Service, image: Json, lenders: Mapping[str, Json]) -> list[str]:
    """The declared ones that nothing else is mounted on."""
    borrowed = (
        mount["Destination"] for name, _ in volume_lenders(service) for mount in lenders[name]["Mounts"]
    )
    covered = {*service.targets, *map(posixpath.normpath, borrowed)}
    return [path for path in declared_volumes(image) if path not in covered]


def _host_config(owner: str, launch: Launch, setting: Setting) -> Json:
    service, lenders = launch.service, setting.lenders
    host = _resources(service) | translate(service.options, HOST_CONFIG)
    host["NetworkMode"] = service.network_mode or next(iter(setting.endpoints), "none")
    for mode in ("NetworkMode", "IpcMode", "PidMode"):
        if host.get(mode, "").startswith("service:"):
            host[mode] = f"container:{lenders[host[mode]]['Id']}"
    bindings: dict[str, list[Json]] = {}
    for port in service.ports:
        binding = {"HostIp": port.host_ip, "HostPort": str(port.published or "")}
        bindings.setdefault(f"{port.target}/{port.protocol}", []).append(binding)
    borrowed = [(lenders[name], mode) for name, mode in volume_lenders(service)]
    mounts = [
        *setting.mounts,
        *(
            Mount(MountKind.VOLUME, containers.image_volume_name(owner, launch.key, path), path)
            for path in image_volumes(service, setting.image, lenders)
        ),
    ]
    files, requests = _accelerators(launch)
    return host | {
        "RestartPolicy": {"Name": "no"},
        "PortBindings": bindings,
        "Binds": [_bind(mount) for mount in mounts if _needs_bind(mount)],
        "Mounts": [_mount(mount) for mount in mounts if not _needs_bind(mount)],
        "VolumesFrom": [f"{lender['Id']}:{mode}".rstrip(":") for lender, mode in borrowed],
        "Links": setting.links,
        "ExtraHosts": [*host.get("ExtraHosts", ()), *map(":".join, wanted_hosts(launch).items())],
        "Devices": [*host.get("Devices", ()), *files],
        "DeviceRequests": [*host.get("DeviceRequests", ()), *requests],
    }


def _accelerators(launch: Launch) -> tuple[list[Json], list[Json]]:
    paths = {path for devices in launch.devices for device in devices for path in device.paths}
    requests: dict[str, Json] = {}
    # One request for each driver: of several, the engine lets only the last one's devices be seen.
    for demand, devices in zip(launch.service.accelerators, launch.devices, strict=False):
        for device in (device for device in devices if not device.paths):
            request = requests.setdefault(
                device.driver, {"Driver": device.driver, "DeviceIDs": [], "Capabilities": [[]]}
            )
            request["DeviceIDs"].append(device.id)
            wanted = {*request["Capabilities"][0], *(demand.capabilities or [device.type])}
            request["Capabilities"] = [sorted(wanted)]
    return [device_file(path) for path in sorted(paths)], list(requests.values())


def _option(mount: Mount, key: str, default: Any = None) -> Any:
    return json.loads(mount.options[key]) if key in mount.options else default


def _needs_bind(mount: Mount) -> bool:
    """As in Compose. Only `Binds` creates a missing source or relabels one, but it cannot hold a colon."""
    creates = mount.kind is MountKind.BIND and _option(mount, "create_host_path", True)
    is_plain_volume = mount.kind is MountKind.VOLUME and not _option(mount, "nocopy")
    return (
        bool(creates or is_plain_volume or _option(mount, "selinux"))
        and ":" not in mount.source + mount.target
    )


def _bind(mount: Mount) -> str:
    flags = (_option(mount, "selinux"), _option(mount, "propagation"), _option(mount, "nocopy") and "nocopy")
    return (
        f"{mount.source}:{mount.target}:{','.join(['ro' if mount.read_only else 'rw', *filter(None, flags)])}"
    )


def _mount(mount: Mount) -> Json:
    common = {"Source": mount.source, "Target": mount.target, "ReadOnly": mount.read_only}
    if mount.kind is MountKind.VOLUME:
        return common | {"Type": "volume", "VolumeOptions": {"NoCopy": _option(mount, "nocopy", False)}}
    if mount.kind is MountKind.TMPFS:
        options = {"SizeBytes": _option(mount, "size", 0), "Mode": _option(mount, "mode", 0)}
        return common | {"Type": "tmpfs", "TmpfsOptions": options}
    return common | {
        "Type": "bind",
        "ReadOnly": mount.read_only or mount.kind is MountKind.SECRET,
        "BindOptions": {"Propagation": _option(mount, "propagation", "")},
    }


def _resources(service: Service) -> Json:
    limits, reserved = service.limits, service.reservations
    resources = {"Memory": limits.memory_bytes}
    if limits.cpu_millis:
        # Not NanoCpus, which a node with fewer cores than the limit refuses.
        period_us = resources["CpuPeriod"] = service.option("cpu_period") or _CPU_PERIOD_US
        resources["CpuQuota"] = max(limits.cpu_millis * period_us // 1000, _MIN_CPU_QUOTA_US)
    if reserved.cpu_millis:
        # On top of the default weight, so that reserving a little is never worse than reserving nothing.
        shares = _DEFAULT_CPU_SHARES * (1000 + reserved.cpu_millis) // 1000
        resources["CpuShares"] = min(shares, _MAX_CPU_SHARES)
    if reserved.memory_bytes:
        resources["MemoryReservation"] = max(reserved.memory_bytes, MIN_MEMORY_BYTES)
    return resources
