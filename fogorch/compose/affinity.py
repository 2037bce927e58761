"""What groups say of each other: `near`, `beside`, `apart_from`, and the names of their services."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from fogorch.compose.node import Node
from fogorch.compose.services import ParsedService
from fogorch.compose.source import Warnings
from fogorch.spec.stack import Group, Service

Groups = Mapping[str, Sequence[ParsedService]]


def with_affinity(groups: Sequence[Group], members_of: Groups) -> tuple[Group, ...]:
    group_of = _group_of(members_of)
    beside: dict[str, dict[str, Node]] = defaultdict(dict)
    apart: dict[str, dict[str, Node]] = defaultdict(dict)
    follows: dict[str, dict[str, Node]] = defaultdict(dict)
    for own, members in members_of.items():
        for member in members:
            for item in member.placement.beside:
                if (other := group_of[item.text()]) != own:
                    beside[own][other] = follows[own][other] = item
            for item in member.placement.apart_from:
                if (other := group_of[item.text()]) == own and item.text() != member.name:
                    raise item.error(
                        f"{member.name!r} and {item.text()!r} must share a node, so cannot be apart"
                    )
                apart[own][other] = apart[other][own] = item
            if member.placement.near and member.placement.near.service:
                follows[own][group_of[member.placement.near.service]] = member.at("x-fogorch.near")
    _check(follows, beside, apart)
    return tuple(
        replace(
            group,
            beside=tuple(sorted(beside[group.name])),
            apart=tuple(sorted(apart[group.name].keys() - {group.name})),
            max_per_node=1 if group.name in apart[group.name] else group.max_per_node,
        )
        for group in groups
    )


def with_links_as_aliases(members_of: Groups) -> dict[str, list[ParsedService]]:
    """An engine links only containers of its own. Across groups, the link's name becomes an alias."""
    group_of = _group_of(members_of)
    services = {member.name: member.service for members in members_of.values() for member in members}
    for name in list(services):
        links = services[name].option("links", [])
        far = [link for link in links if group_of.get(link.partition(":")[0]) != group_of[name]]
        if far:
            near = [link for link in links if link not in far]
            options = {key: text for key, text in services[name].options.items() if key != "links"}
            services[name] = replace(
                services[name], options=options | ({"links": json.dumps(near)} if near else {})
            )
        for target, _, alias in (link.partition(":") for link in far):
            if target in services and alias not in ("", target):
                services[target] = _with_alias(services[target], alias, _networks(services[name]))
    return {
        group: [replace(member, service=services[member.name]) for member in members]
        for group, members in members_of.items()
    }


def warn_of_udp(members_of: Groups, warnings: Warnings) -> None:
    groups_on = defaultdict(set)
    for group, members in members_of.items():
        for network in (network for member in members for network in _networks(member.service)):
            groups_on[network].add(group)
    for member in (member for members in members_of.values() for member in members):
        exposed = [text.partition("/")[2].lower() for text in member.node["expose"].texts()]
        protocols = {*exposed, *(port.protocol for port in member.ports)}
        if protocols == {"udp"} and any(len(groups_on[key]) > 1 for key in _networks(member.service)):
            warnings.add(
                (member.node["ports"] or member.node["expose"]).place,
                f"{member.name!r} has only UDP ports, but from another group its name carries only TCP",
            )


def _group_of(members_of: Groups) -> dict[str, str]:
    return {member.name: group for group, members in members_of.items() for member in members}


def _networks(service: Service) -> set[str]:
    return {attachment.network for attachment in service.networks}


def _with_alias(service: Service, alias: str, networks: set[str]) -> Service:
    attachments = (
        replace(each, aliases=tuple(sorted({*each.aliases, alias}))) if each.network in networks else each
        for each in service.networks
    )
    return replace(service, networks=tuple(attachments))


def _check(
    follows: Mapping[str, Mapping[str, Node]],
    beside: Mapping[str, Mapping[str, Node]],
    apart: Mapping[str, Mapping[str, Node]],
) -> None:
    try:
        order = list(TopologicalSorter(follows).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        cause = f"'near' or 'beside' leads back, so nothing could be placed first: {' -> '.join(cycle)}"
        raise follows[cycle[0]][cycle[1]].error(cause) from None
    together: dict[str, set[str]] = {}
    for group in order:
        together[group] = {group}.union(*(together[other] for other in beside.get(group, ())))
        for one in sorted(together[group] & apart.keys()):
            for other in sorted(together[group] & apart[one].keys() - {one}):
                cause = (
                    f"{one!r} and {other!r} must be apart, but 'beside' puts both on the node of {group!r}"
                )
                raise apart[one][other].error(cause)
