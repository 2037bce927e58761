"""The steps from a path to a stack: load, interpolate, expand to long forms, check keys, read, group."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fogorch.client.compose.dependencies import check_cycles
from fogorch.client.compose.document import load_document
from fogorch.client.compose.groups import form_groups
from fogorch.client.compose.keys import SERVICE, TOP_LEVEL, check_keys
from fogorch.client.compose.node import Node
from fogorch.client.compose.ports import MAX_PORTS
from fogorch.client.compose.services import expand_service, read_service
from fogorch.client.compose.source import Budget, Place, Warnings, quote
from fogorch.client.compose.variables import Variables
from fogorch.client.compose.volumes import read_volume, resolve_volume
from fogorch.core.names import check_name
from fogorch.core.stack import Stack, Volume

FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")

_NAME_VARIABLE = "COMPOSE_PROJECT_NAME"


@dataclass(frozen=True)
class ComposeFile:
    """Each warning is `file:line: text`. `resolved` is shaped like `docker compose config --format json`.

    `blobs` has the content of bundles and secrets, under the names that mounts give in `blob`.
    """

    stack: Stack
    warnings: tuple[str, ...]
    resolved: Mapping[str, Any]
    blobs: Mapping[str, bytes] = field(default_factory=dict, repr=False)


def read_compose(
    path: str | os.PathLike[str], *, name: str | None = None, environ: Mapping[str, str] | None = None
) -> ComposeFile:
    """Reads a Compose file, or the one in a folder. Anything wrong with it is a `ComposeError`."""
    return compose_in(load_compose(Path(path)), name, os.environ if environ is None else environ)


def load_compose(path: Path) -> Node:
    try:
        return load_document(_find(path))
    except OSError as error:
        raise Place(str(path)).error(f"cannot read the file: {error.strerror}") from None


def compose_in(root: Node, name: str | None, environ: Mapping[str, str]) -> ComposeFile:
    """`root` is a whole document, or a part of one."""
    warnings, file = Warnings(), Path(root.place.file)
    variables, folder = Variables(environ, warnings), Path(os.path.normpath(file.absolute())).parent
    if (dotenv := file.parent / ".env").is_file():
        variables.load(dotenv)
    name = variables.values[_NAME_VARIABLE] = _stack_name(name, root, folder, variables)
    root = variables.interpolate(root)
    check_keys(root, TOP_LEVEL, warnings)

    services = _expand_services(root["services"], folder, variables, warnings)
    declared = {key: read_volume(key, node) for key, node in root["volumes"].mapping().items()}
    members = [read_service(key, node, services, declared, warnings) for key, node in services.items()]
    check_cycles(services)
    stack = Stack(name, form_groups(members, warnings))
    return ComposeFile(stack, tuple(warnings), _resolved(root, services, declared, stack))


def _find(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in FILE_NAMES:
        if (path / name).exists():
            return path / name
    raise Place(str(path)).error(f"this folder has none of {', '.join(FILE_NAMES)}")


def _stack_name(given: str | None, root: Node, folder: Path, variables: Variables) -> str:
    stated = root["name"]
    if name := given or variables.values.get(_NAME_VARIABLE):
        with Place(root.place.file).blamed():
            return check_name("stack", name)
    written = variables.interpolate(stated).text("") or folder.name
    name = re.sub(r"[^a-z0-9_-]", "", written.lower()).lstrip("_-")
    if not name:
        raise stated.error(f"{quote(written)} cannot name a stack; give the file a 'name' such as my-stack")
    with stated.place.blamed():
        return check_name("stack", name)


def _expand_services(node: Node, folder: Path, variables: Variables, warnings: Warnings) -> dict[str, Node]:
    """The services that run, in long form."""
    services = {}
    ports = Budget(MAX_PORTS, "ports, with its ranges expanded")
    for name, service in node.mapping().items():
        with service.place.blamed():
            path = f"services.{check_name('service', name)}."
        # A misspelt key explains more than the errors that would follow from it, so it is looked for first.
        check_keys(service, SERVICE, Warnings(), path)
        if service["profiles"].items():
            warnings.add(service["profiles"].place, f"{quote(name)} is left out, because it has profiles")
            continue
        services[name] = expand_service(service, folder, variables, ports, warnings)
        check_keys(services[name], SERVICE, warnings, path)
    if not services:
        raise node.error("the file has no services" + (" without a profile" if node.value else ""))
    return services


def _resolved(
    root: Node, services: Mapping[str, Node], declared: Mapping[str, Volume], stack: Stack
) -> dict[str, Any]:
    used = sorted({volume.key for group in stack.groups for volume in group.volumes} & declared.keys())
    sections: dict[str, Any] = {"name": stack.name, "services": dict(sorted(services.items()))}
    if used:
        sections["volumes"] = {k: resolve_volume(root["volumes"][k], declared[k], stack.name) for k in used}
    rest = {k: v for k, v in root.mapping().items() if k not in ("name", "services", "volumes", "version")}
    return {key: root.holding(section).plain() for key, section in (sections | rest).items()}
