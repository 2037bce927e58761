"""One service of the model, read into records."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from fogorch.compose.accelerators import read_demands
from fogorch.compose.deploy import Placement, is_job, read_placement, read_resources, read_restart
from fogorch.compose.extension import (
    check_extension,
    read_radar,
    read_reactions,
    read_tolerations,
    read_webhook,
)
from fogorch.compose.model import shared_with
from fogorch.compose.node import Node, Tag
from fogorch.compose.options import (
    ATTACHMENT_OPTIONS,
    NETWORK_OPTIONS,
    SERVICE_OPTIONS,
    check_refused,
    read_options,
)
from fogorch.compose.ports import MAX_PORTS, read_port
from fogorch.compose.process import read_argv, read_environment
from fogorch.compose.shapes import EXTENSION
from fogorch.compose.source import Place, Warnings, named_file, quote, read_text
from fogorch.compose.uploads import Uploads
from fogorch.compose.volumes import read_mounts, stated_name
from fogorch.spec.stack import (
    Attachment,
    Dependency,
    Network,
    OnLoss,
    Options,
    Port,
    Restart,
    Service,
    Volume,
)

_IMAGE = re.compile(r"[\w\[][\w.:/@\]-]*(?<![:/@])", re.ASCII)
SECCOMP_FILE = re.compile(r"seccomp[=:](?!unconfined$|builtin$|\s*\{)(.+)")
_CONTAINER_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{1,252}")


@dataclass(frozen=True, slots=True)
class ParsedService:
    """A service before it has a group: with what decides that group, and with its lines in the file."""

    service: Service
    node: Node
    placement: Placement
    volumes: frozenset[Volume]
    networks: frozenset[Network]
    ports: Mapping[Port, Place]
    tolerates: frozenset[str]

    @property
    def name(self) -> str:
        return self.service.name

    def at(self, path: str) -> Node:
        return reduce(Node.__getitem__, path.split("."), self.node)


def read_service(name: str, model: Node, uploads: Uploads, warnings: Warnings) -> ParsedService:
    services = model["services"].mapping()
    node = _with_own_containers(services[name], model)
    check_extension(name, node)
    check_refused(node)
    image = _image(name, node)
    if len(node["ports"].items()) > MAX_PORTS:
        raise node["ports"].error(
            f"a service cannot publish more than {MAX_PORTS:,} ports; use network_mode: host"
        )
    ports = {read_port(port, warnings): port.place for port in node["ports"].items()}
    mounts, volumes = read_mounts(name, model, uploads, warnings)
    restart, max_restarts = read_restart(node)
    reservations, limits = read_resources(node)
    with node.place.blamed():
        service = Service(
            name=name,
            image=image,
            command=read_argv(node["command"]),
            entrypoint=read_argv(node["entrypoint"]),
            environment=read_environment(node["environment"]),
            ports=tuple(sorted(ports, key=lambda p: (p.target, p.published, p.protocol, p.host_ip))),
            mounts=mounts,
            restart=restart,
            max_restarts=max_restarts,
            container_name=_container_name(node["container_name"]),
            depends_on=tuple(_dependencies(node["depends_on"], services, warnings)),
            reservations=reservations,
            limits=limits,
            radar=read_radar(node),
            on_anomaly=read_reactions(node),
            webhook=read_webhook(node),
            options=_options(node, uploads.folder),
            networks=_attachments(node),
            network_mode=node["network_mode"].text(""),
            accelerators=read_demands(node),
            is_job=is_job(node),
            is_disposable=node[EXTENSION]["on_loss"].value == OnLoss.REPLACE,
            stays_stopped=restart is Restart.ALWAYS and node["restart"].value == "unless-stopped",
            unset=tuple(sorted(name for name, value in node["environment"].mapping().items() if not value)),
        )
    return ParsedService(
        service=service,
        node=node,
        placement=read_placement(node, services, warnings),
        volumes=volumes,
        networks=_declared_networks(node, model["networks"]),
        ports=ports,
        tolerates=read_tolerations(node),
    )


def _with_own_containers(service: Node, model: Node) -> Node:
    """`container:NAME` for a container of this very file means its service, which is then followed."""
    lent = [(name, mention) for kind, name, mention in shared_with(service) if kind == "container"]
    services = model["services"].mapping() if lent else {}
    owners = {
        each["container_name"].text(f"{model['name'].text()}-{key}-1"): key for key, each in services.items()
    }
    for name, mention in ((name, mention) for name, mention in lent if name in owners):
        for key in (key for key in ("network_mode", "ipc", "pid") if service[key].value == mention.value):
            service = service.with_keys(**{key: mention.with_value(f"service:{owners[name]}")})
        if any(item is mention for item in service["volumes_from"].items()):
            lender = mention.with_value(mention.text().replace(f"container:{name}", owners[name], 1))
            items = [lender if item is mention else item for item in service["volumes_from"].items()]
            service = service.with_keys(volumes_from=service["volumes_from"].with_value(items))
        needed = mention.with_value({}).with_defaults(condition="service_started", required=True)
        service = service.with_keys(depends_on={owners[name]: needed} | service["depends_on"].mapping())
    return service


def _options(service: Node, folder: Path) -> Options:
    if pids := service["deploy"]["resources"]["limits"]["pids"]:
        service = service.with_keys(pids_limit=pids)
    if service["healthcheck"]:
        service = service.with_keys(healthcheck=service["healthcheck"].without("start_interval"))
    if stated := service["security_opt"].items():
        service = service.with_keys(security_opt=[_security_option(option, folder) for option in stated])
    return read_options(service, SERVICE_OPTIONS)


def _security_option(option: Node, folder: Path) -> str:
    """Engines take a seccomp profile itself, and not its path."""
    if not (named := SECCOMP_FILE.fullmatch(option.text())):
        return option.text()
    text = read_text(named_file(str(folder / named[1]), option.place))
    try:
        return f"seccomp={json.dumps(json.loads(text), separators=(',', ':'))}"
    except (ValueError, RecursionError):
        raise option.error(f"the seccomp profile {quote(named[1])} is not JSON") from None


def _dependencies(node: Node, services: Mapping[str, Node], warnings: Warnings) -> Iterator[Dependency]:
    for name, entry in sorted(node.mapping().items()):
        condition = entry["condition"].text()
        if name in services:
            yield Dependency(
                name,
                completed=condition == "service_completed_successfully",
                healthy=condition == "service_healthy",
                restarts=entry["restart"].flag() and entry["restart"].tag is not Tag.IMPLIED,
                is_optional=entry["required"].value is False,
            )
        else:
            warnings.add(
                entry.place, f"the optional dependency {quote(name)} is left out: its profile is off"
            )


def _image(name: str, service: Node) -> str:
    if (image := service["image"]).value:
        if not _IMAGE.fullmatch(image.text()):
            raise image.must_be("the name of an image")
        return image.text()
    if build := service["build"]:
        raise build.error(
            f"nodes do not build: push an image for {quote(name)} first, and name it in 'image'"
        )
    if provider := service["provider"]:
        raise provider.error(f"nodes run no Compose plug-ins, so {quote(name)} needs an 'image' instead")
    return ""


def _container_name(node: Node) -> str:
    if node and not _CONTAINER_NAME.fullmatch(node.text()):
        raise node.must_be("2 to 253 letters, digits, '_', '.' and '-', starting with a letter or digit")
    return node.text("")


def _attachments(service: Node) -> tuple[Attachment, ...]:
    if not service["networks"] and not service["network_mode"].value:
        return (Attachment(),)
    return tuple(
        Attachment(key, tuple(sorted(node["aliases"].texts())), read_options(node, ATTACHMENT_OPTIONS))
        for key, node in sorted(service["networks"].mapping().items())
    )


def _declared_networks(service: Node, declared: Node) -> frozenset[Network]:
    """Those of the service's networks that the file says anything about."""
    networks = (_network(key, declared[key]) for key in service["networks"].mapping())
    return frozenset(network for network in networks if network != Network(network.key))


def _network(key: str, node: Node) -> Network:
    if node["driver"].value == "overlay":  # Each node makes a bridge, and we join them.
        node = node.without("driver", "driver_opts")
    return Network(key, stated_name(node), node["external"].flag(), read_options(node, NETWORK_OPTIONS))
