"""A change that was acknowledged is on disks, stays there, and outranks what its user did before."""

from fogorch.records.requests import request_key
from fogorch.security.signing import Signed
from node_agent.store.records import RECORDS
from node_agent.store.tables import Changes
from node_agent.task_table.table import LOCAL_TASKS, LocalTask
from sim.checks.users import Users
from sim.checks.violations import Report, ViolationError
from sim.client import Command
from sim.machine import Machine
from sim.world import World


class Requests:
    def __init__(self, world: World, users: Users, report: Report) -> None:
        self._world = world
        self._users = users
        self._report = report
        world.observers.on_receipt.append(self._check_receipt)

    def check_write(self, machine: Machine, changes: Changes) -> None:
        for (table, key), record in changes.items():
            if table is RECORDS and key.startswith(request_key("")):
                old = self._users.stored_on(machine, key.removeprefix(request_key("")))
                new = self._users.version_of(record) if isinstance(record, Signed) else None
                if old and (not new or new.rank < old.rank):
                    self._report(ViolationError(f"{machine.name} lost {old}"))
                for version in new.lineage if new and not new.is_stored else ():
                    version.is_stored = True
            elif isinstance(record, LocalTask) and not record.task.stopping:
                self._check_revival(machine, record, changes)

    def _check_receipt(self, command: Command) -> None:
        """Since no disk may go back to an older version, a request that has its copies now keeps them."""
        receipt = command.receipt
        assert receipt
        stored = (self._users.stored_on(machine, receipt.stack) for machine in self._world.machines.values())
        copies = sum(version is not None and version.request.counter >= receipt.version for version in stored)
        if copies < max(1, receipt.copies):
            self._report(ViolationError(f"{receipt} was acknowledged, but only {copies} disks hold it"))
        for version in self._users.versions[receipt.stack].values():
            is_own = version.command and version.command.local_state is command.local_state
            if is_own and version.request.counter > receipt.version and command.name != "move":
                self._report(ViolationError(f"{receipt} loses to its user's earlier {version}"))

    def _check_revival(self, machine: Machine, local: LocalTask, changes: Changes) -> None:
        slot = local.task.slot
        before = machine.store.table(LOCAL_TASKS).get(str(slot))
        known = self._users.stored_on(machine, slot.stack)
        is_removed = known and known.request.deleted and (RECORDS, request_key(slot.stack)) not in changes
        if is_removed and (not before or before.task.stopping):
            self._report(ViolationError(f"{machine.name} took on {slot}, knowing that the stack was removed"))
