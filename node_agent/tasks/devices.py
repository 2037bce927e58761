"""Which of this node's accelerators go to which service."""

from collections.abc import Container, Mapping, Sequence

from fogorch.records.tasks import Slot
from fogorch.spec.accelerators import Accelerator, Demand, assign
from fogorch.spec.stack import Group
from node_agent.task_table.table import Allocation, LocalTask, TaskTable


def allocate(
    group: Group, present: Sequence[Accelerator], taken: frozenset[str], held: LocalTask | None
) -> tuple[Allocation, ...] | None:
    """A service that asks for the same as before keeps its devices, since its container may stay."""
    if not group.demands:
        return ()
    kept = {}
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


def allocate_instead(
    new: Mapping[Slot, Group], present: Sequence[Accelerator], table: TaskTable, old: Sequence[LocalTask]
) -> dict[Slot, tuple[Allocation, ...]] | None:
    """Devices for all of `new`, or for none. Those that had some choose first, so that they keep them."""
    taken, found = devices_taken(table, but={local.task.slot for local in old}), {}
    holders = {
        service.name: local for local in old for service in local.group.services if service.accelerators
    }
    held = {
        slot: next((holders[service.name] for service in group.services if service.name in holders), None)
        for slot, group in new.items()
    }
    for slot in sorted(new, key=lambda slot: not held[slot]):
        if (allocations := allocate(new[slot], present, taken, held[slot])) is None:
            return None
        found[slot] = allocations
        taken |= {device.id for each in allocations for device in each.devices}
    return found


def devices_taken(table: TaskTable, but: Container[Slot]) -> frozenset[str]:
    users = (local for local in table if local.task.slot not in but and not local.task.is_finished)
    return frozenset(name for local in users for name in local.device_ids)
