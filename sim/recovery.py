"""What must come to hold once the faults have stopped."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from fogorch.records.members import Liveness
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, OnLoss, Service
from node_agent.runtime.interface import ContainerKey
from node_agent.runtime.launches import keys_of, launches_of
from node_agent.task_table.table import LOCAL_TASKS
from sim.checks.capacity import is_feasible
from sim.checks.containers import Run
from sim.checks.users import Version
from sim.checks.versions import Outcome, WrongVersionError
from sim.checks.violations import ViolationError
from sim.machine import Machine
from sim.safety import Safety
from sim.stacks import MIB
from sim.world import World

_SAFE_LEASE_S = 6
_UNDECLARED = Resources(memory_bytes=128 * MIB)
"""More than a node sets aside for an idle service that declares nothing."""


def settle(world: World, patience_s: float = 400) -> float:
    """Runs until all that should run does, once each, and nothing else. Returns how long that took.

    Machines that are off are left out. The patience outlasts a node's shunning of what it could not start.
    """
    started_at, safety = world.now, world.safety
    assert safety, "only the checks know what should run"
    while problem := next(_disagreements(world), None) or _first_problem(safety):
        if world.now - started_at > patience_s:
            raise ViolationError(
                f"after {patience_s:g} s without faults, {_first_problem(safety) or problem}"
            )
        world.run_for(0.5)
    return world.now - started_at


def stay_quiet(safety: Safety, duration_s: float) -> None:
    """In a fleet that has settled, what runs is neither restarted nor copied, unless it keeps crashing."""
    containers = safety.containers
    settled = [run for runs in containers.running.values() for run in runs.values()]

    def check(run: Run) -> None:
        group = run.machine.group_of(run.key)
        twins = [old for old in settled if (old.key, old.build) == (run.key, run.build)]
        if group and group.everywhere:
            twins = [old for old in twins if old.node == run.node]
        if any(not old.has_crashed for old in twins) and not containers.has_failed(run.build):
            raise ViolationError(f"{run.key} started again on {run.node}, after the fleet had settled")

    containers.on_start.append(check)
    safety.world.run_for(duration_s)
    containers.on_start.remove(check)


def _disagreements(world: World) -> Iterator[str]:
    """The one check that reads agents' memory, since that is what it is about."""
    for zone in sorted({machine.identity.zone for machine in _live(world)}):
        views = [m.agent for m in _live(world) if m.agent and m.identity.zone == zone]
        names = {view.me for view in views}
        for view in views:
            if mistaken := names ^ set(view.membership.named(Liveness.ALIVE, Liveness.SUSPECT)):
                yield f"{view.me} is wrong about whether {min(mistaken)} is alive"
            if view.records.digest != views[0].records.digest:
                yield f"{view.me} and {views[0].me} have different records"


def _first_problem(safety: Safety) -> ViolationError | None:
    safety.look()
    return next(_violations(safety), None)


def _violations(safety: Safety) -> Iterator[ViolationError]:
    live, wanted = _live(safety.world), set[ContainerKey]()
    for stack in sorted(safety.users.versions):
        stored = {machine: safety.users.stored_on(machine, stack) for machine in live}
        if not (version := max(filter(None, stored.values()), key=lambda each: each.rank, default=None)):
            continue
        for machine in live:
            if machine.identity.zone == version.request.home and stored[machine] is not version:
                yield ViolationError(f"the disk of {machine.name} lacks {version}")
            for copy in safety.data.leftovers(machine, version):
                yield ViolationError(f"{copy} is still there after an `rm --volumes`")
        for group in version.stack.groups:
            recovery = _GroupRecovery(safety, live, version, group)
            yield from recovery.violations()
            specs = (group, *safety.versions.fallbacks(version, group))
            wanted.update(key for slot in recovery.slots for spec in specs for key in keys_of(slot, spec))
    for machine in live:
        for key in sorted(machine.engine.containers):
            if key not in wanted or not machine.group_of(key):
                yield ViolationError(f"{machine.name} still has {key}, which nobody wants")


def _live(world: World) -> list[Machine]:
    return [machine for machine in world.machines.values() if machine.agent]


