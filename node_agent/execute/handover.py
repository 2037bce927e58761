"""What one service must let go of before another can start, when an update passes it between them."""

from collections.abc import Iterable

from fogorch.core.stack import MountKind, Port
from node_agent.execute.runtime import Container, Launch

_FIXED = ("ipv4_address", "ipv6_address", "mac_address")


def is_in_the_way(old: Container, successor: Launch, launch: Launch) -> bool:
    """Whether `old`, which is to be replaced by `successor`, has something that `launch` needs."""
    passed_on = _volumes(launch) - _volumes(successor)
    # Which ports of the node's own network it listens on, only the program knows.
    shares_ports = launch.service.network_mode == "host" and "127.0.0.1" in old.addresses
    return (
        old.name == launch.name
        or clash(old.ports, launch.service.ports)
        or (old.running and not passed_on.isdisjoint(old.volumes.values()))
        or shares_ports
        or _has_fixed_addresses(launch)
    )


def clash(ports: Iterable[Port], others: Iterable[Port]) -> bool:
    return any(port.clashes_with(other) for other in others for port in ports)


def _volumes(launch: Launch) -> set[str]:
    return {mount.source for mount in launch.service.mounts if mount.kind is MountKind.VOLUME}


def _has_fixed_addresses(launch: Launch) -> bool:
    """An old container may have the address, or keep an old network with the same subnet in being."""
    attachments = () if launch.service.network_mode else launch.service.networks
    subnets = {network.key for network in launch.networks if "ipam" in network.options}
    return any(each.network in subnets or any(key in each.options for key in _FIXED) for each in attachments)
