"""Makes a task's volumes and folders ready, never makes a bound one anew, and deletes them when a user says
so.

Before it first makes a stack's data, a node stores the request's purge number. So however long it is away, a
higher number tells it that this data is from before `rm --volumes`, even if the stack has since been deployed
again. The files of a stack that has only ever had read-only ones go with its last container here.
"""

import asyncio
from collections.abc import Iterable

from fogorch.core.bindings import Stage
from fogorch.core.errors import EngineError
from fogorch.core.stack import Group, MountKind
from node_agent.cluster.knowledge import Knowledge
from node_agent.cluster.store import Table
from node_agent.execute.engine import Engine
from node_agent.execute.holdings import Holding
from node_agent.execute.launches import volume_names
from node_agent.execute.marks import Mark
from node_agent.execute.runtime import Launch

PURGES = Table("purges", Mark)
COPIES = Table("copies", Mark)
"""The stacks that have only read-only files here."""

_RESTORE = "restore it, or use `fogorch move --allow-empty`"


class Data:
    def __init__(self, knowledge: Knowledge, engine: Engine) -> None:
        self._k = knowledge
        self._engine = engine
        self._made_under = knowledge.journal.load(PURGES)
        self.copies = knowledge.journal.load(COPIES)
        self._turn = asyncio.Lock()

    @property
    def doomed(self) -> list[str]:
        return list(filter(self.is_doomed, self._made_under))

    def is_doomed(self, stack: str) -> bool:
        mark = None if self._k.journal.has_gaps else self._made_under.get(stack)
        return mark is not None and mark.number < self._k.ledger.requests[stack].record.purge

    def mark_anew(self, stacks: Iterable[str]) -> None:
        """Whatever data is here counts as wanted. Only that of `stacks` goes at the next `rm --volumes`."""
        marks = {stack: Mark(self._k.ledger.requests[stack].record.purge) for stack in stacks}
        for stack in self._made_under | marks:
            self._k.journal.put(PURGES, stack, marks.get(stack))
        self._made_under = marks

    async def purge(self, stack: str) -> None:
        """For when the stack has no container here."""
        await self._engine.runtime.remove_data(stack, keep=())
        del self._made_under[stack]
        self._k.journal.put(PURGES, stack, None)
        self._k.events.record("purged", f"the volumes and files of {stack} are deleted", stack)

    async def remove_copies(self, stack: str) -> None:
        """For when the stack has no container here."""
        async with self._turn:
            if stack in self.copies:
                await self._engine.runtime.remove_data(stack, keep=self._engine.survey.volumes)
                del self.copies[stack]
                self._k.journal.put(COPIES, stack, None)

    async def prepare(self, holding: Holding, launch: Launch) -> None:
        """Once this has returned, the zone can learn that the data exists here, before any is written."""
        k, slot, group = self._k, holding.task.slot, holding.group
        bindings = k.ledger.bindings_for(slot.stack, group.claims, slot.replica)
        if sum(entry.record.usable_by(k.me) for entry in bindings) < len(group.claims):
            raise EngineError(f"its data is not bound to {k.me}")
        bundles = {
            m.source for service in group.services for m in service.mounts if m.kind is MountKind.BUNDLE
        }
        if group.volumes or bundles:
            groups = (group, *k.ledger.requests[slot.stack].record.stack.groups)
            await self._mark(slot.stack, is_data=any(map(_has_data, groups)))
        made = {e.record.claim for e in bindings if e.record.stage is Stage.HELD or not e.record.may_be_empty}
        await self._prepare_volumes(holding, made)
        own = {mount.source for mount in launch.service.mounts if mount.kind is MountKind.BUNDLE}
        for source in sorted(own):
            if f"files:{source}" in made and not await self._engine.runtime.has_files(*slot[::2], source):
                raise EngineError(f"./{source} is missing on {k.me}; {_RESTORE}")
        if own and (left := await self._engine.runtime.place_files(launch)):
            names = ", ".join(left[:5]) + f" and {len(left) - 5} more" * (len(left) > 5)
            k.events.record(
                "files-kept", f"{slot} has changed {names}, so the deploy left that alone", slot.stack
            )
        # Another service of the group, or a move, may have got there meanwhile.
        current = k.ledger.bindings_for(slot.stack, group.claims, slot.replica)
        unmade = {f"files:{source}" for source in bundles - own}
        fresh = [
            e
            for e in bindings
            if e.record.stage is not Stage.HELD and e in current and e.record.claim not in unmade
        ]
        if fresh:
            await k.ledger.promise(entry.record.advance(Stage.HELD, entry.signed) for entry in fresh)

    async def _mark(self, stack: str, *, is_data: bool) -> None:
        k = self._k
        async with self._turn:
            if is_data and stack in self.copies:
                k.journal.put(COPIES, stack, None)
                await k.journal.flush()  # Or after a crash the data would be deleted with the copies.
                del self.copies[stack]
            if stack not in self._made_under and stack not in self.copies:
                table, marks = (PURGES, self._made_under) if is_data else (COPIES, self.copies)
                marks[stack] = Mark(k.ledger.requests[stack].record.purge)
                k.journal.put(table, stack, marks[stack])
                await k.journal.try_flush()

    async def _prepare_volumes(self, holding: Holding, made: set[str]) -> None:
        runtime, names = self._engine.runtime, volume_names(holding.task.slot, holding.group)
        for volume in holding.group.volumes:
            name = names[volume.key]
            if not volume.external and volume.claim not in made:
                await runtime.create_volume(name, holding.task.stack, volume.options)
            elif name not in (await runtime.survey()).volumes:
                advice = "create it" if volume.external else _RESTORE
                raise EngineError(f"volume {name} is missing on {self._k.me}; {advice}")


def _has_data(group: Group) -> bool:
    return bool(group.volumes) or any(m.is_written_bundle for s in group.services for m in s.mounts)
