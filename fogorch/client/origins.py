"""Work follows its data through renames and changes of group. Nothing here does I/O.

Mostly its bindings see to that. Data that has none under its new names gets an origin in the request.
"""

from collections.abc import Iterator, Sequence

from fogorch.client.safeguards import ALLOW_EMPTY, overlap
from fogorch.core.bindings import Binding, Stage
from fogorch.core.errors import InputError
from fogorch.core.reports import TaskInfo
from fogorch.core.requests import Origin
from fogorch.core.stack import Group, MountKind, Stack
from fogorch.core.tasks import State

_Place = tuple[str, str]
"""A node and its zone."""


def origins(
    stack: Stack, last: Stack, bindings: Sequence[Binding], tasks: Sequence[TaskInfo], *, allow_empty: bool
) -> Iterator[Origin]:
    """`tasks` are those of `last`."""
    live = [binding for binding in bindings if binding.stage is not Stage.RELEASED]
    for group in (group for group in stack.groups if group.claims):
        sources = [
            old for old in last.groups if not old.everywhere and _shares_data(stack, group, old, tasks)
        ]
        if all(old.claims == group.claims for old in sources):
            continue
        for replica, places in _places(sources, live, tasks).items():
            own = [b for b in live if b.claim in group.claims and b.replica == replica]
            unbound = [place for place, is_bound in places.items() if not is_bound]
            if own and unbound and all(b.node != node for b in own for node, _ in unbound):
                raise InputError(_relapse(stack.name, group, replica, unbound[0][0], own[0].node))
            if len(places) > 1 and not allow_empty:
                nodes = " and ".join(node for node, _ in places)
                raise InputError(
                    f"the services of {group.name} must share a node, and have their data on {nodes}; "
                    f"bring it together with `fogorch move`, or, {ALLOW_EMPTY}"
                )
            if replica < group.replicas and all(binding.stage is Stage.OFFERED for binding in own):
                yield Origin(group.name, replica, *next(iter(places)))


def _places(
    groups: Sequence[Group], bindings: Sequence[Binding], tasks: Sequence[TaskInfo]
) -> dict[int, dict[_Place, bool]]:
    """Where each replica's data is, and whether it is bound there."""
    found: dict[int, dict[_Place, bool]] = {}
    for group in groups:
        for binding in (binding for binding in bindings if binding.claim in group.claims):
            found.setdefault(binding.replica, {})[binding.node, binding.zone] = True
        held = [t for t in tasks if t.group == group.name and t.node and t.state is not State.STOPPING]
        held.sort(key=lambda task: task.current)
        for task in () if group.claims else {task.replica: task for task in held}.values():
            found.setdefault(task.replica, {}).setdefault((task.node, task.zone), False)
    return found


def _shares_data(stack: Stack, group: Group, old: Group, tasks: Sequence[TaskInfo]) -> bool:
    def paths(each: Group) -> list[tuple[MountKind, str]]:
        mounts = (mount for service in each.services for mount in service.mounts if mount.is_data)
        return [(mount.kind, mount.source) for mount in mounts if mount.kind is not MountKind.VOLUME]

    keepers = {service.name for service in old.services if service.has_data}
    keepers |= {task.service for task in tasks if task.keeps_data and task.group == old.name}
    volumes = {volume.engine_name(stack.name, 0) for volume in old.volumes}
    # One that another group goes on using is not inherited, or a backup of /srv would be tied to every node.
    given_up = {*paths(old)} - {path for other in stack.groups if other is not group for path in paths(other)}
    return (
        any(service.name in keepers for service in group.services)
        or any(volume.engine_name(stack.name, 0) in volumes for volume in group.volumes)
        or any(kind is other and overlap(a, b) for kind, a in paths(group) for other, b in given_up)
    )


def _relapse(stack: str, group: Group, replica: int, node: str, bound: str) -> str:
    service = group.services[0].name
    move = f"fogorch move {stack} {service}" + (f" --replica {replica}" if group.replicas > 1 else "")
    return (
        f"{service} runs on {node}, and would go back to the data that it once had on {bound}; first run "
        f"`{move} --to {node} --force` to keep its present data, or `{move} --to {bound}` to go back"
    )
