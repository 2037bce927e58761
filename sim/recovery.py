"""What must come to hold once the faults have stopped."""

from collections.abc import Collection, Iterator

from fogorch.core.bindings import Binding, Stage, binding_key
from fogorch.core.members import Liveness
from fogorch.core.requests import Request, request_key
from fogorch.core.rollouts import Rollout, in_effect, rollout_key, updates_of
from fogorch.core.stack import Group
from fogorch.core.tasks import Slot
from node_agent.cluster.ledger import RECORDS
from node_agent.execute.data import PURGES
from node_agent.execute.holdings import HOLDINGS
from node_agent.execute.launches import keys_of, launches_of, volume_names
from node_agent.execute.runtime import ContainerKey
from sim.machine import Machine
from sim.safety import ViolationError, is_feasible, request_on
from sim.world import World

_SAFE_LEASE_S = 6


def settle(world: World, patience_s: float = 400, disputed: Collection[str] = ()) -> float:
    """Runs until all that should run does, once each, and nothing else. Returns how long that took.

    Machines that are off are left out. The patience outlasts a node's shunning of what it could not start.
    A slot of a `disputed` stack may wait for a user.
    """
    started_at = world.now
    while problem := next(problems(world, disputed), None):
        if world.now - started_at > patience_s:
            raise ViolationError(f"after {patience_s:g} s without faults, {problem}")
        world.run_for(0.5)
    return world.now - started_at


def problems(world: World, disputed: Collection[str] = ()) -> Iterator[str]:
    live = [machine for machine in world.machines.values() if machine.agent]
    for name in sorted({machine.identity.zone for machine in live}):
        yield from _disagreements([machine for machine in live if machine.identity.zone == name])
    wanted: set[ContainerKey] = set()
    keys = sorted({key for m in live for key in m.store.table(RECORDS) if key.startswith(request_key(""))})
    for stack in (key.removeprefix(request_key("")) for key in keys):
        homes = {found.record.home for machine in live if (found := request_on(world, machine, stack))}
        at_home = [machine for machine in live if machine.identity.zone in homes]
        stored = {machine.store.table(RECORDS).get(request_key(stack)) for machine in at_home}
        request = request_on(world, at_home[0], stack) if len(stored) == 1 else None
        if not request:
            yield f"the disks differ about {stack}"
            continue
        signed = at_home[0].store.table(RECORDS).get(rollout_key(stack))
        updates = updates_of(
            request.record, request.digest, world.trust.verify(Rollout, signed).record if signed else None
        )
        shape = in_effect(request.record, updates)
        for group in shape.stack.groups:
            for slot in (
                Slot(stack, group.name, n) for n in range(1 if group.everywhere else group.replicas)
            ):
                wanted.update(keys_of(slot, group))
                if stack not in disputed or not _awaits_user(world, live, shape, group, slot):
                    yield from _slot_problems(world, live, shape, group, slot)
        for machine in live:
            if (mark := machine.store.table(PURGES).get(stack)) and mark.number < shape.purge:
                yield f"{machine.name} still has data of {stack} from before its `rm --volumes`"
    for machine in live:
        for key in sorted(machine.engine.containers.keys() - wanted):
            yield f"{machine.name} still has {key}, which nobody wants"


def _disagreements(live: list[Machine]) -> Iterator[str]:
    names = {machine.name for machine in live}
    views = [machine.agent.knowledge for machine in live if machine.agent]
    for view in views:
        if mistaken := names ^ set(view.membership.named(Liveness.ALIVE, Liveness.SUSPECT)):
            yield f"{view.me} is wrong about whether {min(mistaken)} is alive"
        if view.ledger.digest != views[0].ledger.digest:
            yield f"{view.me} and {views[0].me} have different records"


