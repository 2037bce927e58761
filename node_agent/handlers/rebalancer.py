"""A stack's steward moves work to where it is clearly better off, once that has been so for long enough.

Only groups with a reason to be elsewhere are checked, so a fleet in which all is in place sends nothing.
What the steward has seen is kept in memory. A new steward starts to wait anew, which is safe.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fogorch.records.tasks import Destination, MoveReason, Slot, Task
from node_agent.clock import Wakeup, sleep
from node_agent.handlers.cool_downs import CoolDowns
from node_agent.handlers.move_planning import MovePlanner, Plan
from node_agent.handlers.round_trips import BOUNDED_EVERY
from node_agent.routines import Routines
from node_agent.scheduler import rebalancing
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.rebalancing import Misplaced
from node_agent.scheduler.steward import Steward
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances

_MINUTE_S, _HOUR_S, _DAY_S, _WEEK_S = 60, 3600, 86400, 7 * 86400
_STEADY_S = 15 * _MINUTE_S
_LONGEST_PAUSE_S = 20 * _MINUTE_S
_SEARCH_EVERY_S = 30 * _MINUTE_S


def patience_s(*, has_zone_changed: bool, has_left_before: bool) -> float:
    """How long a better place must have been there, without a break.

    Room that no work has left, on a node that has been there all along, is only a lull until a whole week
    shows otherwise. A place that the work has just had to leave may well fail it again.
    """
    return _WEEK_S if not has_zone_changed else _DAY_S if has_left_before else _STEADY_S


@dataclass(slots=True)
class _Watch:
    """One group. Copies are known by replica and attempt."""

    reasons: dict[tuple[int, int], tuple[MoveReason, ...]] = field(default_factory=dict)
    is_news: bool = False
    """Whether a reason has come up under this steward's eyes, and it has yet to ask for bids."""
    since: float = 0.0
    due_at: float = 0.0
    searched_at: float = -math.inf
    layouts: dict[str, tuple[int, float]] = field(default_factory=dict)
    """By zone, with the last time that it changed or gained room."""
    prospects: dict[tuple[int, int], tuple[str, float]] = field(default_factory=dict)
    """The better zone, and since when it has had a place."""
    relapsed: set[tuple[int, int, str]] = field(default_factory=set)
    """With a zone that the slot was moved to, only to be out of place again within a day."""
    tried: set[tuple[int, int]] = field(default_factory=set)


