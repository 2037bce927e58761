"""Whether what a service depends on has come far enough."""

from collections.abc import Collection

from fogorch.core.stack import Dependency
from fogorch.core.tasks import SOUND, STARTED, State
from node_agent.cluster.ledger import Ledger
from node_agent.execute.lifecycle import Run
from node_agent.plan.territory import Territory


def is_met_here(dependency: Dependency, run: Run) -> bool:
    return run.shown in _enough(dependency) if dependency.completed or dependency.healthy else run.has_started


def is_met_elsewhere(dependency: Dependency, ledger: Ledger, stack: str) -> bool:
    """By any copy of the service's present revision, in whichever zone."""
    request = ledger.requests[stack].record
    group = request.stack.group_of(dependency.service)
    if not group or not group.replicas:
        return True
    tasks = (
        task for tasks in ledger.tasks_of(stack).values() for task in tasks if task.revision == group.revision
    )
    states = {
        status.state for task in tasks for status in task.services if status.service == dependency.service
    }
    for far in Territory(ledger, request).allotment.progress:
        if (far.service, far.revision) == (dependency.service, group.revision):
            states.add(State.DONE if far.is_done else State.RUNNING if far.is_healthy else State.CHECKING)
    return not states.isdisjoint(_enough(dependency))


def _enough(dependency: Dependency) -> Collection[State]:
    return (State.DONE,) if dependency.completed else SOUND if dependency.healthy else STARTED
