"""How fogorch marks its containers, and how it reads the engine's reports of them. Nothing here does I/O."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from ipaddress import IPv4Interface

from fogorch.spec.stack import Port
from node_agent.docker.features import Features
from node_agent.docker.options import Json
from node_agent.runtime.hold_file import HOLD_FOLDER
from node_agent.runtime.interface import Container, ContainerKey, Health

OWNER = "fogorch.owner"
STACK = "fogorch.stack"
SERVICE = "fogorch.service"
REPLICA = "fogorch.replica"
REVISION = "fogorch.revision"
NETWORKS = "fogorch.networks"
LENDERS = "fogorch.lenders"
HOSTS = "fogorch.hosts"
NAME = "fogorch.name"
IMAGE = "fogorch.image"
DEVICES = "fogorch.devices"
MESH_NETWORK = "zz-fogorch-"
"""The start of its name. It sorts last, since the engine looks a container up by the order of networks."""

_HEALTH = {health.value: health for health in Health} | {"reset": Health.STARTING}


def labels_of(owner: str, key: ContainerKey) -> dict[str, str]:
    return {OWNER: owner, STACK: key.stack, SERVICE: key.service, REPLICA: str(key.replica)}


def key_of(owner: str, labels: Mapping[str, str] | None) -> ContainerKey | None:
    """None for a container that is not the owner's."""
    if not labels or labels.get(OWNER) != owner or not labels.get(REPLICA, "").isdecimal():
        return None
    return ContainerKey(labels.get(STACK, ""), labels.get(SERVICE, ""), int(labels[REPLICA]))


def has_other_image(labels: Mapping[str, str], image: str) -> bool:
    """Whether the container runs another image than the one that its labels were made for."""
    return labels.get(IMAGE, image) != image


def precedence(labels: Mapping[str, str], name: str, *, running: bool) -> tuple[bool, bool]:
    """Other tools copy containers with their labels. Of those with one key, the highest value is ours."""
    return labels.get(NAME) == name.removeprefix("/"), running


def image_volume_name(owner: str, key: ContainerKey, target: str) -> str:
    """Stands in for the anonymous volume that the engine would make, and lose at the next update."""
    return f"fogorch-{hashlib.sha256(repr((owner, *key, target)).encode()).hexdigest()[:16]}"


def lender_ids(lenders: Mapping[str, Json]) -> dict[str, str]:
    """Returns the id of each service's container, given the inspections of all lenders."""
    services = (name for name in lenders if name.startswith("service:"))
    return {name.removeprefix("service:"): lenders[name]["Id"] for name in services}


def lenders_in(details: Json) -> dict[str, str]:
    """The `lender_ids` that the container was made with."""
    return dict(json.loads(details["Config"]["Labels"].get(LENDERS, "{}")))


def read_container(details: Json, network_holder: Json, features: Features) -> Container:
    """`network_holder` is the inspection of the container whose network it is in, often its own."""
    state = details["State"]
    running = state["Running"]
    mounts = (mount for mount in details["Mounts"] or () if mount["Destination"] != HOLD_FOLDER)
    return Container(
        revision=(details["Config"]["Labels"] or {}).get(REVISION, ""),
        name=details["Name"].removeprefix("/"),
        running=running,
        exit_code=None if running or state["Status"] == "created" else state["ExitCode"],
        oom_killed=state["OOMKilled"] and not running,
        pid=state["Pid"],
        ports=_read_ports(details["NetworkSettings"]["Ports"] or {}) if running else (),
        id=details["Id"],
        health=_HEALTH.get((state.get("Health") or {}).get("Status", "")) if running else None,
        addresses=_read_addresses(network_holder, features) if running else {},
        paused=state["Paused"],
        image_id=details["Image"],
        volumes={m["Destination"]: m["Name"] for m in mounts if m["Type"] == "volume"},
        device_ids=tuple(json.loads((details["Config"]["Labels"] or {}).get(DEVICES, "[]"))),
    )


def read_disk_usage(owner: str, listed: list[Json], report: Json) -> dict[ContainerKey, int]:
    """Joins the list of containers with the answer to `df`, where Podman gives no labels or mounts.

    A volume counts for each container that mounts it, and -1 is no size.
    """
    volumes = {volume["Name"]: max(0, volume["UsageData"]["Size"]) for volume in report["Volumes"] or ()}
    written = {entry["Id"]: max(0, entry.get("SizeRw", 0)) for entry in report["Containers"] or ()}
    return {
        key: written.get(entry["Id"], 0) + sum(volumes.get(m.get("Name"), 0) for m in entry["Mounts"] or ())
        for entry in listed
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


def _read_addresses(details: Json, features: Features) -> dict[str, str]:
    """Maps each of the container's addresses to the node's on that network. The mesh network's is first."""
    is_on_host = details["HostConfig"]["NetworkMode"] == "host"
    if features.is_rootless and not (is_on_host and features.podman):
        return {}  # They are in a namespace of the engine's. Out here, they may be another machine's.
    if is_on_host:
        return {"127.0.0.1": "127.0.0.1"}
    networks = details["NetworkSettings"]["Networks"] or {}
    # Later engines name no gateway on an internal network, where the node has the first address all the same.
    return {
        address: found["Gateway"] or str(IPv4Interface((address, found["IPPrefixLen"])).network[1])
        for found in map(networks.__getitem__, sorted(networks, key=lambda n: not n.startswith(MESH_NETWORK)))
        if (address := found["IPAddress"])
    }
