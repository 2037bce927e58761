"""Work follows its data through renames, changes of group and removals. Nothing here does I/O.

Bindings usually say where the data is. If it has none, or none under its new names, the request's origins do.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fogorch.records.bindings import Binding, Stage
from fogorch.records.requests import Origin
from fogorch.records.tasks import State
from fogorch.rpc.reports import TaskInfo
from fogorch.spec.names import overlap
from fogorch.spec.stack import Group, MountKind, Stack


@dataclass(eq=False, repr=False)
class Origins:
    """`_last` is the version that has the data. `_refuse` is told what would be lost, and may raise."""

    _last: Stack
    _known: Sequence[Origin]
    _bindings: Sequence[Binding]
    _tasks: Sequence[TaskInfo]
    _refuse: Callable[[str], None]
    _fits: Callable[[str, Group], bool]

    def __post_init__(self) -> None:
        self.steps: list[Binding] = []
        """Changes of bindings that give up the data that the user has agreed to leave behind."""
        self.stale_data: list[str] = []
        """Each says that a service would go back to an older copy of its data."""
        self._bindings = [binding for binding in self._bindings if binding.stage is not Stage.RELEASED]
        self._tasks = [task for task in self._tasks if task.state not in (State.STOPPING, State.WAITING)]

    def of(self, stack: Stack) -> tuple[Origin, ...]:
        """The origins of the groups with bindings, and where any data without bindings was last seen."""
        bound = {group.name: group for group in stack.groups if group.claims}
        seen = [old for old in self._last.groups if not old.claims and not old.everywhere and old.has_data]
        placed = {old.name for old in self._last.groups if old in seen or self._bound(old)}
        others = (
            *(origin for old in seen for origin in self._unbound(old)),
            *(origin for origin in self._known if origin.group not in placed),
        )
        return (
            *(origin for group in bound.values() for origin in self._follow(stack, group)),
            *(origin for origin in others if origin.group not in bound),
        )

    def check_global(self, stack: Stack) -> None:
        """Each node's copy of a global service is its first, so the others' data has no place there."""
        for group in (group for group in stack.groups if group.everywhere):
            for old in self._sources(stack, group):
                if not old.everywhere and old.replicas > 1 and old.claims:
                    self._refuse(
                        f"as a global service, {old.name} would have the data of its first replica only"
                    )

    def _follow(self, stack: Stack, group: Group) -> Iterator[Origin]:
        sources = self._sources(stack, group)
        own = [binding for binding in self._bindings if binding.claim in group.claims]
        known = [origin for origin in self._known if origin.group == group.name]
        places = [] if sources else known  # It has been left out of the file for a while.
        is_bound = not places and all(old.claims for old in sources)
        is_together = len({(b.replica, b.node) for b in own}) == len({b.replica for b in own})
        if is_bound and is_together and all(old.claims == group.claims for old in sources):
            yield from known
            return
        for task in (task for task in self._tasks if not task.node):
            if any(old.name == task.group and not old.claims for old in sources):
                self._refuse(f"{task.service} has its data in zone {task.zone}, which does not answer")
        places += [
            origin for old in sources for origin in (self._bound(old) if old.claims else self._unbound(old))
        ]
        for replica in sorted({each.replica for each in places} | {each.replica for each in own}):
            mine = [binding for binding in own if binding.replica == replica]
            found = [replace(origin, group=group.name) for origin in places if origin.replica == replica]
            if origin := self._choose(stack.name, group, found, mine, is_bound=is_bound):
                yield origin

    def _choose(
        self, stack: str, group: Group, found: list[Origin], bindings: list[Binding], *, is_bound: bool
    ) -> Origin | None:
        """Chooses the node that has a slot's data. Returns None if its bindings say so already."""
        homes = [Origin(group.name, b.replica, b.node, b.zone) for b in bindings]
        if not is_bound and found and homes and {o.node for o in found}.isdisjoint(o.node for o in homes):
            self.stale_data.append(_stale_data(stack, group, found[0], homes[0].node))
            return None
        first = next(iter([*(origin for origin in found if origin in homes), *found, *homes]))
        if others := sorted({origin.node for origin in (*found, *homes)} - {first.node}):
            self._refuse(
                f"{group.name} has its data on both {first.node} and {others[0]}, and would go on with "
                f"that on {first.node} alone; `fogorch move` brings it together, if its constraints allow"
            )
            moves = 1 + max((binding.moves for binding in bindings), default=0)
            self.steps += [
                Binding(
                    stack, b.claim, b.replica, first.node, Stage.MOVING, moves, 0, b.node, zone=first.zone
                )
                for b in bindings
                if b.node != first.node
            ]
        if any(binding.stage is not Stage.OFFERED for binding in bindings):
            return None
        if not bindings and not self._fits(first.node, group):
            self._refuse(f"{group.name} has its data on {first.node}, which its constraints rule out")
            return None
        return first

    def _bound(self, group: Group) -> list[Origin]:
        bindings = (binding for binding in self._bindings if binding.claim in group.claims)
        return list(dict.fromkeys(Origin(group.name, b.replica, b.node, b.zone) for b in bindings))

    def _unbound(self, group: Group) -> list[Origin]:
        """Where each replica runs, or else where it last did."""
        tasks = sorted((t for t in self._tasks if t.group == group.name and t.node), key=lambda t: t.current)
        running = [Origin(group.name, task.replica, task.node, task.zone) for task in tasks]
        if group.everywhere:
            return list(dict.fromkeys(running))
        known = [origin for origin in self._known if origin.group == group.name]
        return list({origin.replica: origin for origin in (*known, *running)}.values())

    def _sources(self, stack: Stack, group: Group) -> list[Group]:
        """The groups of `last` whose data it takes over."""
        volumes = {volume.engine_name(stack.name, 0) for volume in group.volumes}
        # A path that another group goes on using is not inherited, or a backup of /srv would be tied to all.
        kept = {path for other in stack.groups if other is not group for path in _paths(other)}
        names = {service.name for service in group.services}
        own = filter(None, map(self._last.group_of, names))
        paths = _paths(group).difference(*map(_paths, own))
        return [
            old
            for old in self._last.groups
            if any(service.has_data and service.name in names for service in old.services)
            or any(volume.engine_name(stack.name, 0) in volumes for volume in old.volumes)
            or any(kind is other and overlap(a, b) for kind, a in paths for other, b in _paths(old) - kept)
        ]


def _paths(group: Group) -> set[tuple[MountKind, str]]:
    mounts = (mount for service in group.services for mount in service.mounts if mount.is_data)
    return {(mount.kind, mount.source) for mount in mounts if mount.kind is not MountKind.VOLUME}


def _stale_data(stack: str, group: Group, present: Origin, bound: str) -> str:
    service = group.services[0].name
    move = f"fogorch move {stack} {service}" + (f" --replica {present.replica}" if group.replicas > 1 else "")
    return (
        f"{service} last ran on {present.node}, and would go back to the data that it once had on {bound}; "
        f"while it runs as before, use `{move} --to {present.node} --force` to keep its present data, or "
        f"`{move} --to {bound}` to go back"
    )
