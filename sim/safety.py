"""What must hold at every moment, whatever the faults.

The checks keep their own model of what users asked for, and compare it with what is real: the engines, the
volumes and the disks. They run whenever one of those changes.
"""

from functools import partial

from sim.checks.capacity import Capacity
from sim.checks.containers import Containers
from sim.checks.data import Data
from sim.checks.fencing import Fencing
from sim.checks.outages import Outages
from sim.checks.pace import Pacing
from sim.checks.requests import Requests
from sim.checks.statements import Statements
from sim.checks.users import Users
from sim.checks.versions import Versions
from sim.checks.violations import ViolationError
from sim.machine import Machine
from sim.world import World


class Safety:
    """A violation raises `ViolationError`.

    A fault run may also end with work that rightly waits, or has a second copy. Nothing else may.
    It allows for neither a forced move nor a change of `on_loss`, both of which waive a promise.
    """

    def __init__(self, world: World, *, is_fault_run: bool = False) -> None:
        self.world = world
        self.is_fault_run = is_fault_run
        self.outages = Outages(world)
        self.statements = Statements(world)
        self.users = Users(world, self.report)
        self.containers = Containers(world)
        self.data = Data(world, self.users, self.containers, self.report)
        self.fencing = Fencing(self.users, self.containers, self.report)
        self.versions = Versions(
            world, self.users, self.containers, self.outages, self.statements, self.report
        )
        Pacing(world, self.users, self.containers, self.versions, self.outages, self.report)
        self._requests = Requests(world, self.users, self.report)
        self._capacity = Capacity(world, self.report)
        self._watched: set[Machine] = set()
        world.safety = self
        self.look()

    def look(self) -> None:
        """Catches up with what was done to the world while time stood still."""
        self.outages.look()
        for machine in self.world.machines.values():
            if machine not in self._watched:
                self._watch(machine)
            self.data.look(machine)

    def report(self, violation: ViolationError) -> None:
        raise violation

    def _watch(self, machine: Machine) -> None:
        self._watched.add(machine)
        machine.store.on_write.append(partial(self._requests.check_write, machine))
        machine.store.on_write.append(partial(self._capacity.check_write, machine))
        machine.store.on_damage.append(partial(self.data.spare, machine))
        machine.engine.on_change += [partial(self.data.look, machine), partial(self.containers.look, machine)]
