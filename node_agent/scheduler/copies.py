"""The copies of a slot: which are on their way out, and which of two stays."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fogorch.records.requests import Request
from fogorch.records.rollouts import Direction, GroupUpdate
from fogorch.records.tasks import FINAL, OUT_OF_REACH_MS, State, Task
from fogorch.spec.stack import Group, Stack


class Copy(NamedTuple):
    node: str
    task: Task


def copies_by_replica(tasks_by_node: Mapping[str, list[Task]], group: str) -> dict[int, list[Copy]]:
    found: dict[int, list[Copy]] = {}
    for node, tasks in sorted(tasks_by_node.items()):
        for task in tasks:
            if task.group == group:
                found.setdefault(task.replica, []).append(Copy(node, task))
    return found


def is_leaving(task: Task, request: Request) -> bool:
    """A leaving copy runs on until another has taken over."""
    return task.shed is not None or task.yields or must_leave(task, request)


def must_leave(task: Task, request: Request) -> bool:
    move = request.move_of(task.group, task.replica)
    return bool(task.trouble) or (move is not None and task.attempt < move.attempt)


def is_offered(task: Task, request: Request) -> bool:
    """Whether its host would like another node to take it, and will keep it otherwise."""
    return task.shed is not None and not task.stopping and not must_leave(task, request)


def is_too_far(task: Task, group: Group) -> bool:
    return group.near is not None and task.round_trip_ms > group.near.max_latency_ms > 0


def describe_distance(task: Task, group: Group) -> str:
    is_lost, near = task.round_trip_ms >= OUT_OF_REACH_MS, group.near
    found = f"it cannot reach {near}" if is_lost else f"it is {task.round_trip_ms:.3g} ms from {near}"
    return (
        f"{found}, which breaks its bound of {near.max_latency_ms:g} ms"
        if near and is_too_far(task, group)
        else found
    )


def moves_after(offered: Task) -> int:
    """A move to where it is better off ends a row of moves away from trouble."""
    return 0 if offered.destination else offered.moves + 1


def awaited_successors(task: Task, stack: Stack, tasks: Collection[Task]) -> dict[str, Group]:
    """By service: the group that is to run it in another slot than this task's, if none of `tasks` has that.

    A replica that the stack no longer has is succeeded by any other, unless each has data of its own.
    """
    awaited = {}
    for status in task.services:
        group = stack.group_of(status.service)
        if not group or status.state in (*FINAL, State.STOPPED) or stack.services[status.service].is_job:
            continue
        wanted = range(1 if group.everywhere else group.replicas)
        if task.replica in wanted:
            wanted = range(0) if group.name == task.group else range(task.replica, task.replica + 1)
        elif group.claims:
            continue
        if wanted and not any(
            t.group == group.name and t.replica in wanted and not t.stopping for t in tasks
        ):
            awaited[status.service] = group
    return awaited


def has_taken_over(task: Task, stack: Stack) -> bool:
    """Whether it has started, or may be waiting for what an old task holds: a lease, or a dependency."""
    services = (stack.services[s.service] for s in task.services if s.service in stack.services)
    is_up = all(status.has_started or status.state is State.STANDBY for status in task.services)
    return is_up or any(service.depends_on for service in services)


def container_id(service: str, task: Task) -> str:
    return f"{service}/{task.replica}"


def makes_way(mine: Copy, other: Copy, request: Request, group: Group, update: GroupUpdate) -> bool:
    """Whether `mine` should stop for `other`. It never holds both ways round.

    Until the update is over, an outdated copy waits for its turn. Otherwise a node that has been cut off, and
    has started all the replicas anew, would replace them all at once.
    """
    is_settled = (update.is_over and not update.is_provisional) or update.direction is Direction.BACK
    if other.task.stopping:
        return False

    def is_outgoing(copy: Copy) -> bool:
        return is_leaving(copy.task, request) or (is_settled and copy.task.revision != group.revision)

    def seniority(copy: Copy) -> tuple[bool, int, str]:
        return (not (copy.task.is_healthy or copy.task.keeps_data), copy.task.attempt, copy.node)

    def stands_by(copy: Copy) -> bool:
        return any(status.state is State.STANDBY for status in copy.task.services)

    if is_outgoing(mine) == is_outgoing(other):
        return seniority(other) < seniority(mine)
    # Of two fenced copies only one can run, so there is no waiting for the successor's health.
    has_replaced_it = stands_by(mine) and any(status.has_started for status in other.task.services)
    is_ready = other.task.is_healthy or other.task.is_finished or stands_by(other)
    return is_outgoing(mine) and (is_ready or has_replaced_it)
