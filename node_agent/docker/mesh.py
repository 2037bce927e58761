"""A further network for containers whose own give them no way to the agent. Nothing here does I/O.

Names of other groups stand for addresses that the node catches. A container reaches those by its default
route, which an internal network lacks from Docker 25 on, and which a macvlan network leads past the node.
The mesh network's subnet takes those addresses in, so they need no route. It is internal itself, and its
containers cannot reach each other, so it opens no other way.
"""

from collections.abc import Sequence
from ipaddress import IPv4Network

from node_agent.docker.features import DOCKER_25, Features
from node_agent.docker.options import Json

_PAST_THE_NODE = ("macvlan", "ipvlan")


def needs_mesh(networks: Sequence[Json], features: Features) -> bool:
    """Whether a container on these networks needs it. Podman cannot isolate it, so it gets none."""
    if not networks or features.podman:
        return False
    is_shut_in = features.api >= DOCKER_25 and all(network["Internal"] for network in networks)
    return is_shut_in or any(network["Driver"] in _PAST_THE_NODE for network in networks)


def mesh_request(caught_address: str) -> Json:
    """One half of its subnet is what the node catches, and the other is for containers."""
    caught = IPv4Network((caught_address, 16), strict=False)
    (pool,) = caught.supernet().address_exclude(caught)
    return {
        "Driver": "bridge",
        "Internal": True,
        "Options": {"com.docker.network.bridge.enable_icc": "false"},
        "IPAM": {
            "Config": [{"Subnet": str(caught.supernet()), "IPRange": str(pool), "Gateway": str(pool[1])}]
        },
    }
