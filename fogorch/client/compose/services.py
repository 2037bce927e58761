"""One service: first brought to Compose's long forms, then read into records."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from fogorch.client.compose.dependencies import check_service, expand_dependencies, read_dependencies
from fogorch.client.compose.deploy import (
    Placement,
    expand_deploy,
    read_placement,
    read_radar,
    read_resources,
    read_restart,
)
from fogorch.client.compose.node import Node
from fogorch.client.compose.ports import expand_ports, read_port
from fogorch.client.compose.process import expand_argv, expand_environment, read_argv, read_environment
from fogorch.client.compose.source import Budget, Place, Warnings, quote
from fogorch.client.compose.variables import Variables
from fogorch.client.compose.volumes import expand_mounts, read_mounts
from fogorch.client.compose.watching import read_reactions, read_tolerations, read_webhook
from fogorch.core.stack import Port, Service, Volume

_IMAGE = re.compile(r"[\w\[][\w.:/@\]-]*(?<![:/@])", re.ASCII)
_CONTAINER_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{1,252}")


@dataclass(frozen=True, slots=True)
class Member:
    """A service, with what it takes to choose its group and to point at its lines."""

    service: Service
    node: Node
    placement: Placement
    volumes: frozenset[Volume]
    ports: Mapping[Port, Place]
    network_of: str
    has_devices: bool
    tolerates: frozenset[str]

    @property
    def name(self) -> str:
        return self.service.name


def expand_service(node: Node, folder: Path, variables: Variables, ports: Budget, warnings: Warnings) -> Node:
    home = variables.values.get("HOME", "")
    return node.with_defaults(command=None, entrypoint=None).rewritten(
        {
            "command": lambda each: expand_argv(each, warnings),
            "entrypoint": lambda each: expand_argv(each, warnings),
            "environment": lambda each: expand_environment(each, variables, warnings),
            "ports": lambda each: expand_ports(each, ports, warnings),
            "volumes": lambda each: expand_mounts(each, folder, home, warnings),
            "depends_on": expand_dependencies,
            "deploy": expand_deploy,
        }
    )


def read_service(
    name: str, node: Node, services: Collection[str], declared: Mapping[str, Volume], warnings: Warnings
) -> Member:
    ports = {read_port(port, warnings): port.place for port in node["ports"].items()}
    mounts, volumes = read_mounts(name, node["volumes"], declared, warnings)
    restart, max_restarts = read_restart(node)
    resources = node["deploy"]["resources"]
    with node.place.blamed():
        service = Service(
            name=name,
            image=_image(name, node),
            command=read_argv(node["command"]),
            entrypoint=read_argv(node["entrypoint"]),
            environment=read_environment(node["environment"]),
            ports=tuple(sorted(ports, key=lambda p: (p.target, p.published, p.protocol, p.host_ip))),
            mounts=mounts,
            restart=restart,
            max_restarts=max_restarts,
            container_name=_container_name(node["container_name"]),
            depends_on=read_dependencies(node["depends_on"], services, warnings),
            reservations=read_resources(resources["reservations"]),
            limits=read_resources(resources["limits"]),
            radar=read_radar(node),
            on_anomaly=read_reactions(node),
            webhook=read_webhook(node),
        )
    if 0 < service.limits.memory_bytes < service.reservations.memory_bytes:
        raise resources["reservations"]["memory"].error("the memory reservation is above the memory limit")
    return Member(
        service=service,
        node=node,
        placement=read_placement(node, services, warnings),
        volumes=volumes,
        ports=ports,
        network_of=_network_of(node["network_mode"], services),
        has_devices=bool(node["devices"].items()),
        tolerates=read_tolerations(node),
    )


def _image(name: str, service: Node) -> str:
    if image := service["image"]:
        if not _IMAGE.fullmatch(image.text()):
            raise image.must_be("the name of an image")
        return image.text()
    if build := service["build"]:
        raise build.error(
            f"nodes do not build: push an image for {quote(name)} first, and name it in 'image'"
        )
    if extends := service["extends"]:
        raise extends.error(f"'extends' is not supported yet, so {quote(name)} needs an 'image' of its own")
    if not service["command"].items():
        raise service.error(f"the service {quote(name)} needs an 'image', or a 'command' to run as a process")
    return ""


def _container_name(node: Node) -> str:
    if node and not _CONTAINER_NAME.fullmatch(node.text()):
        raise node.must_be("2 to 253 letters, digits, '_', '.' and '-', starting with a letter or digit")
    return node.text("")


def _network_of(node: Node, services: Collection[str]) -> str:
    kind, _, name = node.text("").partition(":")
    if kind != "service":
        return ""
    check_service(name, node, services)
    return name