@dataclass(frozen=True)
class _GroupRecovery:
    safety: Safety
    live: list[Machine]
    version: Version
    group: Group

    @property
    def slots(self) -> list[Slot]:
        count = 1 if self.group.everywhere else self.group.replicas
        return [Slot(self.version.stack.name, self.group.name, replica) for replica in range(count)]

    @property
    def _is_tied(self) -> bool:
        return self.group.on_loss is OnLoss.WAIT and not self.group.everywhere

    def violations(self) -> Iterator[ViolationError]:
        """If all is well but for the version that runs, the violation says so."""
        versions, group = self.safety.versions, self.group
        right = versions.outcomes(self.version, group)
        if all(map(self._first_problem, right)):
            problem, others = self._first_problem(right[0]), list(versions.specs_before(self.version, group))
            if all(map(self._first_problem, [(spec, group, *others) for spec in (group, *others)])):
                yield ViolationError(problem)
            else:
                is_good = group in right[0]
                what = "has not won" if is_good else "is bad, and was not rolled back"
                yield WrongVersionError(self.version, group, f"{what}: {problem}", is_good)

    def _first_problem(self, outcome: Outcome) -> str:
        return next((problem for slot in self.slots for problem in self._problems(slot, outcome)), "")

    def _problems(self, slot: Slot, outcome: Outcome) -> Iterator[str]:
        held = {m: h.group for m in self.live if (h := m.store.table(LOCAL_TASKS).get(str(slot)))}
        for machine, spec in held.items():  # One whose update does not fit runs in its old spec.
            if not self._runs(machine, slot, spec) and not self._awaits_user(machine, slot):
                yield f"{slot} has yet to start on {machine.name}"
        revisions = {spec.revision for spec in outcome}
        is_spared = partial(self.safety.versions.may_stay_behind, self.version, outcome[0])
        current = [
            m
            for m, spec in held.items()
            if spec.revision in revisions or (outcome[0] == self.group and is_spared(m))
        ]
        # An old copy stops only once its successor is healthy, which one of a bad version never is.
        is_stuck = any(self._is_bad(spec, s) for spec in held.values() for s in spec.services)
        if len(held) > (2 if is_stuck and self.safety.is_fault_run else 1) and not self.group.everywhere:
            yield f"{slot} is on both {' and '.join(machine.name for machine in held)}"
        elif self.group.everywhere or not current:
            for machine in self._candidates(slot, outcome[0], list(held)):
                if machine not in current:
                    yield f"{slot} does not run as it should, though {machine.name} has room for it"
        elif len(held) == 1:
            for node in self._destinations(slot, current[0], outcome[0]):
                yield f"{slot} has not moved to {node}"

    def _candidates(self, slot: Slot, spec: Group, hosts: list[Machine]) -> list[Machine]:
        request = self.version.request
        able = [m for m in self.live if self._has_room(m, slot, spec) and not self._awaits_user(m, slot)]
        if self.group.is_fenced:  # It never leaves its home.
            return [machine for machine in able if machine.identity.zone == request.home]
        if not self._is_tied:
            return able
        if homes := {m.name for m in hosts} or self.safety.data.homes(self.version, self.group, slot.replica):
            able = [machine for machine in able if machine.name in homes]
            return able if len(able) == len(homes) and (hosts or not self._is_contested) else []
        is_home_named = any(v.command and v.command.arguments.get("zone") for v in self.version.lineage)
        if is_home_named and self.safety.is_fault_run and not (spec.spreads or spec.near or spec.constraints):
            able = [machine for machine in able if machine.identity.zone == request.home]
        return able if self.safety.world.machines[request.binder].agent and not self._is_contested else []

    @property
    def _is_contested(self) -> bool:
        """Whether it was deployed anew after an `rm --volumes` that then lost. It may wait for a user."""
        versions = self.safety.users.versions[self.version.stack.name].values()
        others = (each for each in versions if each.is_stored and each.stack.group(self.group.name))
        return any(other.deletions - self.version.deletions for other in others)

    def _destinations(self, slot: Slot, host: Machine, spec: Group) -> list[str]:
        """Where a user has sent the copy that `host` still runs."""
        if self._is_tied:
            homes = self.safety.data.homes(self.version, self.group, slot.replica)
            return [] if host.name in homes else sorted(homes)
        move = self.version.request.move_of(slot.group, slot.replica)
        if not move or host.store.table(LOCAL_TASKS)[str(slot)].task.attempt >= move.attempt:
            return []
        others = (m for m in self.live if m is not host and self._has_room(m, slot, spec))
        if move.node:
            return [m.name for m in others if m.name == move.node]
        return [m.name for m in others if m.identity.zone == host.identity.zone]

    def _has_room(self, machine: Machine, slot: Slot, spec: Group) -> bool:
        """Is true only if there is no doubt: where a service declares no memory, the node estimates it."""
        groups = [spec, *(h.group for h in machine.store.table(LOCAL_TASKS).values() if h.task.slot != slot)]
        is_declared = all(service.reservations.memory_bytes for group in groups for service in group.services)
        if self.safety.is_fault_run and not is_declared:
            reserved = self.safety.statements.reserved[machine.name]
            if not (reserved + spec.declared + _UNDECLARED).fits_within(machine.meter.capacity):
                return False
        facts = {"node.name": machine.name, "node.zone": machine.identity.zone}
        is_allowed = all((facts[c.key] == c.value) != c.negated for c in spec.constraints if c.key in facts)
        return is_allowed and is_feasible(groups, machine.meter.capacity)

    def _is_bad(self, spec: Group, service: Service) -> bool:
        return self.safety.versions.is_bad(self.version, spec, service)

    def _awaits_user(self, machine: Machine, slot: Slot) -> bool:
        is_missed = self.safety.data.awaits_user(machine, self.version, self.group, slot.replica)
        return is_missed and self.group.on_loss is OnLoss.WAIT

    def _runs(self, machine: Machine, slot: Slot, spec: Group) -> bool:
        """A bad version's containers need only exist."""
        engine, safe_until = machine.engine, self.safety.world.now + _SAFE_LEASE_S
        for launch, service in zip(launches_of(machine.name, slot, spec), spec.services, strict=True):
            container = engine.containers.get(launch.key)
            if not container or container.revision != launch.revision:
                return False
            is_up = container.running and (not spec.is_fenced or engine.lease_end(launch.key) >= safe_until)
            is_right = engine.launches[launch.key].service.image == service.image
            if not is_right or not (is_up or self._is_bad(spec, service)):
                return False
        return True
