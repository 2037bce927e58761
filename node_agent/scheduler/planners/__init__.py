"""One planner for each mode of work. A new mode is a new file here, and a line in `mode_of`."""

from dataclasses import dataclass

from fogorch.spec.stack import Group
from node_agent.membership.members import Membership
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.fenced import FencedJobPlanner, FencedPlanner
from node_agent.scheduler.planners.global_service import GlobalPlanner
from node_agent.scheduler.planners.job import JobPlanner
from node_agent.scheduler.planners.replicated import ReplicatedPlanner
from node_agent.scheduler.planners.stateful import StatefulPlanner
from node_agent.store.instances import Instance


def mode_of(group: Group) -> type[Planner]:
    if group.everywhere:
        return GlobalPlanner
    if group.claims:
        return StatefulPlanner
    if all(service.is_job for service in group.services):
        return FencedJobPlanner if group.is_fenced else JobPlanner
    return FencedPlanner if group.is_fenced else ReplicatedPlanner


@dataclass(eq=False, repr=False)
class Planners:
    _membership: Membership

    def of(self, instance: Instance, group: Group) -> Planner:
        return mode_of(group)(instance, group, self._membership)
