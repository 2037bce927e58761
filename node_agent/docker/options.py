"""What Compose's keys mean to the Docker Engine API. Nothing here does I/O."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fogorch.errors import EngineError
from fogorch.spec.stack import Attachment, MountKind, Network, Options, Service

Json = dict[str, Any]
Meaning = str | Callable[[Any], Json]
"""The field that takes the value as it is, or a function from the value to fields."""

_CDI_NAME = re.compile(r"[\w.-]+/[\w.-]+=[\w.:-]+")
_LAST_PORT = 65535
_THROTTLES = {
    "device_read_bps": "BlkioDeviceReadBps",
    "device_read_iops": "BlkioDeviceReadIOps",
    "device_write_bps": "BlkioDeviceWriteBps",
    "device_write_iops": "BlkioDeviceWriteIOps",
}


def _elsewhere(_: object) -> Json:
    return {}


def _names(names: object) -> Json:
    """Only checks the value. It names other containers, which have to be looked up first."""
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise TypeError(names)
    return {}


def _texts(values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def _capabilities(names: list[str]) -> list[str]:
    bare = {name.upper().removeprefix("CAP_") for name in names}
    return sorted(name if name == "ALL" else f"CAP_{name}" for name in bare)


def _port_ranges(entries: list[str | int]) -> list[tuple[range, str]]:
    found = []
    for entry in entries:
        numbers, _, protocol = str(entry).partition("/")
        first, _, last = numbers.partition("-")
        found.append((range(max(int(first), 0), min(int(last or first), _LAST_PORT) + 1), protocol or "tcp"))
    if sum(len(numbers) for numbers, _ in found) > 2 * _LAST_PORT:
        raise ValueError(entries)
    return found


def _expose(entries: list[str | int]) -> Json:
    ranges = _port_ranges(entries)
    return {
        "ExposedPorts": {f"{number}/{protocol}": {} for numbers, protocol in ranges for number in numbers}
    }


def _healthcheck(check: Json) -> Json:
    durations = ("interval", "timeout", "start_period", "start_interval")
    fields = {name.title().replace("_", ""): round(check[name] * 1e9) for name in durations if name in check}
    test = ["NONE"] if check.get("disable") else check.get("test")
    return {"Healthcheck": {"Test": test, "Retries": check.get("retries", 0), **fields}}


def _blkio(config: Json) -> Json:
    weights = [{"Path": e["path"], "Weight": e["weight"]} for e in config.get("weight_device", ())]
    return {"BlkioWeight": config.get("weight", 0), "BlkioWeightDevice": weights} | {
        field: [{"Path": entry["path"], "Rate": entry["rate"]} for entry in config.get(key, ())]
        for key, field in _THROTTLES.items()
    }


def device_file(source: str, target: str = "", permissions: str = "") -> Json:
    return {
        "PathOnHost": source,
        "PathInContainer": target or source,
        "CgroupPermissions": permissions or "rwm",
    }


def _devices(devices: list[Json]) -> Json:
    names = [device["source"] for device in devices if _CDI_NAME.fullmatch(device["source"])]
    return {
        "Devices": [device_file(**device) for device in devices if device["source"] not in names],
        "DeviceRequests": [{"Driver": "cdi", "DeviceIDs": names}] if names else [],
    }


def _security(options: list[str]) -> Json:
    """The engine does not know `systempaths`, which its clients translate."""
    rest = [option for option in options if option != "systempaths=unconfined"]
    return {"SecurityOpt": rest} | ({"MaskedPaths": [], "ReadonlyPaths": []} if rest != options else {})


def _ulimits(limits: Json) -> Json:
    pairs = {name: n if isinstance(n, dict) else {"soft": n, "hard": n} for name, n in limits.items()}
    return {
        "Ulimits": [
            {"Name": name, "Soft": pair.get("soft", 0), "Hard": pair.get("hard", 0)}
            for name, pair in pairs.items()
        ]
    }


def _ipam(ipam: Json) -> Json:
    pool = {
        "subnet": "Subnet",
        "ip_range": "IPRange",
        "gateway": "Gateway",
        "aux_addresses": "AuxiliaryAddresses",
    }
    pools = [{pool[key]: value for key, value in entry.items()} for entry in ipam.get("config", ())]
    return {
        "IPAM": {"Driver": ipam.get("driver", "default"), "Config": pools, "Options": ipam.get("options")}
    }


CONFIG: Mapping[str, Meaning] = {
    "domainname": "Domainname",
    "expose": _expose,
    "healthcheck": _healthcheck,
    "hostname": "Hostname",
    "labels": lambda labels: {"Labels": _texts(labels)},
    "mac_address": "MacAddress",
    "platform": _elsewhere,
    "pull_policy": _elsewhere,
    "stdin_open": "OpenStdin",
    "stop_grace_period": lambda seconds: {"StopTimeout": math.ceil(seconds)},
    "stop_signal": "StopSignal",
    "tty": "Tty",
    "user": lambda user: {"User": str(user)},
    "working_dir": "WorkingDir",
}
HOST_CONFIG: Mapping[str, Meaning] = {
    "blkio_config": _blkio,
    "cap_add": lambda names: {"CapAdd": _capabilities(names)},
    "cap_drop": lambda names: {"CapDrop": _capabilities(names)},
    "cgroup": "CgroupnsMode",
    "cgroup_parent": "CgroupParent",
    "cpu_period": "CpuPeriod",
    "cpu_quota": "CpuQuota",
    "cpu_rt_period": "CpuRealtimePeriod",
    "cpu_rt_runtime": "CpuRealtimeRuntime",
    "cpu_shares": "CpuShares",
    "cpuset": "CpusetCpus",
    "device_cgroup_rules": "DeviceCgroupRules",
    "devices": _devices,
    "dns": "Dns",
    "dns_opt": "DnsOptions",
    "dns_search": "DnsSearch",
    "external_links": _names,
    "extra_hosts": lambda hosts: {"ExtraHosts": [host.replace("=", ":", 1) for host in hosts]},
    "group_add": lambda groups: {"GroupAdd": list(map(str, groups))},
    "init": "Init",
    "ipc": lambda mode: {"IpcMode": mode.strip()},
    "links": _names,
    "logging": lambda log: {
        "LogConfig": {"Type": log.get("driver"), "Config": _texts(log.get("options", {}))}
    },
    "mem_swappiness": "MemorySwappiness",
    "memswap_limit": "MemorySwap",
    "oom_kill_disable": "OomKillDisable",
    "oom_score_adj": "OomScoreAdj",
    "pid": lambda mode: {"PidMode": mode.strip()},
    "pids_limit": "PidsLimit",
    "privileged": "Privileged",
    "read_only": "ReadonlyRootfs",
    "runtime": "Runtime",
    "security_opt": _security,
    "shm_size": "ShmSize",
    "storage_opt": lambda options: {"StorageOpt": _texts(options)},
    "sysctls": lambda values: {"Sysctls": _texts(values)},
    "tmpfs": lambda entries: {"Tmpfs": dict(entry.partition(":")[::2] for entry in entries)},
    "ulimits": _ulimits,
    "userns_mode": "UsernsMode",
    "uts": "UTSMode",
    "volumes_from": _names,
}
_SERVICE: Mapping[str, Meaning] = {**CONFIG, **HOST_CONFIG, "expose": lambda ports: {"": _port_ranges(ports)}}
"""This table is for checks, which run at every bid and so must not expand ranges of ports."""
_ADDRESSES: Mapping[str, Meaning] = {
    "ipv4_address": "IPv4Address",
    "ipv6_address": "IPv6Address",
    "link_local_ips": "LinkLocalIPs",
}
_ENDPOINT: Mapping[str, Meaning] = {
    "driver_opts": lambda options: {"DriverOpts": _texts(options)},
    "mac_address": "MacAddress",
    "priority": _elsewhere,
}
_NETWORK: Mapping[str, Meaning] = {
    "attachable": "Attachable",
    "driver": "Driver",
    "driver_opts": lambda options: {"Options": _texts(options)},
    "enable_ipv6": "EnableIPv6",
    "internal": "Internal",
    "ipam": _ipam,
    "labels": CONFIG["labels"],
}
_VOLUME: Mapping[str, Meaning] = {
    "driver": "Driver",
    "driver_opts": _ENDPOINT["driver_opts"],
    "labels": CONFIG["labels"],
}
_BIND = ("create_host_path", "propagation", "selinux")
_MOUNTS = {
    MountKind.BIND: (*_BIND, "recursive"),
    MountKind.BUNDLE: (*_BIND, "recursive"),
    MountKind.VOLUME: (*_BIND, "nocopy", "subpath"),
    MountKind.TMPFS: ("mode", "size"),
    MountKind.SECRET: ("gid", "mode", "uid"),
}


def translate(options: Options, meanings: Mapping[str, Meaning]) -> Json:
    """Skips the options that have no meaning here."""
    fields: Json = {}
    for key in sorted(key for key in options if key in meanings):
        try:
            meaning, value = meanings[key], json.loads(options[key])
            fields |= {meaning: value} if isinstance(meaning, str) else meaning(value)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise EngineError(f"this node cannot read the value of {key}; upgrade its agent") from None
    return fields


def check_service(service: Service) -> None:
    """A newer client may have sent what this release does not know."""
    _check_known(service.options, _SERVICE)
    translate(service.options, _SERVICE)
    for attachment in service.networks:
        if attachment.options:
            endpoint_request(attachment)
    for mount in service.mounts:
        _check_known(mount.options, _MOUNTS[mount.kind])
        translate(mount.options, dict.fromkeys(mount.options, _elsewhere))


def ranked_networks(service: Service) -> list[Attachment]:
    """Returns the service's networks, with the main one first."""
    attachments = () if service.network_mode else service.networks
    return sorted(attachments, key=lambda a: (-json.loads(a.options.get("priority", "0")), a.network))


def endpoint_request(attachment: Attachment) -> Json:
    _check_known(attachment.options, {*_ADDRESSES, *_ENDPOINT})
    addresses = translate(attachment.options, _ADDRESSES)
    return translate(attachment.options, _ENDPOINT) | {"IPAMConfig": addresses or None}


def network_request(network: Network) -> Json:
    _check_known(network.options, _NETWORK)
    return {"Driver": "bridge"} | translate(network.options, _NETWORK)


def volume_request(options: Options) -> Json:
    _check_known(options, _VOLUME)
    return translate(options, _VOLUME)


def _check_known(options: Options, known: Collection[str]) -> None:
    if unknown := sorted(key for key in options if key not in known):
        raise EngineError(f"this node does not know the option {unknown[0][:40]}; upgrade its agent")
