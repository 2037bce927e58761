"""The copies of a slot: which are on their way out, and which of two stays."""

from collections.abc import Mapping
from typing import NamedTuple

from fogorch.records.requests import Request
from fogorch.records.tasks import State, Task
from fogorch.spec.stack import Group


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


def makes_way(mine: Copy, other: Copy, request: Request, group: Group) -> bool:
    """Whether `mine` should stop for `other`. It never holds both ways round."""
    if other.task.stopping:
        return False

    def is_outgoing(copy: Copy) -> bool:
        return is_leaving(copy.task, request) or copy.task.revision != group.revision

    def seniority(copy: Copy) -> tuple[bool, int, str]:
        return (not (copy.task.is_healthy or copy.task.keeps_data), copy.task.attempt, copy.node)

    def stands_by(copy: Copy) -> bool:
        return any(status.state is State.STANDBY for status in copy.task.services)

    if is_outgoing(mine) == is_outgoing(other):
        return seniority(other) < seniority(mine)
    # Of two fenced copies only one can run, so there is no waiting for the successor's health.
    has_taken_over = stands_by(mine) and any(status.has_started for status in other.task.services)
    is_ready = other.task.is_healthy or other.task.is_finished or stands_by(other)
    return is_outgoing(mine) and (is_ready or has_taken_over)
