"""Which of a stack's groups a zone has been given, and so needs the blobs and may have the keys of."""

from collections.abc import Collection

from fogorch.blobs.readers import zones_given
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bindings import Binding
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion, past_version_keys
from fogorch.spec.stack import Group
from node_agent.store.instances import Instance


def assigned_to(
    zone: str, request: Request, assignment: ZoneAssignment, bindings: Collection[Binding]
) -> list[Group]:
    names = {group.name for group in request.specs if zone in zones_given(group, assignment, bindings)}
    return [group for group in request.specs if group.name in names]


def assigned_here(instance: Instance) -> list[Group]:
    bindings = [entry.record for entry in instance.bindings.values()]
    return assigned_to(instance.all.zone, instance.request, instance.assignment, bindings)


def past_groups(instance: Instance | None) -> list[Group]:
    """Those of the versions since the last `rm`. Only the home knows them."""
    if not instance or not instance.is_home or instance.request.deleted:
        return []
    entries = (instance.all.entries.get(key) for key in past_version_keys(instance.name))
    past: list[PastVersion] = [entry.record for entry in entries if entry]
    removed = max((each.counter for each in past if each.deleted), default=0)
    return [group for each in past if each.counter > removed for group in each.stack.groups]
