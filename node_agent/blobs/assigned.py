"""Which of a stack's groups a zone has been given, and so needs the blobs and may have the keys of."""

from collections.abc import Iterable

from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bindings import Binding, Stage
from fogorch.records.requests import Request
from fogorch.spec.stack import Group
from node_agent.store.instances import Instance


def assigned_to(
    zone: str, request: Request, assignment: ZoneAssignment, bindings: Iterable[Binding]
) -> list[Group]:
    """The home has all. Another zone has global groups, its slots and data, and what it stands by for."""
    if zone == request.home:
        return list(request.specs)
    slots = {slot.group for slot in assignment.slots if zone in (slot.zone, slot.former)}
    claims = {each.claim for each in bindings if each.zone == zone and each.stage is not Stage.RELEASED}
    names = {
        group.name
        for group in request.specs
        if group.name in slots
        or claims.intersection(group.claims)
        or (group.everywhere and zone in assignment.followers)
        or (group.outlives_zone and zone == assignment.standby)
    }
    return [group for group in request.specs if group.name in names]


def assigned_here(instance: Instance) -> list[Group]:
    bindings = (entry.record for entry in instance.bindings.values())
    return assigned_to(instance.all.zone, instance.request, instance.assignment, bindings)
