"""Which running copies have a reason to be elsewhere, and which bids are clearly better. It does no I/O.

Load is never a reason, since it comes and goes. Each reason is a rule of placement that a copy falls short
of, and a move for one reason never worsens what a more pressing one is about. So moves come to an end.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fogorch.learning.plugins import Plugin
from fogorch.records.assignments import ZoneBid
from fogorch.records.bids import Score
from fogorch.records.node_view import NodeView
from fogorch.records.taints import AUTOMATIC
from fogorch.records.tasks import Destination, MoveReason
from fogorch.spec.stack import Group, Stack
from node_agent.scheduler import scoring
from node_agent.scheduler.copies import Copy, is_leaving, is_too_far
from node_agent.scheduler.cross_zone import NEGLIGIBLE_MS, band
from node_agent.scheduler.planners.base import Planner
from node_agent.zones import summary

_MARGIN = 0.1
_PASSING = ("idle", "image")
"""The terms of a score that say nothing about where work is better off for good."""


class Misplaced(NamedTuple):
    """A copy with its reasons, the most pressing first. `origins` are the zones that it would return to."""

    copy: Copy
    reasons: tuple[MoveReason, ...]
    origins: tuple[str, ...] = ()


class _Offer(NamedTuple):
    zone: str
    node: str
    score: Score


def find_misplaced(planner: Planner) -> list[Misplaced]:
    """Goes by this node's own records alone. Copies that are being moved already are listed too."""
    group, found = planner.group, []
    if not planner.is_auctioned:
        return []
    nodes = planner.suitable_nodes(planner.instance.tasks)
    if any(view.copies > 1 or scoring.tier(view) for view in nodes.values()):
        nodes = planner.suitable_nodes()
    fewest = min((view.copies for view in nodes.values()), default=0)
    best_tier = max(map(scoring.tier, nodes.values()), default=0)
    is_crowded = group.spreads and any(is_emptier(planner, zone) for zone in _suitable_zones(planner))
    for copy in planner.copies_present():
        task, view = copy.task, nodes.get(copy.node)
        if task.shed and task.destination and not task.stopping:
            found.append(Misplaced(copy, (task.destination.reason,)))
        if not view or task.stopping or task.is_finished or is_leaving(task, planner.instance.request):
            continue
        if task.replica >= planner.replicas or not planner.has(task.replica):
            continue
        assigned = planner.instance.slot_assignment(group, task.replica)
        origins = tuple(zone for zone in assigned.origins if _may_suit(planner, zone))
        applies = {
            MoveReason.LATENCY: is_too_far(task, group),
            MoveReason.RETURN: origins and planner.is_assigned_to_zones,
            MoveReason.NEARER: group.near and task.round_trip_ms > NEGLIGIBLE_MS,
            MoveReason.ZONE_SPREAD: is_crowded,
            MoveReason.LOWER_TIER: not group.near and scoring.tier(view) < best_tier,
            MoveReason.NODE_SPREAD: view.copies > fewest + 1,
        }
        if reasons := tuple(reason for reason in MoveReason if applies[reason]):
            found.append(Misplaced(copy, reasons, origins))
    return found


def obstacle(planner: Planner, misplaced: Misplaced) -> str:
    """Says why the copy has to stay, whatever the bids."""
    instance, group, task = planner.instance, planner.group, misplaced.copy.task
    is_pressing, move = (
        MoveReason.LATENCY in misplaced.reasons,
        instance.request.move_of(group.name, task.replica),
    )
    if group.claims or group.has_data or task.keeps_data:
        return "it has data, which only `fogorch move` moves"
    if not planner.is_drained:
        return "it is a job, and is left to finish"
    if group.is_fenced and not is_pressing:
        return "it is fenced, so a move would interrupt it"
    if move and task.attempt == move.attempt:
        return "a user has moved it there"
    if task.revision != group.revision or instance.update_of(group.name).is_moving:
        return "it is being updated"
    if not (task.is_healthy or is_pressing):
        return "it is not healthy"
    return check_companions(instance.stack, group)


def check_companions(stack: Stack, group: Group) -> str:
    """Says which other group would be stranded if this one moved, for whatever reason."""
    for other in _companions(stack, group):
        is_followed = any(other.name in each.beside for each in stack.groups)
        if other.claims or other.has_data or other.is_fenced or is_followed:
            return f"{other.name} has to run beside it, and cannot follow"
    return ""


def with_companions(planner: Planner) -> Group:
    """The group as one that also needs the room, and has the constraints, of those that would follow it."""
    groups = (planner.group, *_companions(planner.instance.stack, planner.group))
    if len(groups) == 1:
        return planner.group
    return replace(
        planner.group,
        services=tuple(service for group in groups for service in group.services),
        constraints=tuple(constraint for group in groups for constraint in group.constraints),
        volumes=tuple(volume for group in groups for volume in group.volumes),
    )


def is_emptier(planner: Planner, zone: str) -> bool:
    """Whether spread work would be more even if a copy went from this zone to that one."""
    copies = _copies_by_zone(planner)
    return copies[zone] < copies[planner.instance.all.zone] - 1


def may_change_zone(planner: Planner) -> bool:
    fixed = (*summary.NAMES, "node.zone")
    is_fixed = any(each.key in fixed and not each.negated for each in planner.group.constraints)
    return planner.is_assigned_to_zones and planner.may_leave_zone and not is_fixed


