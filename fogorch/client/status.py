"""How a stack stands in each zone that runs it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import groupby

from fogorch.client.waiting import count_wanted
from fogorch.records.rollouts import Direction, FailedCopy
from fogorch.records.tasks import SOUND, State
from fogorch.rpc.reports import SilentZone, TaskInfo, TaskReport


class Health(StrEnum):
    HEALTHY = auto()
    """All of its replicas are well, in whichever version."""
    DEGRADED = auto()
    DOWN = auto()
    OFFLINE = auto()
    """It does not answer. Its containers may well be running."""


@dataclass(frozen=True, slots=True)
class ZoneInfo:
    """`version` is the oldest that runs there, or 0 if that is not known.

    `ready` of the `wanted` replicas are well. `last_seen` is in Unix seconds, and None if that is not known.
    `detail` says why the zone is behind or unwell.
    """

    zone: str
    version: int
    health: Health
    ready: int
    wanted: int
    last_seen: float | None
    detail: str = ""


@dataclass(frozen=True, slots=True)
class StackStatus:
    """`version` is the newest. `updates` says what has become of it, and `failures` where it has failed."""

    stack: str
    version: int
    zones: tuple[ZoneInfo, ...]
    updates: tuple[str, ...] = ()
    failures: tuple[FailedCopy, ...] = ()


def summarize(stack: str, report: TaskReport, now: float) -> StackStatus:
    silent = {each.zone: each for each in report.silent}
    by_zone = groupby(sorted(report.tasks, key=lambda task: task.zone), key=lambda task: task.zone)
    zones = (_zone(zone, list(tasks), silent.get(zone), report.version, now) for zone, tasks in by_zone)
    notable = (u for u in report.updates if u.direction is not Direction.FORWARD or not u.is_over)
    updates = tuple(f"{update.group} {update}" for update in notable)
    return StackStatus(stack, report.version, tuple(zones), updates, report.failures)


def _zone(
    zone: str, tasks: Sequence[TaskInfo], silent: SilentZone | None, newest: int, now: float
) -> ZoneInfo:
    if silent:
        return ZoneInfo(zone, silent.version, Health.OFFLINE, 0, len(tasks), silent.seen_at or None)
    live = [task for task in tasks if task.state not in (State.WAITING, State.STOPPING)]
    wanted = count_wanted(tasks)
    ready = min(wanted, sum(task.state in SOUND for task in live))
    health = Health.HEALTHY if ready == wanted else Health.DEGRADED if ready else Health.DOWN
    version = min((task.version for task in live), default=0)
    return ZoneInfo(zone, version, health, ready, wanted, now, _detail(tasks, newest))


def _detail(tasks: Iterable[TaskInfo], newest: int) -> str:
    """Tells of one replica: one that is unwell, or else one that is behind."""
    notable = [task for task in tasks if task.state not in SOUND or not task.current or task.is_on_trial]
    task = min(notable, key=lambda t: (not t.detail, t.state in SOUND, not t.awaits_deploy), default=None)
    if not task:
        return ""
    if task.state not in SOUND:
        plain = str(task.state)
    else:
        plain = f"version {newest} {'is being monitored' if task.current else 'waits for its turn'}"
    return f"{task.service}/{task.replica}{f' on {task.node}' if task.node else ''}: {task.detail or plain}"
