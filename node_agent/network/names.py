"""The names that a service can call, and the made-up addresses that they stand for on one node.

An address depends only on the node, the stack and the service. So it stays when the service moves, and a
program may cache it for ever. Addresses are from 240.0.0.0/4, which no network routes. Each node has a /16 of
that, so that agents can share a machine.
"""

from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address, IPv4Network

from fogorch.spec.ranking import weight
from fogorch.spec.stack import Service, Stack

_FIRST = IPv4Address("240.0.0.0")
_RANGES, _RANGE_SIZE = 15 * 256, 2**16
_RESERVED = 256


def range_of(cluster: str, node: str) -> IPv4Network:
    return IPv4Network((_FIRST + _RANGE_SIZE * (weight(cluster, node) % _RANGES), 16))


def addresses_of(stack: Stack, own_range: IPv4Network) -> dict[str, str]:
    """Returns the address of each service."""
    found: dict[int, str] = {}
    for service in sorted(stack.services):
        number = weight(stack.name, service)
        while (place := _RESERVED + number % (_RANGE_SIZE - 2 * _RESERVED)) in found:
            number += 1
        found[place] = service
    return {service: str(own_range[place]) for place, service in found.items()}


def hosts_of(stack: Stack, source: str, own_range: IPv4Network) -> dict[str, str]:
    """Returns the address of each name that `source` can call. The engine answers for its own group."""
    addresses, own = addresses_of(stack, own_range), stack.group_of(source)
    hosts = {name: addresses[target] for target in stack.services for name in names_of(stack, source, target)}
    return {name: hosts[name] for name in hosts if not own or all(name != s.name for s in own.services)}


def names_of(stack: Stack, source: str, target: str) -> Iterator[str]:
    """Yields the names by which `source` can call `target`, if that is in another group on its network."""
    services = stack.services
    if source not in services or target not in services or stack.group_of(source) is stack.group_of(target):
        return
    caller, callee = (_network_owner(services[name], services) for name in (source, target))
    networks = {attachment.network for attachment in caller.networks}
    shared = [each for each in callee.networks if each.network in networks or caller.network_mode == "host"]
    if shared or (callee.network_mode == "host" and caller.network_mode != "none"):
        yield from filter(None, (target, services[target].container_name))
        yield from (alias for attachment in shared for alias in attachment.aliases if callee.name == target)
        links = (link.partition(":") for link in services[source].option("links", ()))
        yield from (alias for name, _, alias in links if name == target and alias)


def _network_owner(service: Service, services: Mapping[str, Service]) -> Service:
    kind, _, name = service.network_mode.partition(":")
    return services.get(name, service) if kind == "service" else service