def choose(
    planner: Planner, misplaced: Sequence[Misplaced], bids: Sequence[ZoneBid], plugin: Plugin
) -> dict[int, Destination]:
    """Returns where each replica should go. Each move is judged as if those before it had been made."""
    return dict(_Choice(planner, bids, plugin).moves(misplaced))


@dataclass(eq=False)
class _Choice:
    _planner: Planner
    _bids: Sequence[ZoneBid]
    _plugin: Plugin

    def __post_init__(self) -> None:
        self._group, self._here = self._planner.group, self._planner.instance.all.zone
        self._nodes, self._zones = self._planner.suitable_nodes(), _copies_by_zone(self._planner)
        self._scores = {(zone.zone, bid.node): list(bid.scores) for zone in self._bids for bid in zone.bids}

    def moves(self, misplaced: Sequence[Misplaced]) -> Iterator[tuple[int, Destination]]:
        left = list(misplaced)
        for reason in MoveReason:
            queue = [each for each in left if reason in each.reasons]
            while queue:
                # The most crowded node gives first, and of its copies the newest.
                each = max(queue, key=lambda m: (self._nodes[m.copy.node].copies, m.copy.task.attempt))
                queue.remove(each)
                if reason is MoveReason.ZONE_SPREAD:
                    self._let_fuller_zones_go_first()
                if better := [offer for offer in self._offers() if self._is_better(reason, each, offer)]:
                    best = max(better, key=lambda offer: self._preference(reason, each, offer))
                    self._note_move(self._here, best)
                    self._add_copies(each.copy.node, -1)
                    left.remove(each)
                    yield each.copy.task.replica, Destination(best.zone, best.node, reason)

    def _offers(self) -> Iterator[_Offer]:
        return (_Offer(*place, scores[0]) for place, scores in self._scores.items() if scores)

    def _note_move(self, source: str, offer: _Offer) -> None:
        del self._scores[offer.zone, offer.node][0]
        self._zones.update({source: -1})
        self._zones.update({offer.zone: 1})
        self._add_copies(offer.node, 1)

    def _add_copies(self, node: str, count: int) -> None:
        if view := self._nodes.get(node):
            self._nodes[node] = replace(view, copies=view.copies + count)

    def _let_fuller_zones_go_first(self) -> None:
        """Each zone plans its own moves, so two would otherwise fill the same gap."""
        zones = self._zones
        while (fullest := max(sorted(zones), key=zones.__getitem__)) != self._here:
            emptiest = min(self._offers(), key=lambda offer: zones[offer.zone], default=None)
            if not emptiest or zones[emptiest.zone] >= zones[fullest] - 1:
                return
            self._note_move(fullest, emptiest)

    def _is_better(self, reason: MoveReason, misplaced: Misplaced, offer: _Offer) -> bool:
        (node, task), score, group = misplaced.copy, offer.score, self._group
        if offer.node == node:
            return False
        if reason is MoveReason.LATENCY:
            return True  # No node over the bound bids.
        trip_ms, is_local = scoring.round_trip_ms(score), offer.zone == self._here
        spare = self._zones[self._here] - self._zones[offer.zone]
        if group.spreads and not is_local and spare < (2 if reason is MoveReason.ZONE_SPREAD else 1):
            return False
        if reason is MoveReason.RETURN:
            is_as_near = band(trip_ms) <= band(task.round_trip_ms)
            return offer.zone in misplaced.origins and is_as_near and {*score.taints} <= {*AUTOMATIC}
        if score.taints:
            return False
        if reason is MoveReason.NEARER:
            return 2 * trip_ms <= task.round_trip_ms
        if reason is MoveReason.ZONE_SPREAD:
            return not is_local
        own = scoring.score(self._own_view(misplaced), group, self._plugin)
        term = "tier" if reason is MoveReason.LOWER_TIER else "spread"
        gains = score.terms.get(term, 0) > own.terms.get(term, 0)
        return is_local and gains and _lasting(score) > _lasting(own) + _MARGIN

    def _own_view(self, misplaced: Misplaced) -> NodeView:
        node, task = misplaced.copy
        trip_ms = task.round_trip_ms if self._group.near else None
        return replace(
            self._nodes[node], round_trip_ms=trip_ms, paths_present=float(bool(self._group.host_paths))
        )

    def _preference(self, reason: MoveReason, misplaced: Misplaced, offer: _Offer) -> tuple[object, ...]:
        origin = -misplaced.origins.index(offer.zone) if reason is MoveReason.RETURN else 0
        spread = (offer.zone == self._here) - self._zones[offer.zone] if self._group.spreads else 0
        return origin, spread, offer.score.rank, offer.node


def _lasting(score: Score) -> float:
    return sum(value for term, value in score.terms.items() if term not in _PASSING)


def _companions(stack: Stack, group: Group) -> list[Group]:
    return [other for other in stack.groups if group.name in other.beside and not other.everywhere]


def _copies_by_zone(planner: Planner) -> Counter[str]:
    return Counter(map(planner.zone_of, range(planner.replicas if planner.group.spreads else 0)))


def _suitable_zones(planner: Planner) -> Iterator[str]:
    return (
        zone
        for zone in planner.instance.all.other_zones
        if may_change_zone(planner) and _may_suit(planner, zone)
    )


def _may_suit(planner: Planner, zone: str) -> bool:
    """A node knows only a few other zones well."""
    record = planner.instance.all.other_zones.get(zone)
    return may_change_zone(planner) and (not record or summary.may_suit(record, planner.group))
