"""The next version of a stack's request, from the last one. Nothing here does I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from fogorch.core.errors import InputError, NotFoundError
from fogorch.core.names import suggestion
from fogorch.core.requests import Move, Request
from fogorch.core.rollouts import GroupUpdate
from fogorch.core.stack import Group, Service, Stack


def redeployed(request: Request, stack: Stack) -> Request:
    """A move is remembered while its slot lasts, or a copy that it sent away could come back and stay."""
    moves = (
        move
        for move in request.moves
        if (group := stack.group(move.group)) and move.replica < group.replicas and _is_movable(group)
    )
    return replace(request, stack=stack, deleted=False, moves=tuple(moves))


def with_generations(stack: Stack, running: Stack, restarted: Collection[str] = ()) -> Stack:
    """Keeps the count of each service's restarts, so that only those in `restarted` start anew."""
    counts = {name: service.generation + (name in restarted) for name, service in running.services.items()}
    if all(service.generation == counts.get(name, 0) for name, service in stack.services.items()):
        return stack

    def counted(service: Service) -> Service:
        return replace(service, generation=counts.get(service.name, 0))

    return replace(
        stack, groups=tuple(replace(g, services=tuple(map(counted, g.services))) for g in stack.groups)
    )


def earlier_shapes(
    stack: Stack, last: Request, updates: Sequence[GroupUpdate], broken: Collection[str]
) -> Iterator[Group]:
    """What each changed group goes back to if its update fails: the last shape that was seen to work.

    There is none if a changed service is `broken`, for a job, or where a service has changed groups.
    """
    unfinished = {update.group for update in updates if not update.is_over}
    for group in stack.groups:
        earlier = last.earlier_of(group.name) if group.name in unfinished else last.stack.group(group.name)
        if not earlier or earlier.everywhere != group.everywhere or all(s.is_job for s in group.services):
            continue
        is_repair = not group.changed_since(earlier).isdisjoint(broken)
        if group.name not in unfinished and (earlier.revision == group.revision or is_repair):
            continue
        old, new = ({service.name for service in each.services} for each in (earlier, group))
        if not any(map(stack.group_of, old - new)) and not any(map(last.stack.group_of, new - old)):
            yield replace(earlier, replicas=group.replicas)


def removed(request: Request) -> Request:
    return replace(request, stack=Stack(request.stack.name), deleted=True, moves=(), earlier=())


def restarted(request: Request, services: Sequence[str]) -> Request:
    for service in services:
        group_of(request.stack, service)
    names = services or [name for name, service in request.stack.services.items() if not service.is_job]
    return redeployed(request, with_generations(request.stack, request.stack, names))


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
