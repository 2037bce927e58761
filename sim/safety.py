"""What must hold after every step, whatever the faults.

The checks look only at what is real, the disks and the engines, and run whenever one of them changes.
An agent's memory is read only to find an `rm --volumes` that no disk took.
"""

from collections.abc import Iterator
from functools import partial
from itertools import combinations, pairwise

from fogorch.client import Receipt
from fogorch.core.bindings import Binding, Stage
from fogorch.core.identity import USERS
from fogorch.core.requests import Request, request_key
from fogorch.core.resources import Resources
from fogorch.core.signing import Signed, Verified
from fogorch.core.stack import Group
from node_agent.cluster.ledger import RECORDS
from node_agent.cluster.store import Changes
from node_agent.execute.fence import TOKEN_VARIABLE
from node_agent.execute.holdings import HOLDINGS, Holding
from node_agent.execute.runtime import ContainerKey
from sim.machine import Machine
from sim.world import World


class ViolationError(AssertionError):
    """A promise was broken."""


class Safety:
    """Watches the machines that the world has when this is made.

    It allows for neither a forced move nor a change of `on_loss`, both of which waive a promise. So does an
    `rm --volumes` that loses, or that no disk took: such a stack is `disputed`, and its data is not checked.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._bound: set[tuple[str, str]] = set()
        self.handovers = 0
        self.disputed: set[str] = set()
        self._versions: dict[str, dict[int, list[tuple[int, ...]]]] = {}
        """The lowest and the highest that were stored, for each stack and purge number."""
        self._holders: dict[ContainerKey, tuple[int, str, int]] = {}
        """The token, the node and the pid of each fenced replica's last start."""
        self._homes: dict[tuple[ContainerKey, int], str] = {}
        """Where each replica's data is, for each purge number: `rm --volumes` begins anew."""
        self._purges: dict[tuple[str, ContainerKey], tuple[int, int]] = {}
        """The pid of a node's container, and the purge number that the node had stored when that started."""
        for machine in world.machines.values():
            machine.store.on_write.append(partial(self._check_write, machine))
            machine.store.on_written.append(partial(self._check_holdings, machine))
            machine.engine.on_change.append(partial(self._notice_unstored, machine))
            machine.engine.on_change.append(partial(self._check_containers, machine))

    def acknowledge(self, receipt: Receipt) -> None:
        """Since no disk may go back to an older version, a request that has its copies now keeps them."""
        stored = (
            request_on(self._world, machine, receipt.stack) for machine in self._world.machines.values()
        )
        copies = sum(request is not None and request.record.counter >= receipt.version for request in stored)
        if copies < max(1, receipt.copies):
            raise ViolationError(f"{receipt} was acknowledged, but only {copies} disks hold it")

    def _check_write(self, machine: Machine, changes: Changes) -> None:
        for (table, key), record in changes.items():
            if table is RECORDS and key.startswith(request_key("")):
                old = request_on(self._world, machine, key.removeprefix(request_key("")))
                new = self._world.trust.verify(Request, record) if isinstance(record, Signed) else None
                if old and (not new or new.record.version < old.record.version):
                    raise ViolationError(f"{machine.name} lost version {old.record.counter} of {key}")
                if new:
                    self._notice_dispute(new.record)
                    stack = new.record.stack
                    self._bound.update(
                        (stack.name, s.name) for g in stack.groups if g.claims for s in g.services
                    )
            elif isinstance(record, Holding) and not record.task.stopping:
                self._check_revival(machine, record, changes)

    def _notice_dispute(self, request: Request) -> None:
        spans = self._versions.setdefault(request.stack.name, {})
        seen = [*spans.get(request.purge, ()), request.version]
        spans[request.purge] = [min(seen), max(seen)]
        if any(spans[lower][1] >= spans[higher][0] for lower, higher in pairwise(sorted(spans))):
            self.disputed.add(request.stack.name)

    def _notice_unstored(self, machine: Machine) -> None:
        """A node with a full disk deletes data all the same. If no disk has the request, that may be lost."""
        if machine.store.is_full and machine.agent:
            for stack, request in machine.agent.knowledge.ledger.requests.items():
                if request.record.purge > max(self._versions.get(stack, ()), default=0):
                    self.disputed.add(stack)

    def _check_revival(self, machine: Machine, holding: Holding, changes: Changes) -> None:
        slot = holding.task.slot
        before, known = (
            machine.store.table(HOLDINGS).get(str(slot)),
            request_on(self._world, machine, slot.stack),
        )
        is_removed = known and known.record.deleted and (RECORDS, request_key(slot.stack)) not in changes
        if is_removed and (not before or before.task.stopping):
            raise ViolationError(f"{machine.name} took on {slot}, knowing that the stack was removed")

    def _check_holdings(self, machine: Machine, changes: Changes) -> None:
        if any(table is HOLDINGS for table, _ in changes):
            groups = [holding.group for holding in machine.store.table(HOLDINGS).values()]
            if not is_feasible(groups, machine.meter.capacity):
                raise ViolationError(f"{machine.name} gave a port twice, or more than it has: {groups}")

    def _check_containers(self, machine: Machine) -> None:
        for key, launch in machine.engine.launches.items():
            if machine.engine.containers[key].running and TOKEN_VARIABLE in launch.service.environment:
                self._check_fenced(machine, key, int(launch.service.environment[TOKEN_VARIABLE]))
            if machine.engine.containers[key].running and key[:2] in self._bound:
                self._check_data(machine, key, launch.name)

    def _check_data(self, machine: Machine, key: ContainerKey, name: str) -> None:
        if key.stack in self.disputed:
            return
        purge = self._purge_of(machine, key)
        for twin in self._twins(machine, key):
            if self._purge_of(self._world.machines[twin], key) == purge:
                raise ViolationError(f"{name} has data, and runs on {twin} too")
        home = self._homes.setdefault((key, purge), machine.name)
        if home != machine.name and machine.name not in self._move_targets(machine, key):
            raise ViolationError(f"{name} runs away from its data, which is on {home}")
        self._homes[key, purge] = machine.name

    def _purge_of(self, machine: Machine, key: ContainerKey) -> int:
        pid, known = machine.engine.containers[key].pid, self._purges.get((machine.name, key))
        if not known or known[0] != pid:
            request = request_on(self._world, machine, key.stack)
            known = self._purges[machine.name, key] = (pid, request.record.purge if request else 0)
        return known[1]

    def _check_fenced(self, machine: Machine, key: ContainerKey, token: int) -> None:
        if twins := self._twins(machine, key):
            raise ViolationError(f"{key} is fenced, and runs on both {machine.name} and {twins[0]}")
        start, last = (token, machine.name, machine.engine.containers[key].pid), self._holders.get(key)
        if last and start != last and token <= last[0]:
            raise ViolationError(f"{key} started on {machine.name} with token {token}, after {last[0]}")
        self.handovers += bool(last and last[1] != machine.name)
        self._holders[key] = start

    def _twins(self, machine: Machine, key: ContainerKey) -> list[str]:
        others = (other for other in self._world.machines.values() if other is not machine)
        return [o.name for o in others if key in o.engine.containers and o.engine.containers[key].running]

    def _move_targets(self, machine: Machine, key: ContainerKey) -> Iterator[str]:
        """Where a user has sent the container's data."""
        for signed in machine.store.table(RECORDS).values():
            step: Signed | None = signed
            while step and step.kind == Binding.__name__:
                entry = self._world.trust.verify(Binding, step)
                binding, step = entry.record, entry.record.basis
                is_order = entry.author.role in USERS and binding.stage is Stage.MOVING
                if is_order and (binding.stack, binding.claim, binding.replica) == (
                    key.stack,
                    f"service:{key.service}",
                    key.replica,
                ):
                    yield binding.node


def request_on(world: World, machine: Machine, stack: str) -> Verified[Request] | None:
    signed = machine.store.table(RECORDS).get(request_key(stack))
    return world.trust.verify(Request, signed) if signed else None


def is_feasible(groups: list[Group], capacity: Resources) -> bool:
    """By their ports, and by what they have declared. Estimates may outgrow a node."""
    ports = (port for group in groups for port in group.ports)
    has_clash = any(one.clashes_with(other) for one, other in combinations(ports, 2))
    declared = (service.reservations for group in groups for service in group.services)
    return not has_clash and sum(declared, Resources()).fits_within(capacity)
