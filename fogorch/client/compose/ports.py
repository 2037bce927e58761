"""A service's `ports`."""

import ipaddress
import re
from collections.abc import Iterator

from fogorch.client.compose.node import Node
from fogorch.client.compose.source import Budget, Warnings, quote
from fogorch.core.stack import Port

MAX_PORTS = 4096

_PROTOCOLS = ("tcp", "udp", "sctp")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def expand_ports(node: Node, budget: Budget, warnings: Warnings) -> list[Node]:
    ports = {}
    for item in node.items():
        for port in [item] if isinstance(item.value, dict) else _expand_short(item):
            budget.spend(1, item.place)
            if port["mode"].choice(("host", "ingress"), default="host") == "ingress":
                text = "mode: ingress is not supported yet; the port opens only where the service runs"
                warnings.add(port["mode"].place, text)
            full = port.with_defaults(mode="ingress", protocol="tcp").rewritten(
                {
                    "target": lambda target: target.integer(65535),
                    "published": _number_as_text,
                    "protocol": lambda name: name.holding(name.text().lower()).choice(_PROTOCOLS),
                }
            )
            ports[read_port(full, warnings)] = full
    return list(ports.values())


def read_port(node: Node, warnings: Warnings) -> Port:
    published = _numbers(node["published"].text("") or "0", node["published"])
    if len(published) > 1:
        text = f"a choice of host ports is not supported yet, so {published[0]} is used"
        warnings.add(node["published"].place, text)
    with node.place.blamed():
        return Port(
            target=node["target"].integer(65535),
            published=published[0],
            protocol=node["protocol"].text(),
            host_ip=_address(node["host_ip"]),
        )


def _expand_short(node: Node) -> Iterator[Node]:
    rest, _, protocol = _number_as_text(node).partition("/")
    rest, _, inside = rest.rpartition(":")
    host_ip, _, outside = rest.rpartition(":")
    targets = _numbers(inside, node)
    published = [outside] * len(targets)
    if outside and len(targets) > 1:
        published = [str(number) for number in _numbers(outside, node)]
        if len(published) != len(targets):
            raise node.error(f"the port ranges {outside} and {inside} differ in length")
    for target, number in zip(targets, published, strict=True):
        stated = {"host_ip": host_ip.strip("[]"), "published": number, "protocol": protocol}
        yield node.holding({"target": target} | {key: value for key, value in stated.items() if value})


def _number_as_text(node: Node) -> str:
    if isinstance(node.value, bool) or not isinstance(node.value, str | int):
        raise node.must_be("a port")
    return str(node.value)


def _numbers(text: str, node: Node) -> range:
    found = _RANGE.fullmatch(text)
    if not found:
        raise node.error(f"{quote(text)} is not a port; write [[ADDRESS:]HOST:]CONTAINER, such as 8080:80")
    first, last = int(found[1]), int(found[2] or found[1])
    if not first <= last <= 65535:
        raise node.error(f"ports go upwards from 1 to 65535, so {text} cannot be used")
    return range(first, last + 1)


def _address(node: Node) -> str:
    text = node.text("")
    try:
        return text and str(ipaddress.ip_address(text))
    except ValueError:
        raise node.error(f"{quote(text)} is not an IP address") from None
