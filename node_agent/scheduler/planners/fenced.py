"""Work that must never run twice at once. It stays in the zone of the voters that grant its leases."""

from fogorch.records.members import Liveness
from node_agent.scheduler.copies import Copy
from node_agent.scheduler.planners.job import JobPlanner
from node_agent.scheduler.planners.replicated import ReplicatedPlanner


class FencedPlanner(ReplicatedPlanner):
    is_assigned_to_zones = False

    def _is_gone(self, copy: Copy) -> bool:
        """A fenced container does not outlive its agent for long, however politely that left."""
        return self._membership.state_of(copy.node) in (Liveness.LOST, Liveness.AWAY)


class FencedJobPlanner(FencedPlanner, JobPlanner):
    pass
