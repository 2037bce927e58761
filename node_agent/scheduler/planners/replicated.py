"""A number of replicas that may run anywhere. One that is lost is started again on another node."""

from collections.abc import Iterator
from dataclasses import replace

from fogorch.spec.ranking import rank
from node_agent.scheduler.copies import Copy, is_leaving, is_offered, moves_after
from node_agent.scheduler.planners.numbered import SlotPlanner
from node_agent.scheduler.planners.steps import Vacancy
from node_agent.task_table.table import LocalTask


class ReplicatedPlanner(SlotPlanner):
    is_assigned_to_zones = True
    is_drained = True

    def vacancies(self) -> Iterator[Vacancy]:
        copies = self.copies()
        for replica in range(self.replicas):
            known = copies.get(replica, [])
            if not any(map(self._fills, known)) and self.has(replica) and not self._is_changing_zone(known):
                yield self._vacancy(replica, known)

    def awaits_zone(self, replica: int) -> bool:
        is_open = self.group.chooses_zone and self.may_leave_zone and self.instance.is_home
        return is_open and (self.group.name, replica) not in self.instance.assignment.by_slot

    def starts_elsewhere(self, local: LocalTask) -> bool:
        """A node has one container for each replica, so `start-first` needs another that will take it."""
        instance, old, new = self.instance, local.group, self.group
        update = instance.update_of(new.name)
        starts_first = not update.is_over and instance.pace_of(update).starts_first
        if not starts_first or not local.task.is_healthy or local.is_tied:
            return False
        is_changed = old.container_revisions != new.container_revisions or old.constraints != new.constraints
        stuck = instance.all.zone_tasks.stuck_groups(instance.name, self._stewards)
        return is_changed and new.name not in stuck

    def why_on(self, node: str) -> str:
        return f"is on {node}, which keeps the bids and does not answer"

    @property
    def _stewards(self) -> list[str]:
        return self._membership.stewards(self._request.protocol)

    def _fills(self, copy: Copy) -> bool:
        if copy.task.stopping or is_leaving(copy.task, self._request):
            return False
        is_complete = copy.task.is_finished and copy.task.revision == self.group.revision
        return is_complete or not self._is_gone(copy)

    def _is_gone(self, copy: Copy) -> bool:
        return self._is_lost(copy) and not (copy.task.keeps_data and self.group.is_tied_by_image_volumes)

    def _is_changing_zone(self, known: list[Copy]) -> bool:
        """Whether a copy is offered to another zone alone, which only the home can give it to."""
        offers = (c.task for c in known if is_offered(c.task, self._request) and not self._is_gone(c))
        return any(task.destination and task.destination.zone != self._zone for task in offers)

    def _may_stay(self, copy: Copy) -> bool:
        return True

    def _why_waiting(self, replica: int) -> str:
        return self._delay(rank(self.instance.name, self._stewards)[0], local=False)

    def _vacancy(self, replica: int, known: list[Copy]) -> Vacancy:
        move = self._request.move_of(self.group.name, replica)
        place = self.instance.slot_assignment(self.group, replica)
        attempt = max([move.attempt if move else 1, place.attempt, *(c.task.attempt + 1 for c in known)])
        held = [copy for copy in known if not copy.task.stopping]
        present = [copy for copy in held if not self._is_gone(copy)]
        # A move's target binds only while the old copy serves. After that, any node beats not running.
        is_arriving = move and place.former and (move.zone, move.attempt) == (place.zone, place.attempt)
        is_bound = move and (is_arriving or any(copy.task.attempt < move.attempt for copy in present))
        only, avoid = move.node if move and is_bound else "", frozenset(copy.node for copy in present)
        vacancy = Vacancy(self._slot(replica), attempt, bool(held) and not present, only, avoid)
        if offered := next((c.task for c in present if is_offered(c.task, self._request)), None):
            only = offered.destination.node if offered.destination else only
            return replace(vacancy, only=only, shed=offered.shed, moves=moves_after(offered))
        return replace(vacancy, shed=place.shed, moves=place.moves if attempt == place.attempt else 0)
