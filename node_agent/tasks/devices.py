"""Which of this node's accelerators go to which service."""

from collections.abc import Container, Mapping, Sequence

from fogorch.records.tasks import Slot
from fogorch.spec.accelerators import Accelerator, Demand, assign
from fogorch.spec.stack import Group
from node_agent.task_table.table import Allocation, LocalTask, TaskTable


def allocate(
    new: Mapping[Slot, Group], present: Sequence[Accelerator], table: TaskTable, old: Sequence[LocalTask]
) -> dict[Slot, tuple[Allocation, ...]] | None:
    """Devices for all of `new`, which replace `old`, or for none.

    A service that asks for the same as before keeps its devices, since its container may stay.
    """
    asking = {(slot, s.name): s.accelerators for slot, g in new.items() for s in g.services if s.accelerators}
    if not asking:
        return dict.fromkeys(new, ())
    taken, kept = devices_taken(table, but={local.task.slot for local in old}), {}
    had = {(s.name, s.accelerators): local.devices_of(s.name) for local in old for s in local.group.services}
    for (slot, name), demands in asking.items():
        devices = [device for each in had.get((name, demands), ()) for device in each]
        if devices and all(device.id not in taken and device in present for device in devices):
            kept[slot, name] = had[name, demands]
            taken |= {device.id for device in devices}
    found = assign([demand for key in asking if key not in kept for demand in asking[key]], present, taken)
    if isinstance(found, Demand):
        return None
    allocated: dict[Slot, tuple[Allocation, ...]] = dict.fromkeys(new, ())
    for (slot, name), demands in asking.items():
        allocated[slot] += tuple(map(Allocation, kept.get((slot, name)) or [found.pop(0) for _ in demands]))
    return allocated


def devices_taken(table: TaskTable, but: Container[Slot]) -> frozenset[str]:
    users = (local for local in table if local.task.slot not in but and not local.task.is_finished)
    return frozenset(name for local in users for name in local.device_ids)