@dataclass(eq=False, repr=False)
class Rebalancer:
    _retry_s: float
    _now: Callable[[], float]
    _routines: Routines
    _events: EventLog
    _instances: Instances
    _planners: Planners
    _steward: Steward
    _moves: MovePlanner
    _cool_downs: CoolDowns

    def __post_init__(self) -> None:
        self._marked: dict[str, None] = {}
        self._watches: dict[tuple[str, str], _Watch] = {}
        self._changed: Wakeup | None = None
        self._led_since: dict[str, float] = {}

    def review(self, stack: str) -> None:
        self._marked[stack] = None
        if self._changed:
            self._changed.set()
        else:
            changed = self._changed = Wakeup()
            self._routines.keep(lambda: self._run(changed))

    async def _run(self, changed: Wakeup) -> None:
        while self._marked or self._watches:
            if self._marked:
                await sleep(_MINUTE_S / 4)  # Changes come in bursts.
            marked, self._marked = self._marked, {}
            changed.clear()
            for stack in marked:
                self._led_since.setdefault(stack, self._now())
                for group in self._instances[stack].stack.groups if stack in self._instances else ():
                    self._look(stack, group.name)
            self._led_since = {stack: at for stack, at in self._led_since.items() if self._leads(stack)}
            for key in [key for key, watch in self._watches.items() if watch.due_at <= self._now()]:
                if found := self._look(*key):
                    await self._check(self._watches[key], *found)
            if self._watches and not self._marked:
                await changed.wait(until=min(watch.due_at for watch in self._watches.values()))
        self._changed = None

    def _leads(self, stack: str) -> bool:
        instance = self._instances.get(stack)
        return bool(instance and not instance.request.deleted and self._steward.is_in_charge(stack))

    def _look(self, stack: str, name: str) -> tuple[Planner, list[Misplaced]] | None:
        """Keeps a watch on the group for as long as it has copies that may move, and returns those."""
        instance = self._instances.get(stack) if self._leads(stack) else None
        planner = (
            self._planners.of(instance, group) if instance and (group := instance.stack.group(name)) else None
        )
        found = rebalancing.find_misplaced(planner) if planner else ()
        movable = [each for each in found if planner and not rebalancing.obstacle(planner, each)]
        if not (planner and movable):
            self._watches.pop((stack, name), None)
            return None
        watch = self._watches.setdefault((stack, name), _Watch())
        reasons = {_id(each.copy.task): each.reasons for each in movable}
        if reasons.items() - watch.reasons.items():
            watch.since, watch.searched_at = self._now(), -math.inf
            watch.due_at = min(watch.due_at, self._now() + _MINUTE_S)
            watch.is_news = self._now() - self._led_since.get(stack, math.inf) > 2 * _MINUTE_S
        watch.reasons = reasons
        return planner, [each for each in movable if not each.copy.task.shed]

    async def _check(self, watch: _Watch, planner: Planner, movable: Sequence[Misplaced]) -> None:
        age_s = self._now() - watch.since
        watch.due_at = self._now() + min(max(_MINUTE_S, age_s), _LONGEST_PAUSE_S)
        is_pressing = any(MoveReason.LATENCY in each.reasons for each in movable) and not watch.prospects
        searches = is_pressing or self._now() - watch.searched_at >= _SEARCH_EVERY_S
        watch.searched_at = self._now() if searches else watch.searched_at
        known = [zone for zone, _ in watch.prospects.values()]
        plan = await self._moves.plan(planner, movable, known, searches=searches)
        self._note(watch, plan, movable)
        for copy in (each.copy for each in movable if each.copy.task.replica in plan.destinations):
            task, to = copy.task, plan.destinations[copy.task.replica]
            left_s = watch.prospects[_id(task)][1] + self._patience_s(watch, task, to) - self._now()
            if left_s > 0:
                if left_s <= _STEADY_S:
                    watch.due_at = min(watch.due_at, self._now() + _MINUTE_S)
            elif obstacle := await self._moves.start(planner, copy, to, is_by_user=False):
                if _id(task) not in watch.tried:
                    self._events.record("held-back", f"{task.slot} does not move yet: {obstacle}", task.stack)
                watch.tried.add(_id(task))
            elif to.reason is not MoveReason.LATENCY:
                watch.tried.add(_id(task))
                self._cool_downs.take(_moved(task.slot, to.zone), _DAY_S)

    def _note(self, watch: _Watch, plan: Plan, movable: Sequence[Misplaced]) -> None:
        now, before, watch.prospects = self._now(), watch.prospects, {}
        # What a zone offers when a reason comes up is news, but not what it comes to offer a little later.
        at_first_sight = now - _HOUR_S if watch.is_news else -math.inf
        for bid in plan.bids:
            layout, changed_at = watch.layouts.get(bid.zone, (bid.layout, at_first_sight))
            changed_at = changed_at if layout == bid.layout else now
            if bid.opened_ago_s is not None:
                changed_at = max(changed_at, now - bid.opened_ago_s)
            watch.layouts[bid.zone] = (bid.layout, changed_at)
        watch.is_news = False
        for each in movable:
            task, key = each.copy.task, _id(each.copy.task)
            if to := plan.destinations.get(task.replica):
                watch.prospects[key] = (
                    before[key] if key in before and before[key][0] == to.zone else (to.zone, now)
                )
            for zone in (self._instances.zone, *each.origins, *([to.zone] if to else ())):
                if key not in watch.tried and self._cool_downs.holds(_moved(task.slot, zone)):
                    watch.relapsed.add((*key, zone))
        watch.tried &= watch.reasons.keys()
        watch.relapsed = {each for each in watch.relapsed if each[:2] in watch.reasons}

    def _patience_s(self, watch: _Watch, task: Task, to: Destination) -> float:
        if to.reason is MoveReason.LATENCY:
            return 1.5 * BOUNDED_EVERY * self._retry_s  # So that its host has measured twice.
        (_, since), (_, changed_at) = watch.prospects[_id(task)], watch.layouts[to.zone]
        return patience_s(
            has_zone_changed=changed_at >= since - _HOUR_S,
            has_left_before=task.moves > 0 or (*_id(task), to.zone) in watch.relapsed,
        )


def _id(task: Task) -> tuple[int, int]:
    return task.replica, task.attempt


def _moved(slot: Slot, zone: str) -> str:
    return f"rebalanced {slot} to {zone}"
