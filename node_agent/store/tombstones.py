"""What takes the place of a record that a revocation has dropped, for those who watch its kind."""

from dataclasses import replace

from fogorch.learning.profiles import NodeProfiles
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout
from fogorch.records.taints import TaintOrder
from fogorch.records.tasks import TaskList
from fogorch.spec.stack import Stack


def tombstone_of(record: object) -> object | None:
    """Returns a record of the same key that asks for nothing, or None if its kind has no such form."""
    match record:
        case Request():
            return replace(record, stack=Stack(record.stack.name), deleted=True, earlier=())
        case Rollout():
            return replace(record, updates=())
        case ZoneAssignment():
            return ZoneAssignment(record.stack, record.zone)
        case TaskList():
            return TaskList(record.node, 0)
        case NodeProfiles():
            return replace(record, profiles=())
        case TaintOrder():
            return replace(record, lifted=True)
    return None
