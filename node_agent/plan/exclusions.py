"""Why a node cannot take one more copy of a group."""

import math
from collections.abc import Iterable, Mapping

from fogorch.core.bids import Refusal
from fogorch.core.resources import AXES, Resources, format_amount
from fogorch.core.sites import Site
from fogorch.core.stack import Group
from fogorch.core.taints import AUTOMATIC, Effect, Taint, untolerated

_INCOMPRESSIBLE = ("memory", "disk")


def exclusion(site: Site, group: Group, need: Resources) -> Refusal | None:
    return (
        check_constraints(site.facts, group)
        or _check_latency(site, group)
        or _check_taints(site.taints)
        or _check_copies(site, group)
        or _check_ports(site, group)
        or _check_names(site, group)
        or _check_room(site, need)
    )


def check_constraints(facts: Mapping[str, str], group: Group) -> Refusal | None:
    """As in Swarm, a missing label differs from every value."""
    for constraint in group.constraints:
        found = facts.get(constraint.key)
        if (found is not None and found.lower() == constraint.canonical) == constraint.negated:
            return Refusal(f"without {constraint}", "not set" if found is None else f"it is {found}")
    return None


def check_global(facts: Mapping[str, str], taints: Iterable[Taint], group: Group) -> Refusal | None:
    """Whether a global group belongs on a node. It has nowhere else to go, so load does not keep it off."""
    deliberate = (taint for taint in untolerated(taints, group.tolerates) if taint.name not in AUTOMATIC)
    return check_constraints(facts, group) or _check_taints(deliberate)


def _check_taints(taints: Iterable[Taint]) -> Refusal | None:
    for taint in taints:
        if taint.effect is Effect.FULL:
            return Refusal(f"with nearly full {taint.name}")
        if taint.effect is Effect.REFUSE:
            return Refusal(f"with the taint {taint.name}")
    return None


def _check_latency(site: Site, group: Group) -> Refusal | None:
    near, found = group.near, site.round_trip_ms
    if not near or found is None or not found > near.max_latency_ms > 0:
        return None
    if math.isinf(found):
        return Refusal(f"that cannot reach {near}")
    return Refusal(f"over {near.max_latency_ms:g} ms from {near}", f"{found:.3g} ms")


def _check_copies(site: Site, group: Group) -> Refusal | None:
    if site.copies >= group.max_per_node > 0:
        return Refusal(f"at the limit of {group.max_per_node} per node")
    return None


def _check_ports(site: Site, group: Group) -> Refusal | None:
    for port in group.ports:
        if any(port.clashes_with(taken) for taken in site.ports):
            return Refusal(f"with port {port.published}/{port.protocol} in use")
    return None


def _check_names(site: Site, group: Group) -> Refusal | None:
    for name in group.container_names:
        if name in site.container_names:
            return Refusal(f"with a container named {name}")
    return None


def _check_room(site: Site, need: Resources) -> Refusal | None:
    for axis, needed, capacity, reserved, used in zip(
        AXES, need, site.capacity, site.reserved, site.used, strict=True
    ):
        # A busy CPU or link only slows work down, so its live load lowers the score and no more.
        free = capacity - (max(reserved, used) if axis in _INCOMPRESSIBLE else reserved)
        if needed > free:
            detail = f"needs {format_amount(axis, needed)}, has {format_amount(axis, max(0, free))}"
            return Refusal(f"short of {axis}", detail)
    return None
