"""The base of the modes whose replicas are numbered across the fleet."""

from abc import abstractmethod
from collections.abc import Iterator

from node_agent.scheduler.copies import Copy, is_leaving
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.steps import Running, Waiting


class SlotPlanner(Planner):
    def status(self) -> Iterator[Running | Waiting]:
        copies = self.copies()
        for replica in range(self.replicas):
            known = copies.get(replica, [])
            if not self.has(replica):
                yield from (Running(copy) for copy in known if not self._is_lost(copy))
                continue
            is_filled = False
            for copy in known:
                counts, is_lost = self._fills(copy), self._is_lost(copy)
                is_current = counts and self._is_current(copy)
                is_offered = bool(copy.task.shed) and not is_lost
                is_filled |= is_current or is_offered or (counts and self._may_stay(copy))
                if counts or not is_lost:
                    yield Running(copy, is_current)
            if not is_filled:
                yield Waiting(self._slot(replica), self._why_waiting(replica), copies=known)

    def _is_current(self, copy: Copy) -> bool:
        return copy.task.revision == self.group.revision and not is_leaving(copy.task, self._request)

    @abstractmethod
    def _fills(self, copy: Copy) -> bool: ...

    @abstractmethod
    def _may_stay(self, copy: Copy) -> bool:
        """Whether a slot with this outdated copy in it does not count as waiting."""

    @abstractmethod
    def _why_waiting(self, replica: int) -> str: ...
