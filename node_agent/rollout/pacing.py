"""The rules of a rolling update: what the hosts' verdicts add up to, and whose turn it is. They do no I/O.

The first copies to change are canaries: no other follows until one has stayed healthy for the monitor period.
After that, a copy makes room for the next as soon as it is healthy. Only a host that asks is given a turn, so
one that lacks the image or the room, or waits for a window or a hold, keeps no other waiting.

Copies that come after the update is over keep to the same pace, with a canary in each zone.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fogorch.records.requests import Request
from fogorch.records.rollouts import Direction, FailedCopy, GroupUpdate, Turn
from fogorch.records.tasks import PendingUpdate, Task, UpdateHealth, UpdateStage
from fogorch.spec.stack import Group, OnFailure, Pace


class Hosted(NamedTuple):
    zone: str
    node: str
    task: Task


class Reach(NamedTuple):
    """How much of the fleet a steward hears."""

    has_asked_all: bool = True
    """Each zone has answered, or has been silent for long enough to be done without."""
    has_own_zone: bool = True
    """At least half of the nodes of its own zone."""
    has_other_zones: bool = True
    """More than half of the stack's zones."""


@dataclass(frozen=True)
class GroupRollout:
    """One group's update as its steward sees it. `group` is the wanted spec, and `given` are recent turns.

    One that `is_overdue` has waited long enough for the hosts that do not ask for a turn. They will be late.
    """

    request: Request
    group: Group
    update: GroupUpdate
    pace: Pace
    hosted: Iterable[Hosted]
    given: Collection[Turn] = ()
    is_overdue: bool = False

    def decide(self, reach: Reach) -> GroupUpdate:
        update = self.update
        if update.is_provisional and reach.has_own_zone:
            return replace(update, is_over=False, is_provisional=False)
        if not update.is_moving:
            return update
        if update.direction is Direction.BACK:
            return replace(update, is_over=reach.has_asked_all and self._is_finished)
        update = replace(update, is_fetched=update.is_fetched or any(map(self._has_fetched, self._copies)))
        witnesses = len({copy.node for copy in self._copies})
        is_fatal = len(self._failures) > self.pace.max_failure_ratio * len({*map(self._place, self._copies)})
        if is_fatal and self.pace.on_failure is not OnFailure.CONTINUE:
            return self._stopped(replace(update, witnesses=witnesses), next(iter(self._failures.values())))
        if not update.is_fetched and all(reach) and (failure := self._failed_fetch):
            return update if self.pace.on_failure is OnFailure.CONTINUE else self._stopped(update, failure)
        is_tried = self._failures or any(copy.task.has_passed for copy in self._current)
        if not (reach.has_asked_all and self._is_finished and (is_tried or not self.group.replicas)):
            return update
        if reach.has_own_zone:
            return replace(update, is_over=True, witnesses=witnesses)
        return replace(update, is_over=True, is_provisional=True)

    @cached_property
    def busy(self) -> dict[object, Hosted]:
        """The copies that keep others from their turns, by their places."""
        return {self._place(copy): copy for copy in self._copies if self._is_busy(copy)}

    @property
    def changed(self) -> set[tuple[str, int]]:
        return {(copy.node, copy.task.replica) for copy in self._current if copy.task.on_trial}

    def next_turns(self, silent: Collection[str], missed: Collection[Turn]) -> list[tuple[str, Turn]]:
        """Returns as many as `parallelism` allows now, each with its zone. Those once `missed` come last."""
        if self.update.direction is Direction.PAUSED:
            return []
        filled = {*self.busy, *map(self._place, self._current)}
        outdated = [copy for copy in self._outdated if self._place(copy) not in filled]
        outdated = [c for c in outdated if c.zone not in silent and not self._is_spared(c)]
        asking = {turn: copy for copy in outdated if (turn := self.turn_of(copy))}
        sick = (copy for copy in outdated if not (copy.task.is_healthy or copy.task.is_inert))
        if not self.group.everywhere and any(map(self._is_fetching, sick)):
            # The healthy replicas carry the load of the sick one, so that goes first.
            asking = {turn: copy for turn, copy in asking.items() if not copy.task.is_healthy}
        queue = sorted(asking, key=lambda t: (t in missed, asking[t].task.is_healthy, t.replica, t.node))
        count = max(0, self.pace.parallelism - len(self.busy)) if self.pace.parallelism else None
        return [(asking[turn].zone, turn) for turn in queue[:count]]

    def turn_of(self, copy: Hosted) -> Turn | None:
        """The turn that its host asks for."""
        pending = self._pending(copy)
        is_asking = pending and pending.stage is UpdateStage.READY
        return Turn(*copy.task.slot, copy.node, pending.ticket) if pending and is_asking else None

    @cached_property
    def _copies(self) -> list[Hosted]:
        name, count = self.group.name, max(1, self.group.replicas)
        return [
            c for c in self.hosted if c.task.group == name and c.task.replica < count and not c.task.stopping
        ]

    @cached_property
    def _current(self) -> list[Hosted]:
        return [copy for copy in self._copies if copy.task.revision == self.group.revision]

    @cached_property
    def _outdated(self) -> list[Hosted]:
        """Those in whose places the wanted spec has yet to be tried."""
        others = (copy for copy in self._copies if copy.task.revision != self.group.revision)
        return [copy for copy in others if self._place(copy) not in self._failures]

    @cached_property
    def _failures(self) -> dict[object, FailedCopy]:
        return {self._place(c): failure for c in self._copies if (failure := failed_copy(self.request, c))}

    @cached_property
    def _proven_zones(self) -> set[str]:
        return {copy.zone for copy in self._current if copy.task.has_passed}

    @cached_property
    def _stopped_zones(self) -> set[str]:
        """Once the update is over, a canary that fails stops only its own zone."""
        is_rolled_out = self.update.is_over and self.update.direction is Direction.FORWARD
        if not is_rolled_out or self.pace.on_failure is OnFailure.CONTINUE:
            return set()
        failed = {failure.zone for failure in self._failures.values()}
        return failed if self.pace.on_failure is OnFailure.PAUSE else failed - self._proven_zones

    @property
    def _is_finished(self) -> bool:
        """Whether every copy has changed or cannot, and each that has changed has shown how it fares."""
        is_back = self.update.direction is Direction.BACK
        unproven = (c for c in self._current if self._is_untried(c) and not (is_back and c.task.is_sound))
        awaited = (copy for copy in self._outdated if not self._is_stuck(copy))
        is_near = (not self.is_overdue or self.turn_of(copy) or self._is_busy(copy) for copy in awaited)
        return not any(is_near) and not any(unproven)

    @property
    def _failed_fetch(self) -> FailedCopy | None:
        """Why a host could not fetch the new spec, if no other is still trying."""
        if any(map(self._is_fetching, self._outdated)) or any(map(self._is_untried, self._current)):
            return None
        for copy in self._outdated:
            if (pending := self._pending(copy)) and pending.stage is UpdateStage.UNSUPPLIED:
                return _failed(copy, pending.service, pending.detail)
        statuses = ((copy, copy.task.verdict(UpdateHealth.UNSUPPLIED)) for copy in self._current)
        return next(
            (_failed(copy, status.service, status.detail) for copy, status in statuses if status), None
        )

    def _stopped(self, update: GroupUpdate, culprit: FailedCopy) -> GroupUpdate:
        direction = Direction.BACK if self.pace.on_failure is OnFailure.ROLLBACK else Direction.PAUSED
        return replace(update, direction=direction, reason=str(culprit), culprit=culprit)

    def _place(self, copy: Hosted) -> object:
        return copy.node if self.group.everywhere else copy.task.replica

    def _pending(self, copy: Hosted) -> PendingUpdate | None:
        pending = copy.task.pending
        return pending if pending and pending.revision == self.group.revision else None

    def _is_fetching(self, copy: Hosted) -> bool:
        """A host that has not said anything yet is taken to be at it."""
        return not (pending := self._pending(copy)) or pending.stage is UpdateStage.FETCHING

    def _has_fetched(self, copy: Hosted) -> bool:
        if copy.task.revision == self.group.revision:
            return any(status.has_started for status in copy.task.trials)
        return bool((pending := self._pending(copy)) and pending.is_fetched)

    def _is_spared(self, copy: Hosted) -> bool:
        """One that is broken already has nothing to lose."""
        return copy.zone in self._stopped_zones and not any(each.is_broken for each in copy.task.services)

    def _is_stuck(self, copy: Hosted) -> bool:
        stage = pending.stage if (pending := self._pending(copy)) else None
        return stage is UpdateStage.UNSUPPLIED or copy.task.refused_revision == self.group.revision

    def _is_untried(self, copy: Hosted) -> bool:
        """Whether a verdict is to come. While an update is under way, every copy of its spec gets one."""
        task = copy.task
        has_verdict = task.has_passed or task.verdict(UpdateHealth.FAILED, UpdateHealth.UNSUPPLIED)
        return not (has_verdict or task.is_inert) and (bool(task.on_trial) or self.update.is_moving)

    def _is_busy(self, copy: Hosted) -> bool:
        if copy.task.revision != self.group.revision:
            is_due = copy.task.is_due(self.group.revision) and not (
                self._is_stuck(copy) or copy.task.is_inert
            )
            return (is_due or self.turn_of(copy) in self.given) and self._place(copy) not in self._failures
        is_proven = copy.zone in self._proven_zones if self.update.is_over else bool(self._proven_zones)
        is_back = self.update.direction is Direction.BACK and not self.update.is_over
        return self._is_untried(copy) and not ((is_proven or is_back) and copy.task.is_sound)


def failed_copy(request: Request, copy: Hosted) -> FailedCopy | None:
    """How the wanted spec has failed on that host, whether or not the host has gone back since."""
    failure = request.failure_of(copy.task)
    return _failed(copy, failure.service, failure.reason) if failure else None


def _failed(copy: Hosted, service: str, reason: str) -> FailedCopy:
    return FailedCopy(copy.task.group, service, copy.task.replica, copy.node, copy.zone, reason)
