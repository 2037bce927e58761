"""Work that runs to its end once."""

from node_agent.scheduler.planners.replicated import ReplicatedPlanner


class JobPlanner(ReplicatedPlanner):
    is_drained = False
    """A job is left to finish, or it would run twice."""
