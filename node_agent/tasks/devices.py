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
    if held:
        asked = {service.name: service.accelerators for service in group.services}
        for service in (s for s in held.group.services if asked.get(s.name) == s.accelerators):
            devices = held.devices_of(service.name)
            if all(device.id not in taken and device in present for each in devices for device in each):
                kept[service.name] = devices
    taken |= {device.id for devices in kept.values() for each in devices for device in each}
    demands = [demand for s in group.services if s.name not in kept for demand in s.accelerators]
    found = assign(demands, present, taken)
    if isinstance(found, Demand):
        return None
    chosen = (kept.get(s.name) or [found.pop(0) for _ in s.accelerators] for s in group.services)
    return tuple(Allocation(devices) for each in chosen for devices in each)


def devices_taken(table: TaskTable, but: LocalTask | None) -> frozenset[str]:
    users = (local for local in table if local is not but and not local.task.is_finished)
    return frozenset(name for local in users for name in local.device_ids)
