"""The next version of a stack's request, from the last one. Nothing here does I/O."""

from collections.abc import Mapping
from dataclasses import replace

from fogorch.core.errors import InputError, NotFoundError
from fogorch.core.names import suggestion
from fogorch.core.requests import Move, Request
from fogorch.core.stack import Group, Stack


def redeployed(request: Request, stack: Stack) -> Request:
    """A move is remembered while its slot lasts, or a copy that it sent away could come back and stay."""
    moves = (
        move
        for move in request.moves
        if (group := stack.group(move.group)) and move.replica < group.replicas and _is_movable(group)
    )
    return replace(request, stack=stack, deleted=False, moves=tuple(moves))


def removed(request: Request) -> Request:
    return replace(request, stack=Stack(request.stack.name), deleted=True, moves=())


def scaled(request: Request, replicas: Mapping[str, int]) -> Request:
    counts: dict[str, tuple[str, int]] = {}
    for service, count in replicas.items():
        group = group_of(request.stack, service)
        if group.everywhere:
            raise InputError(f"{service} is global: it runs once on each node, and cannot be scaled")
        other, agreed = counts.setdefault(group.name, (service, count))
        if agreed != count:
            raise InputError(f"{other} and {service} share a group, so they need the same number of replicas")
    groups = (replace(g, replicas=counts[g.name][1]) if g.name in counts else g for g in request.stack.groups)
    return redeployed(request, replace(request.stack, groups=tuple(groups)))


def moved(request: Request, group: str, replica: int, move: Move | None) -> Request:
    others = (other for other in request.moves if (other.group, other.replica) != (group, replica))
    return replace(request, moves=(*others, *filter(None, [move])))


def only_zone(stack: Stack) -> str:
    """The one that every group is constrained to, if there is one."""
    zones = {
        next((c.canonical for c in group.constraints if c.key == "node.zone" and not c.negated), "")
        for group in stack.groups
    }
    return zones.pop() if len(zones) == 1 else ""


def group_of(stack: Stack, service: str) -> Group:
    if group := stack.group_of(service):
        return group
    known = (known.name for group in stack.groups for known in group.services)
    raise NotFoundError(f"{stack.name} has no service {service[:80]!r}{suggestion(service, known)}")


def _is_movable(group: Group) -> bool:
    return not group.everywhere and not group.claims
