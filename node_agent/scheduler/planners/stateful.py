"""Work that stays with its data.

The instance's binder auctions each slot once, and binds the slot's volumes to the winner. From then on that
node takes the slot unasked, and no other does until a user moves the data.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fogorch.records.bindings import MOVES_PER_PURGE, Binding, Stage, binding_key, is_bound_to
from fogorch.records.node_view import check_facts
from fogorch.spec.stack import ClaimKind
from node_agent.scheduler.copies import Copy
from node_agent.scheduler.planners.base import ABSENCES, OwnView
from node_agent.scheduler.planners.numbered import SlotPlanner
from node_agent.scheduler.planners.steps import Admit, Advance, Stop, Vacancy
from node_agent.store.instances import Instance
from node_agent.task_table.table import LocalTask, TaskTable

DISPUTED = "an `rm --volumes` lost to another change; `fogorch move --force` finds what is left of the data"
_PLACES = ("node.zone", "node.tier", "node.name", "node.hostname")


class StatefulPlanner(SlotPlanner):
    is_taken_unasked = True
    binds_data = True

    def zone_of(self, replica: int) -> str:
        zones = (binding.zone for binding in self._in_force(replica))
        origin = self._request.origin_of(self.group.name, replica)
        return next(zones, "") or (origin.zone if origin else self.instance.home)

    def is_auctioneer(self, *, is_steward: bool) -> bool:
        return self.instance.binder == self._me

    def vacancies(self) -> Iterator[Vacancy]:
        copies = self.copies()
        for replica in range(self.replicas):
            bindings = self._bindings(replica)
            homes = [binding.node for binding in self._in_force(replica)]
            if len(homes) == len(self.group.claims) or self._is_disputed(bindings):
                continue
            # New data joins what is bound already, or else stays with the copy that runs now, unless a user
            # has deleted that one's data.
            known = [] if any(binding.moves for binding in bindings) else copies.get(replica, [])
            if origin := self._request.origin_of(self.group.name, replica):
                homes.append(origin.node)
            homes += [c.node for c in sorted(known, key=lambda c: c.task.attempt) if not c.task.stopping]
            homes += self._predecessors(replica)
            # `rm --volumes` leaves paths, and with them the older copies that a move has left.
            stale = (node for b in bindings if ClaimKind.PATH.name_in(b.claim) for node in b.older_copies)
            yield Vacancy(self._slot(replica), only=homes[0] if homes else "", avoid=frozenset(stale))

    @property
    def may_leave_zone(self) -> bool:
        """New data waits for a home that the user has named, unless the file says where else it belongs."""
        if not super().may_leave_zone:
            return False
        if not self._request.is_home_named or self.group.chooses_zone:
            return True
        places = [constraint for constraint in self.group.constraints if constraint.key in _PLACES]
        return all(check_facts(member.facts, places) for member in self._membership.members.values())

    def offers(self, replicas: Iterable[int], node: str, zone: str) -> Iterator[Binding]:
        """Bindings to `node` of whatever these slots claim, and is still free."""
        name, terms = self.instance.name, self._request
        for replica in replicas:
            for claim in self.group.claims:
                last = self.instance.bindings.get(binding_key(name, claim, replica))
                if not last or last.record.stage is Stage.RELEASED:
                    offer = Binding(name, claim, replica, node, Stage.OFFERED, basis=terms.mandate, zone=zone)
                    yield replace(offer, moves=terms.purge, offers=last.record.offers + 1 if last else 1)

    def take_up(self, table: TaskTable, view: OwnView) -> Iterator[Admit | Advance]:
        usable = {e.record.replica for e in self.instance.bindings.values() if e.record.usable_by(self._me)}
        for replica in sorted(usable & {*range(self.replicas)}):
            if not is_bound_to(self._me, self.group.claims, self._bindings(replica)):
                continue
            local = table.get(self._slot(replica))
            local = None if local and local.task.stopping else local
            if local and local.group.revision == self.group.revision:
                yield from self._confirm(local)
            elif not self.instance.is_current:
                return
            elif not local or self.is_due(local):
                yield self._admit(replica, is_held=local is not None)

    def why_on(self, node: str) -> str:
        return f"stays on {node}, where its data is"

    def why_refused(self, node: str, refusal: str) -> str:
        return f"its data is on {node}, a node {refusal}"

    def _predecessors(self, replica: int) -> Iterator[str]:
        """The nodes on which an old task makes room for the slot, since no node had any."""
        for node, tasks in sorted(self.instance.tasks.items()):
            old = (task for task in tasks if task.replica == replica and not task.stopping)
            if node in self._membership.present and any(self.group.name in task.room_for for task in old):
                yield node

    def _admit(self, replica: int, *, is_held: bool) -> Admit:
        entries = self.instance.bindings_for(self.group, replica)
        stages = {entry.record.stage for entry in entries}
        has_data = is_held or self._request.origin_of(self.group.name, replica) is not None
        return Admit(
            self._slot(replica),
            attempt=1 + max(entry.record.moves for entry in entries) % MOVES_PER_PURGE,
            needs_open_node=not has_data and Stage.HELD not in stages,
            offers=entries if not has_data and stages == {Stage.OFFERED} else (),
        )

    def _confirm(self, local: LocalTask) -> Iterator[Advance]:
        """Data can be bound after its containers have started, as when `on_loss` changes."""
        entries = self.instance.bindings_for(local.group, local.task.replica)
        unconfirmed = [entry for entry in entries if entry.record.stage in (Stage.OFFERED, Stage.HANDED)]
        if unconfirmed and all(status.has_started for status in local.task.services):
            yield Advance(unconfirmed, Stage.HELD)

    def _check_zone(self, replica: int) -> Stop | None:
        return None

    def _is_disputed(self, bindings: Iterable[Binding]) -> bool:
        return any(binding.is_disputed(self._request.purge) for binding in bindings)

    def _fills(self, copy: Copy) -> bool:
        bindings = self._bindings(copy.task.replica)
        return not copy.task.stopping and all(binding.usable_by(copy.node) for binding in bindings)

    def _may_stay(self, copy: Copy) -> bool:
        return copy.task.refused_revision != self.group.revision

    def _why_waiting(self, replica: int) -> str:
        if self._is_disputed(self._bindings(replica)):
            return DISPUTED
        bindings = self._in_force(replica)
        homes = sorted({binding.node for binding in bindings})
        if leaving := [binding.previous for binding in bindings if binding.stage is Stage.MOVING]:
            return f"it moves once {leaving[0]} has stopped it"
        if len(homes) > 1:
            return f"its data is spread over {' and '.join(homes)}; bring it together with `fogorch move`"
        is_bound = bool(homes) and is_bound_to(homes[0], self.group.claims, bindings)
        node = homes[0] if is_bound else self.instance.binder
        if absence := ABSENCES.get(self._membership.state_of(node)):
            duty = "holds" if is_bound else "chooses the node for"
            return f"{node}, which {duty} its data, {absence}; `fogorch move --force` does without it"
        return self._delay(node, local=is_bound)


def handovers(instance: Instance, table: TaskTable, me: str) -> Iterator[Advance]:
    """Data that a user has moved may be used elsewhere once nothing here can write to it."""
    in_use = {(claim, t.task.replica) for t in table.of(instance.name) for claim in t.group.claims}
    ready = [
        entry
        for entry in instance.bindings.values()
        if (entry.record.stage, entry.record.previous) == (Stage.MOVING, me)
        and (entry.record.claim, entry.record.replica) not in in_use
    ]
    if ready:
        yield Advance(ready, Stage.HANDED)
