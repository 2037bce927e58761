"""Which of this node's accelerators go to which service."""

from collections.abc import Sequence

from fogorch.spec.accelerators import Accelerator, Demand, assign
from fogorch.spec.stack import Group
from node_agent.task_table.table import Allocation, LocalTask, TaskTable


def allocate(
    group: Group, present: Sequence[Accelerator], table: TaskTable, held: LocalTask | None
) -> tuple[Allocation, ...] | None:
    """A service that asks for the same as before keeps its devices, since its container may stay."""
    if not group.demands:
        return ()
    taken, kept = devices_taken(table, held), {}
    for service in held.group.services if held else ():
        devices = held.devices_of(service.name) if held else ()
        is_same = any(
            (s.name, s.accelerators) == (service.name, service.accelerators) for s in group.services
        )
        if is_same and all(d.id not in taken and d in present for each in devices for d in each):
            kept[service.name] = devices
    taken |= {device.id for devices in kept.values() for each in devices for device in each}
    demands = [demand for s in group.services if s.name not in kept for demand in s.accelerators]
    found = assign(demands, present, taken)
    if isinstance(found, Demand):
        return None
    chosen = (kept.get(s.name) or [found.pop(0) for _ in s.accelerators] for s in group.services)
    return tuple(Allocation(devices) for each in chosen for devices in each)


def devices_taken(table: TaskTable, but: LocalTask | None) -> frozenset[str]:
    users = (h for h in table if h.allocations and h is not but and not h.task.is_finished)
    return frozenset(device.id for local in users for each in local.allocations for device in each.devices)
