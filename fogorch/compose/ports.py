"""A service's `ports`."""

import ipaddress
import re
from collections.abc import Iterator

from fogorch.compose.node import Node, Tag
from fogorch.compose.shapes import ListOf, Record, Scope
from fogorch.compose.source import Warnings, quote
from fogorch.compose.values import TEXT, value, whole
from fogorch.spec.stack import Port

MAX_PORTS = 4096

_PROTOCOLS = ("tcp", "udp", "sctp")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def read_port(node: Node, warnings: Warnings) -> Port:
    published = _numbers(node["published"].text("0"), node["published"])
    if len(published) > 1:
        text = f"a node must know its host ports before it bids, so {published[0]} is used and no other"
        warnings.add(node["published"].place, text)
    if node["mode"].choice(("host", "ingress")) == "ingress" and node["mode"].tag is not Tag.IMPLIED:
        warnings.add(
            node["mode"].place, "there is no ingress mesh: the port opens only where the service runs"
        )
    with node.place.blamed():
        return Port(
            target=node["target"].integer(65535),
            published=published[0],
            protocol=_protocol(node["protocol"]),
            host_ip=_address(node["host_ip"]),
        )


def _expand(node: Node, scope: Scope) -> list[Node]:
    ports: list[Node] = []
    for item in node.items():
        ports += [item] if isinstance(item.value, dict) else _expand_short(item, scope)
    return ports


def _expand_short(node: Node, scope: Scope) -> Iterator[Node]:
    rest, _, protocol = _number_as_text(node).partition("/")
    rest, _, inside = rest.rpartition(":")
    host_ip, _, outside = rest.rpartition(":")
    targets, hosts = _numbers(inside, node), _numbers(outside, node) if outside else range(0)
    scope.variables.budgets.ports.spend(len(targets), node.place)
    published = [outside] * len(targets)
    if len(hosts) == len(targets):
        published = [str(number) for number in hosts]
    elif hosts and len(targets) > 1:
        raise node.error(f"the port ranges {outside} and {inside} differ in length")
    protocol = protocol and _protocol(node.with_value(protocol))
    for target, number in zip(targets, published, strict=True):
        stated = {"host_ip": host_ip.strip("[]"), "published": number, "protocol": protocol}
        yield node.with_value({"target": target} | {key: text for key, text in stated.items() if text})


def _protocol(node: Node) -> str:
    return node.with_value(node.text().lower()).choice(_PROTOCOLS)


def _identity(port: Node) -> tuple[object, ...]:
    """To Compose, a `published` that is written as a number differs from the same in quotes."""
    published = port["published"]
    address = port["host_ip"].text("0.0.0.0")
    return address, published.value, published.written, port["target"].value, port["protocol"].value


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


_PORT = Record(
    {
        "name mode protocol app_protocol": TEXT,
        "host_ip": value(lambda node: _address(node) and node.text()),
        "target": whole(1),
        "published": value(_number_as_text),
    },
    required="target",
    defaults={"mode": "ingress", "protocol": "tcp"},
)
PORTS = ListOf(_PORT, identity=_identity, rewrite=_expand)
