"""Data is deleted only on a stored request, is never made anew or swapped unasked, and has one writer.

An `rm --volumes` begins a stack's data anew, so each copy belongs to the deletions that came before it. A
node that has not heard of one may run the old copy beside a new one.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.spec.stack import Group, OnLoss
from sim.checks.containers import Containers, Run
from sim.checks.users import Move, Users, Version
from sim.checks.violations import Report, ViolationError
from sim.machine import Machine
from sim.world import World


class Item(NamedTuple):
    """A replica's volume or, if it has none, whatever else ties its service to a node.

    Each node's replica of a global service is its own, and only that has a `node`.
    """

    stack: str
    replica: int
    name: str
    is_volume: bool
    node: str = ""


@dataclass(eq=False)
class Copy:
    """An item on one node, since a container first ran with it. The deletions in `spared` may leave it."""

    item: Item
    machine: Machine
    group: str
    deletions: frozenset[Version]
    spared: frozenset[Version]
    user: Run
    gone_at: float = math.inf

    @property
    def exists(self) -> bool:
        return self.gone_at == math.inf

    def __str__(self) -> str:
        return f"{self.item.name} on {self.machine.name}"


class Data:
    def __init__(self, world: World, users: Users, containers: Containers, report: Report) -> None:
        self._world = world
        self._users = users
        self._report = report
        self._containers = containers
        self._copies: dict[str, dict[Item, Copy]] = defaultdict(dict)
        """By node."""
        self._latest: dict[tuple[Item, frozenset[Version]], Copy] = {}
        """The copy that was last written to."""
        self._volumes: dict[str, set[str]] = defaultdict(set)
        self._supplied: set[tuple[str, str]] = set()
        """The volumes that an operator has put on a node, until they are first used."""
        self._used: set[tuple[Move, Item]] = set()
        containers.on_start.append(self._check_start)

    def look(self, machine: Machine) -> None:
        """Agents act only while time passes. What changes in between is an operator's doing."""
        before, now = self._volumes[machine.name], machine.engine.volumes
        if before == now:
            return
        self._volumes[machine.name], is_operator = set(now), asyncio._get_running_loop() is None
        if not self._world.is_running:
            self._supplied.update((machine.name, name) for name in now - before)
        for copy in self._copies[machine.name].values():
            if copy.item.is_volume and copy.exists and copy.item.name not in now:
                copy.gone_at = self._world.now
                requests = self._deletions(copy.item.stack) - copy.deletions
                if not is_operator and not any(request.is_stored for request in requests):
                    why = "no disk holds the request" if requests else "nobody asked for that"
                    self._report(ViolationError(f"{copy} was deleted, though {why}"))

    def spare(self, machine: Machine) -> None:
        """A node that has lost its state cannot tell how old its data is, and so must keep it."""
        for copy in self._copies[machine.name].values():
            copy.spared = self._deletions(copy.item.stack)

    def leftovers(self, machine: Machine, version: Version) -> Iterator[Copy]:
        """Yields the copies that should have been deleted by a user who knew of all earlier deletions."""
        for copy in self._copies[machine.name].values():
            due = (d for d in version.deletions - copy.spared if copy.spared <= d.deletions)
            if copy.item.stack == version.stack.name and copy.item.is_volume and copy.exists and any(due):
                yield copy

    def homes(self, version: Version, group: Group, replica: int) -> set[str]:
        """The nodes that a replica may be tied to. There are several if users' changes have crossed."""
        stack = version.stack.name
        moves = [m for m in self._users.moves[stack] if (m.group, m.replica) == (group.name, replica)]
        moves = [m for m in moves if m.number and not _is_undone(m.version.deletions, version)]
        latest = max((m.number for m in moves if m.command.receipt and _is_of(m, version)), default=0)
        homes = {move.node for move in moves if move.number >= latest or not _is_of(move, version)}
        copies = [c for c in self._latest.values() if _is_for(c, stack, group, replica)]
        homes |= {c.machine.name for c in copies if c.deletions - version.deletions}
        if not latest:
            homes |= {c.machine.name for c in copies if not _is_undone(c.spared, version)}
        names = {volume.engine_name(stack, replica) for volume in group.volumes if not volume.external}
        return homes or {m.name for m in self._world.machines.values() if names & m.engine.volumes}

    def awaits_user(self, machine: Machine, version: Version, group: Group, replica: int) -> bool:
        """Whether the replica's data has gone from there, and nobody has since accepted that."""
        moves = self._users.moves[version.stack.name]
        accepted = (
            move.sent_at
            for move in moves
            if (move.group, move.replica, move.node) == (group.name, replica, machine.name)
            and move.has("allow_empty")
            and move.command.receipt
            and move.version in version.lineage
        )
        accepted_at = max(accepted, default=-math.inf)
        return any(
            accepted_at < copy.gone_at < math.inf and not _is_undone(copy.deletions, version)
            for copy in self._copies[machine.name].values()
            if _is_for(copy, version.stack.name, group, replica)
        )

    def _deletions(self, stack: str) -> frozenset[Version]:
        return frozenset(v for v in self._users.versions[stack].values() if v in v.deletions)

    def _check_start(self, run: Run) -> None:
        stack, machine = run.key.stack, run.machine
        stored = self._users.stored_on(machine, stack)
        lineage = list(stored.lineage if stored else ())
        # A start may end after the next version has arrived, and a full disk may lack the one that it is for.
        asking = [v for v in (*lineage, *self._users.versions[stack].values()) if run.build in v.builds]
        if not asking or not (group := asking[0].stack.group_of(run.key.service)):
            self._report(ViolationError(f"{run.key} runs on {run.node} in a version that nobody asked for"))
            return
        deletions = asking[0].deletions
        for item in _items(run, group):
            old = self._copies[run.node].get(item)
            if old and old.exists and (item.is_volume or deletions <= old.deletions):
                copy = old
            else:
                spared = self._deletions(stack) if machine.store.is_full else deletions
                copy = self._copies[run.node][item] = Copy(item, machine, group.name, deletions, spared, run)
            last = self._latest.get((item, copy.deletions))
            self._latest[item, copy.deletions], copy.user = copy, run
            if last and last is not copy and group.on_loss is OnLoss.WAIT:
                self._check_change(last, copy, is_new=copy is not old)
            self._supplied.discard((run.node, item.name))

    def _check_change(self, last: Copy, copy: Copy, *, is_new: bool) -> None:
        item, run, node = copy.item, copy.user, copy.machine.name
        if last.machine is not copy.machine and last.user.key in self._containers.running[last.machine.name]:
            self._report(ViolationError(f"{run.key} has data, and runs on {last.machine.name} and {node}"))
        moves = [
            move
            for move in self._users.moves[item.stack]
            if (move.group, move.replica, move.node) == (copy.group, item.replica, node)
            and (move, item) not in self._used
        ]
        self._used.update((move, item) for move in moves[:1])
        is_supplied = not item.is_volume or (node, item.name) in self._supplied
        flag = "allow_empty" if is_new else "use_existing"
        if last.machine is not copy.machine and not moves:
            self._report(ViolationError(f"{run.key} runs away from its data, which is {last}"))
        elif not is_supplied and not any(move.has(flag) for move in moves):
            what = "was made anew, empty" if is_new else "is an old copy, and is in use again"
            self._report(ViolationError(f"{copy} {what}, though no user allowed that"))


def _items(run: Run, group: Group) -> list[Item]:
    """A volume that only the image declares is data too, unless the file calls it disposable."""
    stack, service, replica = run.key
    mounts = {mount.target: mount for mount in run.service.mounts}
    names = [
        name
        for path, name in run.machine.engine.containers[run.key].volumes.items()
        if not (mounts[path].read_only if path in mounts else run.service.is_disposable)
    ]
    node = run.node if group.everywhere else ""
    return [Item(stack, replica, name, bool(names), node) for name in names or [service]]


def _is_for(copy: Copy, stack: str, group: Group, replica: int) -> bool:
    return (copy.item.stack, copy.group, copy.item.replica) == (stack, group.name, replica)


def _is_of(move: Move, version: Version) -> bool:
    return move.version.deletions == version.deletions


def _is_undone(deletions: frozenset[Version], version: Version) -> bool:
    """Whether the version has deleted what came after those deletions."""
    return deletions < version.deletions
