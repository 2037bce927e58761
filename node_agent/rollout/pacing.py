"""The rules of a rolling update: which copies may change next, and when it has failed. They do no I/O.

The first copies to change are canaries: no other follows until one has stayed healthy for the monitor period.
After that, a copy makes room for the next as soon as it is healthy. One whose node cannot get the image, or
has no room for the new spec, still runs its old container, so it holds nothing up. A failed pull counts
against the update only while no node has shown that the image can be had.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fogorch.records.assignments import PlacedTask
from fogorch.records.rollouts import Direction, GroupUpdate, copy_id
from fogorch.records.tasks import SOUND, ServiceStatus, UpdateHealth
from fogorch.spec.stack import Group, OnFailure, Pace


class _Trial(NamedTuple):
    """A copy in the wanted spec, with those of its services that the update has changed."""

    copy: PlacedTask
    services: list[ServiceStatus]

    @property
    def has_passed(self) -> bool:
        return all(status.update_health is UpdateHealth.PASSED for status in self.services)

    @property
    def is_ready(self) -> bool:
        return all(status.state in SOUND for status in self.services)

    def fault(self, *kinds: UpdateHealth) -> str:
        where = f"{self.copy.task.replica} on {self.copy.node}"
        faults = (status for status in self.services if status.update_health in kinds)
        return next((f"{s.service}/{where}: {s.detail or 'it keeps crashing'}" for s in faults), "")


def advance(
    update: GroupUpdate,
    group: Group,
    earlier: Group,
    pace: Pace,
    copies: Sequence[PlacedTask],
    *,
    is_rested: bool,
) -> tuple[GroupUpdate, bool]:
    """`group` is the wanted spec, and `earlier` the one that it replaces: on the way back, the failed one.

    Also returns whether any copy is changing, which begins the pause anew.
    """
    copies = [c for c in copies if not c.task.stopping and c.task.replica < max(1, group.replicas)]
    changed = group.changed_since(earlier)
    trials = [
        _Trial(copy, [status for status in copy.task.services if status.service in changed])
        for copy in copies
        if copy.task.revision == group.revision
    ]
    outdated = [copy for copy in copies if copy.task.revision != group.revision]

    def place(copy: PlacedTask) -> object:
        return copy.node if group.everywhere else copy.task.replica

    is_proven = update.direction is Direction.BACK or any(trial.has_passed for trial in trials)
    faults = (UpdateHealth.FAILED,) if is_proven else (UpdateHealth.FAILED, UpdateHealth.UNSUPPLIED)
    failures = {place(trial.copy): why for trial in trials if (why := trial.fault(*faults))}
    is_fatal = len(failures) > pace.max_failure_ratio * len({*map(place, copies)})
    if is_fatal and update.direction is Direction.FORWARD and pace.on_failure is not OnFailure.CONTINUE:
        direction = Direction.BACK if pace.on_failure is OnFailure.ROLLBACK else Direction.PAUSED
        return GroupUpdate(group.name, direction, reason=next(iter(failures.values()))), True

    open_trials = [
        trial
        for trial in trials
        if not (trial.has_passed or trial.fault(UpdateHealth.FAILED, UpdateHealth.UNSUPPLIED))
        and not (update.direction is Direction.BACK and trial.is_ready)
    ]
    refused = [copy for copy in outdated if copy.task.refused_revision == group.revision]
    is_moot = not outdated and (group.everywhere or not group.replicas)
    if outdated == refused and not open_trials and (trials or is_moot):
        return replace(update, is_over=True, cleared=()), False

    def id_of(copy: PlacedTask) -> str:
        return copy_id(copy.node, copy.task.replica)

    cleared = [copy for copy in outdated if id_of(copy) in update.cleared]
    busy = {place(copy) for copy in cleared if copy not in refused}
    busy |= {place(trial.copy) for trial in open_trials if not (is_proven and trial.is_ready)}
    replaced = {place(trial.copy) for trial in trials}
    waiting = [copy for copy in outdated if copy not in cleared and place(copy) not in replaced]
    waiting.sort(key=lambda copy: (copy.task.is_healthy, copy.task.replica, copy.node))
    if not pace.delay_s or (is_rested and not busy):
        cleared += waiting[: max(0, pace.parallelism - len(busy)) if pace.parallelism else None]
    if update.direction is Direction.BACK:  # There is nothing to lose where the failed version serves nobody.
        cleared += [copy for copy in waiting if not copy.task.is_healthy]
    is_changing = bool(busy) or len(cleared) > len(update.cleared)
    return replace(update, cleared=tuple(sorted({*map(id_of, cleared)}))), is_changing
