"""What one service must let go of before another can start, when an update passes it between them."""

import json

from fogorch.spec.stack import MountKind
from node_agent.runtime.interface import Container, Launch

_FIXED = ("ipv4_address", "ipv6_address", "mac_address")


def is_in_the_way(old: Container, former: Launch | None, successor: Launch, launch: Launch) -> bool:
    """Whether `old` has something that `launch` needs. It was `former`, and is to be `successor`."""
    service, passed_on = launch.service, _volumes(launch) - _volumes(successor)
    # Which ports of the node's own network it listens on, only the program knows.
    is_step = any(each.service == service.name and each.completed for each in successor.service.depends_on)
    shares_ports = service.network_mode == "host" and "127.0.0.1" in old.addresses and not is_step
    # It keeps its old networks in being, and two cannot have one subnet.
    has_subnet = any("ipam" in network.options for network in launch.networks)
    return (
        old.name == launch.name
        or any(port.clashes_with(other) for port in old.ports for other in service.ports)
        or (old.running and not passed_on.isdisjoint(old.volumes.values()))
        or shares_ports
        or (has_subnet and (not former or former.networks != successor.networks))
        or not _addresses(launch).isdisjoint({*old.addresses, *(_addresses(former) if former else ())})
    )


def _volumes(launch: Launch) -> set[str]:
    return {mount.source for mount in launch.service.mounts if mount.kind is MountKind.VOLUME}


def _addresses(launch: Launch) -> set[str]:
    stated = (attachment.options for attachment in launch.service.networks)
    return {json.loads(options[key]) for options in stated for key in _FIXED if key in options}
