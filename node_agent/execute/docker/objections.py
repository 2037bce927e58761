"""Why a service can never run on a Docker engine, real or simulated."""

import re
from collections.abc import Callable

from fogorch.core.errors import EngineError
from fogorch.core.resources import format_size
from fogorch.core.stack import Service
from node_agent.execute.docker.creation import MIN_MEMORY_BYTES
from node_agent.execute.docker.options import HOST_CONFIG, check_service, translate

_PROFILE_FILE = re.compile(r"seccomp[=:](?!unconfined$|builtin$|\s*\{)")


def objection_to(service: Service, has_device: Callable[[str], bool]) -> str | None:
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
    return None
