"""Why a node cannot take one more copy of a group."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from fogorch.records.bids import Refusal
from fogorch.records.node_view import VARIANT, NodeView, check_facts
from fogorch.records.taints import AUTOMATIC, Effect, Taint, untolerated
from fogorch.spec.accelerators import Demand
from fogorch.spec.platforms import Platform
from fogorch.spec.resources import AXES, Resources, format_amount
from fogorch.spec.stack import Group

_INCOMPRESSIBLE = ("memory", "disk")


def exclusion(view: NodeView, group: Group, need: Resources) -> Refusal | None:
    return (
        check_constraints(view.facts, group)
        or _check_latency(view, group)
        or _check_taints(view.taints)
        or _check_copies(view, group)
        or check_affinity(view.groups, group)
        or _check_accelerators(view, group)
        or _check_ports(view, group)
        or _check_names(view, group)
        or _check_room(view, need)
    )


def check_constraints(facts: Mapping[str, str], group: Group) -> Refusal | None:
    """Checks the constraints in the file, and the platforms of the group's images."""
    if refusal := check_facts(facts, group.constraints):
        return refusal
    for service in group.services:
        if service.pin and service.pin.platforms and "platform" not in service.options:
            own = Platform(facts["node.platform.os"], facts["node.platform.arch"], facts.get(VARIANT, ""))
            built = service.pin.platforms
            if not any(own.runs(Platform.parse(platform)) for platform in built):
                detail = f"it is {own}, not {' or '.join(built)}"
                return Refusal(f"whose platform {service.image} lacks", detail)
    return None


def check_global(view: NodeView, group: Group) -> Refusal | None:
    """Whether a global group belongs on a node. It has nowhere else to go, so load does not keep it off."""
    deliberate = (taint for taint in untolerated(view.taints, group.tolerates) if taint.name not in AUTOMATIC)
    return (
        check_constraints(view.facts, group)
        or _check_taints(deliberate)
        or check_affinity(view.groups, group)
        or _check_accelerators(view, group)
    )


def check_affinity(groups: Collection[str], group: Group) -> Refusal | None:
    for name in group.beside:
        if name not in groups:
            return Refusal(f"not running {name}")
    for name in group.apart:
        if name in groups:
            return Refusal(f"running {name}")
    return None


def _check_accelerators(view: NodeView, group: Group) -> Refusal | None:
    if isinstance(unmet := view.devices_for(group), Demand):
        is_busy = not isinstance(replace(view, accelerators_taken=frozenset()).devices_for(group), Demand)
        count = f"{unmet.count} accelerators" if unmet.count > 1 else "an accelerator"
        return Refusal("whose accelerators are in use" if is_busy else f"without {count}", f"needs {unmet}")
    return None


def _check_taints(taints: Iterable[Taint]) -> Refusal | None:
    for taint in taints:
        if taint.effect is Effect.FULL:
            return Refusal(f"with nearly full {taint.name}")
        if taint.effect in (Effect.CLOSED, Effect.DRAIN):
            return Refusal("closed to new work")
        if taint.effect is not Effect.AVOID:
            return Refusal(f"with the taint {taint.name}")
    return None


def _check_latency(view: NodeView, group: Group) -> Refusal | None:
    near, found = group.near, view.round_trip_ms
    if not near or found is None or not found > near.max_latency_ms > 0:
        return None
    if math.isinf(found):
        return Refusal(f"that cannot reach {near}")
    return Refusal(f"over {near.max_latency_ms:g} ms from {near}", f"{found:.3g} ms")


def _check_copies(view: NodeView, group: Group) -> Refusal | None:
    if view.copies >= group.max_per_node > 0:
        return Refusal(f"at the limit of {group.max_per_node} per node")
    return None


def _check_ports(view: NodeView, group: Group) -> Refusal | None:
    for port in group.ports:
        if any(port.clashes_with(taken) for taken in view.ports):
            return Refusal(f"with port {port.published}/{port.protocol} in use")
    return None


def _check_names(view: NodeView, group: Group) -> Refusal | None:
    for name in group.container_names:
        if name in view.container_names:
            return Refusal(f"with a container named {name}")
    return None


def _check_room(view: NodeView, need: Resources) -> Refusal | None:
    for axis, needed, capacity, reserved, used in zip(
        AXES, need, view.capacity, view.reserved, view.used, strict=True
    ):
        # A busy CPU or link only slows work down, so its live load lowers the score and no more.
        free = capacity - (max(reserved, used) if axis in _INCOMPRESSIBLE else reserved)
        if needed > free:
            detail = f"needs {format_amount(axis, needed)}, has {format_amount(axis, max(0, free))}"
            return Refusal(f"short of {axis}", detail)
    return None
