"""The networks that a service joins."""

from fogorch.compose.node import Node
from fogorch.compose.options import ATTACHMENT_OPTIONS, NETWORK_OPTIONS, read_options
from fogorch.compose.volumes import stated_name
from fogorch.spec.stack import Attachment, Network


def read_attachments(service: Node) -> tuple[Attachment, ...]:
    if not service["networks"] and not service["network_mode"].value:
        return (Attachment(),)
    return tuple(
        Attachment(key, tuple(sorted(node["aliases"].texts())), read_options(node, ATTACHMENT_OPTIONS))
        for key, node in sorted(service["networks"].mapping().items())
    )


def read_networks(service: Node, declared: Node) -> frozenset[Network]:
    """Those of its networks that the file says anything about."""
    networks = (_network(key, declared[key]) for key in service["networks"].mapping())
    return frozenset(network for network in networks if network != Network(network.key))


def _network(key: str, node: Node) -> Network:
    if node["driver"].value == "overlay":  # Each node makes a bridge, and we join them.
        node = node.without("driver", "driver_opts")
    return Network(key, stated_name(node), node["external"].flag(), read_options(node, NETWORK_OPTIONS))
