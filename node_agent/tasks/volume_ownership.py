"""This node's side of bindings: it runs what is bound to it, declines offers, and hands data over."""

from collections.abc import Mapping
from dataclasses import dataclass

from fogorch.records.bids import SlotAward
from fogorch.records.bindings import MOVES_PER_PURGE, Binding, Stage, is_bound_to
from fogorch.records.requests import Request
from fogorch.records.tasks import Slot
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group
from node_agent.scheduler.instance import Instance
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.admission import Admission


@dataclass(eq=False, repr=False)
class VolumeOwnership:
    """Its callers take turns: nothing may admit a binding whose release is on its way to the disk."""

    _me: str
    _records: RecordStore
    _instances: Instances
    _table: TaskTable
    _admission: Admission

    def has_lost(self, local: LocalTask, group: Group) -> bool:
        """Whether the task's data, in its present spec or in the wanted one, belongs to another node."""
        slot, me = local.task.slot, self._me
        if not self._is_mine(slot, local.group):
            return True
        wanted = [
            entry.record for entry in self._bindings(slot, group) if entry.record.stage is not Stage.RELEASED
        ]
        return bool(wanted) and not any(binding.usable_by(me) for binding in wanted)

    async def take_up(self, request: Request, group: Group, slot_awards: Mapping[Slot, SlotAward]) -> str:
        """Admits or updates the group's slots that are bound here. Returns why any has to wait."""
        stack, reason = request.stack.name, ""
        known = self._instances.bindings_of(stack).values()
        replicas = sorted({e.record.replica for e in known if e.record.usable_by(self._me)})
        for slot in (Slot(stack, group.name, replica) for replica in replicas if replica < group.replicas):
            held = self._table.get(slot)
            is_held = held is not None and not held.task.stopping
            if not self._is_mine(slot, group):
                continue
            if held and is_held and held.group.revision == group.revision:
                await self._confirm(held)
                continue
            if self._instances.requests[stack].record is not request:
                break
            if is_held and not Instance(self._instances, request).may_update(group, self._me, slot.replica):
                continue
            bindings = self._bindings(slot, group)
            has_data = is_held or request.origin_of(group.name, slot.replica) is not None
            may_decline = not has_data and all(entry.record.stage is Stage.OFFERED for entry in bindings)
            attempt = 1 + max(entry.record.moves for entry in bindings) % MOVES_PER_PURGE
            is_new = not has_data and all(entry.record.stage is not Stage.HELD for entry in bindings)
            refusal = (self._admission.check_open() if is_new else None) or self._admission.admit(
                slot, attempt, group, slot_awards.get(slot) if may_decline else None
            )
            if refusal and may_decline:
                await self._advance(bindings, Stage.RELEASED)
            elif refusal:
                reason = f"its data is on {self._me}, a node {refusal.reason}"
        return reason

    async def hand_over(self, stack: str) -> None:
        """Lets data that a user has moved be used elsewhere, once nothing here can write to it."""
        in_use = {(claim, h.task.replica) for h in self._table.of(stack) for claim in h.group.claims}
        ready = [
            entry
            for entry in self._instances.bindings_of(stack).values()
            if (entry.record.stage, entry.record.previous) == (Stage.MOVING, self._me)
            and (entry.record.claim, entry.record.replica) not in in_use
        ]
        if ready:
            await self._advance(ready, Stage.HANDED)

    async def _confirm(self, held: LocalTask) -> None:
        """Data can be bound after its containers have started, as when `on_loss` changes."""
        bindings = self._bindings(held.task.slot, held.group)
        unconfirmed = [entry for entry in bindings if entry.record.stage in (Stage.OFFERED, Stage.HANDED)]
        if unconfirmed and all(status.has_started for status in held.task.services):
            await self._advance(unconfirmed, Stage.HELD)

    def _bindings(self, slot: Slot, group: Group) -> list[Verified[Binding]]:
        return self._instances.bindings_for(slot.stack, group.claims, slot.replica)

    def _is_mine(self, slot: Slot, group: Group) -> bool:
        return is_bound_to(self._me, group.claims, (entry.record for entry in self._bindings(slot, group)))

    async def _advance(self, bindings: list[Verified[Binding]], stage: Stage) -> None:
        await self._records.promise(entry.record.advance(stage, entry.signed) for entry in bindings)
