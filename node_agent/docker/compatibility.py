"""Why a service can never run on a Docker engine, real or simulated."""

import re
from collections.abc import Callable, Iterator

from fogorch.errors import EngineError
from fogorch.spec.resources import format_size
from fogorch.spec.stack import Service
from node_agent.docker.creation import MIN_MEMORY_BYTES, RECURSION, mount_extras
from node_agent.docker.features import DOCKER_25, DOCKER_26, Features
from node_agent.docker.options import HOST_CONFIG, check_service, ranked_networks, translate

_PROFILE_FILE = re.compile(r"seccomp[=:](?!unconfined$|builtin$|\s*\{)")


def why_unsupported(service: Service, has_device: Callable[[str], bool], features: Features) -> str | None:
    if not service.image:
        return f"{service.name} has no image"
    if 0 < service.limits.memory_bytes < MIN_MEMORY_BYTES:
        return f"{service.name} has a memory limit below Docker's least, {format_size(MIN_MEMORY_BYTES)}"
    try:
        check_service(service)
    except EngineError as error:
        return f"{service.name} cannot run, since {error}"
    host = translate(service.options, HOST_CONFIG)
    if any(_PROFILE_FILE.match(str(option)) for option in host.get("SecurityOpt", ())):
        return f"{service.name} names a seccomp profile's file, which nodes lack; give its JSON instead"
    for device in host.get("Devices", ()):
        if not has_device(device["PathOnHost"]):
            return f"{service.name} needs the device {device['PathOnHost']}, which this node lacks"
    has_macs = any("mac_address" in attachment.options for attachment in service.networks)
    if has_macs and features.api < DOCKER_25 and not features.podman:
        for attachment in (each for each in ranked_networks(service)[1:] if "mac_address" in each.options):
            what = f"a mac_address on {attachment.network}, which is not its first network"
            return f"{service.name} has {what}; that needs Docker 25 or later"
    return next(unsupported_by_engine(service, features), None)


def unsupported_by_engine(service: Service, features: Features) -> Iterator[str]:
    """An engine ignores the fields that it does not know, and would mount a whole volume for a `subpath`."""

    def needs(what: str, release: str) -> str:
        found = "Podman" if features.podman else "an older one"
        return f"{service.name} has {what}, which needs Docker {release} or later; this node has {found}"

    for mount in (mount for mount in service.mounts if mount.options):
        recursive = mount.option("recursive", "enabled")
        if mount.option("subpath") and (features.podman or features.api < DOCKER_26):
            yield needs("a mount with a subpath", "26")
        if recursive not in tuple(RECURSION):
            yield f"{service.name} has a value of recursive that this node does not know; upgrade its agent"
        elif recursive != "enabled" and (
            features.podman or (recursive == "readonly" and features.api < DOCKER_25)
        ):
            yield needs(f"a mount with recursive: {recursive}", "25")
        elif mount.option("selinux") and mount_extras(mount):
            yield f"{service.name} has a mount with selinux, which rules out subpath and recursive"
    lacks_cdi = features.podman and not features.has_cdi
    if lacks_cdi and translate(service.options, HOST_CONFIG).get("DeviceRequests"):
        yield f"{service.name} names a CDI device, which needs Podman 5.4 or later"
