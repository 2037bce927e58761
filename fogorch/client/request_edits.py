"""Makes the next version of a stack's request from the last one. Nothing here does I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from fogorch.codec import wire
from fogorch.errors import InputError, NotFoundError
from fogorch.records.requests import FreshStart, Move, Request
from fogorch.records.rollouts import GroupUpdate, PastVersion
from fogorch.spec.names import suggestion
from fogorch.spec.stack import Group, Stack


def redeployed(request: Request, stack: Stack) -> Request:
    """A move is remembered while its slot lasts, or a copy that it sent away could come back and stay."""
    moves = (
        move
        for move in request.moves
        if (group := stack.group(move.group)) and move.replica < group.replicas and _is_movable(group)
    )
    starts = (start for start in request.fresh_starts if stack.group(start.group))
    return replace(request, stack=stack, deleted=False, moves=tuple(moves), fresh_starts=tuple(starts))


def with_generations(stack: Stack, running: Stack, restarted: Collection[str] = ()) -> Stack:
    """Keeps the count of each service's restarts, so that only those in `restarted` start anew.

    So do those that depend, with `restart: true`, on one that starts anew for whatever reason.
    """
    counts = {name: service.generation for name, service in running.services.items()}
    bumped = {*restarted, *_restarted_along(stack, running, restarted)}
    wanted = {name: counts[name] + (name in bumped) if name in counts else 0 for name in stack.services}
    if all(service.generation == wanted[name] for name, service in stack.services.items()):
        return stack
    return stack.with_services(lambda service: replace(service, generation=wanted[service.name]))


def _restarted_along(stack: Stack, running: Stack, restarted: Collection[str]) -> set[str]:
    def container_revision(spec: Stack, name: str) -> str:
        group = spec.group_of(name)
        return group.container_revision(replace(spec.services[name], generation=0)) if group else ""

    needs = [(name, d.service) for name, s in stack.services.items() for d in s.depends_on if d.restarts]
    anew = {
        *restarted,
        *(name for _, name in needs if container_revision(stack, name) != container_revision(running, name)),
    }
    along: set[str] = set()
    while more := {name for name, needed in needs if needed in anew or needed in along} - along:
        along |= more
    return along


def hurried(request: Request, groups: Collection[str]) -> Request:
    """What has yet to change of these groups does not wait for the window or for holds."""
    added_at = {name: at for name, at in request.added_at.items() if name not in groups}
    return replace(request, urgent=tuple(sorted({*request.urgent, *groups})), added_at=added_at)


def every_group(stack: Stack) -> list[str]:
    """The empty name stands for those that have been dropped."""
    return ["", *(group.name for group in stack.groups)]


def as_update(
    request: Request, last: Request, updates: Sequence[GroupUpdate], broken: Collection[str]
) -> Request:
    """Says how each group is to change. What was said of one that stays the same holds on, for late hosts."""
    stack = request.stack
    before, after = ({group.name: group.revision for group in each.groups} for each in (last.stack, stack))
    same = {name for name in after if after[name] == before.get(name)} | (
        {""} if before.keys() <= after.keys() else set()
    )
    earlier = tuple(earlier_specs(stack, last, updates, broken))
    unguarded = (before.keys() & after.keys()) - same - {group.name for group in earlier}
    added = after.keys() - before.keys() if before else set()
    added_at = {name: at for name, at in last.added_at.items() if name in after} | dict.fromkeys(
        added, request.made_at
    )
    return replace(
        request,
        earlier=earlier,
        unpaced=tuple(sorted(unguarded | (same & {*last.unpaced}))),
        urgent=tuple(sorted(same & {*last.urgent})),
        added_at=added_at if stack.window else {},
    )


def archived(request: Request, past: PastVersion) -> tuple[Request, PastVersion]:
    """Numbers the version that `request` replaces, if that was more than a restart or a scaling."""
    stack = past.stack.with_services(lambda service: replace(service, generation=0))
    groups = tuple(replace(group, replicas=0) for group in stack.groups)
    digest = wire.digest(Stack(stack.name, groups, stack.window))
    if digest == request.kept_digest:
        return request, past
    ordinal = request.kept_specs + 1
    return replace(request, kept_specs=ordinal, kept_digest=digest), replace(past, ordinal=ordinal)


def earlier_specs(
    stack: Stack, last: Request, updates: Sequence[GroupUpdate], broken: Collection[str]
) -> Iterator[Group]:
    """What each changed group goes back to if its update fails: the last spec that was seen to work.

    There is none if a changed service is `broken`, for a job, where a service has changed groups, or
    where groups swap ports or containers' names.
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
        is_regrouped = any(map(stack.group_of, old - new)) or any(map(last.stack.group_of, new - old))
        if not is_regrouped and not _swaps(group, earlier, stack, last.stack):
            yield replace(earlier, replicas=group.replicas)


def _swaps(group: Group, earlier: Group, stack: Stack, last: Stack) -> bool:
    """Whether it both gives a port or a name up to another group, and takes one over."""
    others = [other for other in stack.groups if other.name != group.name and not group.clashes_with(other)]
    had = filter(None, (last.group(other.name) for other in others))
    return any(map(earlier.clashes_with, others)) and any(map(group.clashes_with, had))


def removed(request: Request) -> Request:
    return replace(request, stack=Stack(request.stack.name), deleted=True, moves=(), earlier=())


def restarted(request: Request, services: Sequence[str]) -> Request:
    for service in services:
        group_of(request.stack, service)
    names = services or [name for name, service in request.stack.services.items() if not service.is_job]
    return redeployed(request, with_generations(request.stack, request.stack, names))


def scaled(stack: Stack, replicas: Mapping[str, int]) -> Stack:
    counts: dict[str, tuple[str, int]] = {}
    for service, count in replicas.items():
        group = group_of(stack, service)
        if group.everywhere:
            raise InputError(f"{service} is global: it runs once on each node, and cannot be scaled")
        other, agreed = counts.setdefault(group.name, (service, count))
        if agreed != count:
            raise InputError(f"{other} and {service} share a group, so they need the same number of replicas")
    groups = (replace(g, replicas=counts[g.name][1]) if g.name in counts else g for g in stack.groups)
    return replace(stack, groups=tuple(groups))


def moved(request: Request, group: str, replica: int, move: Move | None) -> Request:
    others = (other for other in request.moves if (other.group, other.replica) != (group, replica))
    return replace(request, moves=(*others, *filter(None, [move])))


def started_afresh(request: Request, group: str, node: str) -> Request:
    others = (other for other in request.fresh_starts if (other.group, other.node) != (group, node))
    return replace(request, fresh_starts=(*others, FreshStart(group, node, request.counter + 1)))


def only_zone(stack: Stack) -> str:
    """The zone that every group is constrained to, if there is one."""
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