def _slot_problems(
    world: World, live: list[Machine], request: Request, group: Group, slot: Slot
) -> Iterator[str]:
    hosts = [machine for machine in live if str(slot) in machine.store.table(HOLDINGS)]
    current = [machine for machine in hosts if _runs(world, machine, slot, group)]
    for machine in (machine for machine in live if machine not in hosts):
        if machine.engine.containers.keys() & keys_of(slot, group):
            yield f"{machine.name} has a container of {slot}, and no task for it"
    for machine in hosts:  # One whose update does not fit runs in its old shape.
        if not _runs(world, machine, slot, machine.store.table(HOLDINGS)[str(slot)].group):
            yield f"{slot} has yet to start on {machine.name}"
    if len(hosts) > 1 and not group.everywhere:
        yield f"{slot} is on both {hosts[0].name} and {hosts[1].name}"
    elif group.everywhere or not current:
        for machine in _candidates(world, live, request, group, slot):
            if machine not in current and _has_room(machine, slot, group):
                yield f"{slot} does not run, though {machine.name} has room for it"
    elif not group.claims:
        for machine in _destinations(live, request, slot, current[0]):
            if _has_room(machine, slot, group):
                yield f"{slot} has not moved, though {machine.name} has room for it"


def _has_room(machine: Machine, slot: Slot, group: Group) -> bool:
    beside = [h.group for h in machine.store.table(HOLDINGS).values() if h.task.slot != slot]
    return is_feasible([*beside, group], machine.meter.capacity)


def _destinations(live: list[Machine], request: Request, slot: Slot, host: Machine) -> list[Machine]:
    """Where a user has sent the copy that `host` still runs. It does not ask the planner, which it checks."""
    move = request.move_of(slot.group, slot.replica)
    if not move or host.store.table(HOLDINGS)[str(slot)].task.attempt >= move.attempt:
        return []
    others = [machine for machine in live if machine is not host]
    return [
        m for m in others if (m.name == move.node if move.node else m.identity.zone == host.identity.zone)
    ]


def _candidates(
    world: World, live: list[Machine], request: Request, group: Group, slot: Slot
) -> list[Machine]:
    homes = {b.node for b in _bindings(world, live, request, group, slot) if b.stage is not Stage.RELEASED}
    if group.claims and not homes and not world.machines[request.binder].agent:
        return []
    if group.is_fenced:  # It never leaves its home.
        live = [machine for machine in live if machine.identity.zone == request.home]
    return [machine for machine in live if homes <= {machine.name}]


def _bindings(world: World, live: list[Machine], request: Request, group: Group, slot: Slot) -> list[Binding]:
    records = next(m for m in live if m.identity.zone == request.home).store.table(RECORDS)
    stored = (records.get(binding_key(slot.stack, claim, slot.replica)) for claim in group.claims)
    return [world.trust.verify(Binding, signed).record.after(request.purge) for signed in stored if signed]


def _awaits_user(world: World, live: list[Machine], request: Request, group: Group, slot: Slot) -> bool:
    """Whether it runs nowhere, for one of the two reasons that a losing `rm --volumes` leaves behind."""
    bindings, names = _bindings(world, live, request, group, slot), {*volume_names(slot, group).values()}
    is_deleted = any(
        b.stage is not Stage.RELEASED and not names <= world.machines[b.node].engine.volumes for b in bindings
    )
    containers = (m.engine.containers.get(key) for m in live for key in keys_of(slot, group))
    is_running = any(container and container.running for container in containers)
    return not is_running and (is_deleted or any(b.is_disputed(request.purge) for b in bindings))


def _runs(world: World, machine: Machine, slot: Slot, group: Group) -> bool:
    found = (
        (launch, machine.engine.containers.get(launch.key))
        for launch in launches_of(machine.name, slot, group)
    )
    is_current = machine.store.table(HOLDINGS)[str(slot)].group.revision == group.revision
    if group.is_fenced and any(
        machine.engine.lease_end(key) - world.now < _SAFE_LEASE_S for key in keys_of(slot, group)
    ):
        return False
    return is_current and all(c and c.running and c.revision == launch.revision for launch, c in found)
