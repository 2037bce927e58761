"""Which slots are filled, which copies are on their way out, and which copy of two stays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fogorch.records.assignments import SlotAssignment
from fogorch.records.bindings import Stage
from fogorch.records.members import Liveness
from fogorch.records.node_view import NodeView, facts_of
from fogorch.records.requests import Request
from fogorch.records.tasks import Slot, State, Task
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.membership.members import Membership
from node_agent.scheduler.instance import Instance
from node_agent.store.instances import Instances
from node_agent.store.zone_tasks import ZoneTasks


class Copy(NamedTuple):
    node: str
    task: Task


@dataclass(frozen=True, slots=True)
class Vacancy:
    slot: Slot
    attempt: int = 1
    is_refill: bool = False
    """Its last holder went silent, and may well be running it still."""
    only: str = ""
    avoid: frozenset[str] = frozenset()
    shed: Resources | None = None
    """Set if its holder only offers it, and will keep it otherwise."""
    moves: int = 0

    @property
    def terms(self) -> tuple[str, frozenset[str], Resources | None]:
        """Vacancies with the same terms share an auction."""
        return self.only, self.avoid, self.shed


def view_of(zone_tasks: ZoneTasks, membership: Membership, node: str, stack: str) -> NodeView:
    """As much as gossip tells, which is enough to say whether a global group belongs there."""
    member, published = membership.members[node], zone_tasks.lists.get(node)
    return NodeView(
        facts_of(member.record, member.identity),
        member.record.capacity,
        taints=published.record.taints if published else (),
        groups=frozenset(task.group for task in zone_tasks.of(stack).get(node, ()) if not task.stopping),
        accelerators=member.record.accelerators,
    )


def copies_by_replica(zone_tasks: ZoneTasks, stack: str, group: str) -> dict[int, list[Copy]]:
    found: dict[int, list[Copy]] = {}
    for node, tasks in sorted(zone_tasks.of(stack).items()):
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


def fills(copy: Copy, request: Request, group: Group, membership: Membership) -> bool:
    if copy.task.stopping or is_leaving(copy.task, request):
        return False
    has_run_its_course = copy.task.is_finished and copy.task.revision == group.revision
    return has_run_its_course or not _is_gone(copy, group, membership)


def _is_gone(copy: Copy, group: Group, membership: Membership) -> bool:
    """A fenced container does not outlive its agent for long, however politely that left."""
    state = membership.state_of(copy.node)
    if copy.task.keeps_data and group.is_tied_by_image_volumes:
        return False
    return state is Liveness.LOST or (state is Liveness.AWAY and group.is_fenced)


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


def vacancies(
    instances: Instances, zone_tasks: ZoneTasks, membership: Membership, request: Request, group: Group
) -> Iterator[Vacancy]:
    """The slots that need an auction. Global and bound slots never do: their nodes take them unasked."""
    if group.everywhere:
        return
    stack, instance = request.stack.name, Instance(instances, request)
    copies = copies_by_replica(zone_tasks, stack, group.name)
    for replica in range(group.replicas):
        slot, known = Slot(stack, group.name, replica), copies.get(replica, [])
        if group.claims:
            vacancy = _unbound(instances, request, slot, group, known)
        elif not instance.has(group, replica) or any(fills(c, request, group, membership) for c in known):
            vacancy = None
        else:
            vacancy = _unfilled(membership, request, group, slot, known, instance.slot_zone(group, replica))
        if vacancy:
            yield vacancy


def _unfilled(
    membership: Membership,
    request: Request,
    group: Group,
    slot: Slot,
    known: list[Copy],
    slot_zone: SlotAssignment,
) -> Vacancy:
    move = request.move_of(slot.group, slot.replica)
    attempt = max(
        [move.attempt if move else 1, slot_zone.attempt, *(copy.task.attempt + 1 for copy in known)]
    )
    held = [copy for copy in known if not copy.task.stopping]
    present = [copy for copy in held if not _is_gone(copy, group, membership)]
    # A move's target binds only while the old copy serves. After that, running anywhere beats not running.
    is_arriving = (
        move and slot_zone.former and (move.zone, move.attempt) == (slot_zone.zone, slot_zone.attempt)
    )
    only = move.node if move and (is_arriving or any(c.task.attempt < move.attempt for c in present)) else ""
    vacancy = Vacancy(
        slot, attempt, bool(held) and not present, only, frozenset(copy.node for copy in present)
    )
    offered = next(
        (copy.task for copy in present if copy.task.shed and not must_leave(copy.task, request)), None
    )
    return replace(vacancy, shed=offered.shed, moves=offered.moves + 1) if offered else vacancy


def _unbound(
    instances: Instances, request: Request, slot: Slot, group: Group, known: list[Copy]
) -> Vacancy | None:
    bindings = [entry.record for entry in instances.bindings_for(slot.stack, group.claims, slot.replica)]
    homes = [binding.node for binding in bindings if binding.stage is not Stage.RELEASED]
    if len(homes) == len(group.claims) or any(binding.is_disputed(request.purge) for binding in bindings):
        return None
    # New data joins what is bound already, or else stays with the copy that runs now, unless a user has
    # deleted that one's data.
    known = [] if any(binding.moves for binding in bindings) else known
    if origin := request.origin_of(slot.group, slot.replica):
        homes.append(origin.node)
    homes += [copy.node for copy in sorted(known, key=lambda c: c.task.attempt) if not copy.task.stopping]
    # `rm --volumes` leaves paths, and with them the older copies that a move has left.
    stale = (node for b in bindings if b.claim.startswith("path:") for node in b.older_copies)
    return Vacancy(slot, only=homes[0] if homes else "", avoid=frozenset(stale))
