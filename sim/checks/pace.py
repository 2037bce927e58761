"""An update changes no more healthy replicas at once than its `parallelism`, and keeps its `delay`.

Each side of a partition paces the replicas that it can see, so a replica that may be out of sight counts for
nothing.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from fogorch.spec.stack import Group, OnFailure, Pace
from sim.checks.containers import Build, Containers, Run
from sim.checks.outages import Outages
from sim.checks.users import Users, Version
from sim.checks.versions import CALM_S, NEWS_S, Versions
from sim.checks.violations import Report, ViolationError
from sim.world import World


@dataclass(eq=False)
class Change:
    """It lasts from when `run` stops, or `build` first starts, until the replica is healthy in `build`."""

    run: Run
    build: Build
    version: Version
    group: Group
    began_at: float
    ended_at: float = math.inf

    @property
    def replica(self) -> str:
        return self.run.node if self.group.everywhere else str(self.run.key.replica)

    def __str__(self) -> str:
        return f"{self.run.key} on {self.run.node} at {self.began_at:.1f} s"


@dataclass(eq=False)
class PaceError(ViolationError):
    """The last of the `changes` began too soon: by `early_s`, or while the others were still under way."""

    changes: list[Change]
    early_s: float = math.inf

    def __str__(self) -> str:
        *others, last = self.changes
        limit = "parallelism" if self.early_s == math.inf else f"delay by {self.early_s:.2f} s"
        return f"{last.version} breaks its {limit}: {last} follows {' and '.join(map(str, others))}"


@dataclass(eq=False)
class Pacing:
    world: World
    users: Users
    containers: Containers
    versions: Versions
    outages: Outages
    report: Report

    def __post_init__(self) -> None:
        self._changes: dict[tuple[str, str], list[Change]] = defaultdict(list)
        """By stack, and by the revision that they lead to."""
        self.containers.on_stop.append(self._note_stop)
        self.containers.on_start.append(self._note_start)
        self.containers.on_healthy.append(self._note_health)

    def _note_stop(self, run: Run) -> None:
        if group := run.machine.group_of(run.key):
            self._begin(run, run, group)

    def _note_start(self, run: Run) -> None:
        """With `start-first`, a change begins on another node. So does a failover or a move, at no pace."""
        group, since = run.machine.group_of(run.key), self.world.now - CALM_S
        if not group or group.everywhere or not group.update.starts_first:
            return
        is_moved = any(move.group == group.name for move in self.users.moves[run.key.stack])
        for old in self.containers.of(*run.key[:2]):
            if old.key == run.key and not is_moved and not self.outages.was_troubled(old.node, since):
                self._begin(old, run, group)

    def _note_health(self, run: Run) -> None:
        group = run.machine.group_of(run.key)
        for change in self._changes[run.key.stack, group.revision] if group else ():
            if (change.run.key, change.build) == (run.key, run.build):
                is_there = change.run.node == run.node or not change.group.everywhere
                change.ended_at = min(change.ended_at, self.world.now if is_there else math.inf)

    def _begin(self, old: Run, run: Run, group: Group) -> None:
        stack, service = run.key.stack, next(s for s in group.services if s.name == run.key.service)
        build, now = Build.of(stack, service), self.world.now
        if build == old.build or old.healthy_at > now - NEWS_S:
            return
        versions, is_back = self.versions, self.versions.goes_back(old.build, build)
        asked = [version for version, spec in versions.since(build) if spec.revision == group.revision]
        if not asked:
            self.report(ViolationError(f"{run.key} on {run.node} changes to a spec that no user asked for"))
            return
        if not is_back and not all(versions.is_guarded(version, group) for version in asked):
            return
        since_old = versions.since(old.build)
        may_be_back = is_back or any(asked[0].rank < version.rank for version, _ in since_old[:1])
        paces = [spec.rollback for _, spec in since_old] if may_be_back else []
        change = Change(run, build, since_old[0][0] if is_back else asked[0], group, now)
        self._check(change, paces if is_back else [*paces, group.update], has_canary=not may_be_back)
        self._changes[stack, group.revision].append(change)

    def _check(self, change: Change, paces: list[Pace], *, has_canary: bool) -> None:
        """If it is unclear which pace applies, the fastest does."""
        now, update = self.world.now, change.group.update
        parallelism = max(pace.parallelism or math.inf for pace in paces)
        delay_s = min(pace.delay_s for pace in paces)
        goes_on = not has_canary or update.on_failure is OnFailure.CONTINUE or update.max_failure_ratio
        under_way: dict[str, tuple[float, Change]] = {}
        for other in self._changes[change.run.key.stack, change.group.revision]:
            if self._counts(other, change) and not (goes_on and self.containers.has_failed(other.build)):
                is_proven = not has_canary or self.containers.has_passed(other.build, update.monitor_s)
                left_s = other.ended_at + delay_s - now if is_proven else math.inf
                if left_s > under_way.get(other.replica, (0,))[0]:
                    under_way[other.replica] = (left_s, other)
        if len(under_way) >= parallelism:
            early_s = sorted(left_s for left_s, _ in under_way.values())[-int(parallelism)]
            self.report(PaceError([*(other for _, other in under_way.values()), change], early_s))

    def _counts(self, other: Change, change: Change) -> bool:
        held, since = other.run.machine.group_of(other.run.key), max(other.began_at, self.world.now - CALM_S)
        return (
            other.replica != change.replica
            and held is not None
            and held.revision == other.group.revision
            and not self.outages.was_hidden(other.run.node, change.run.node, since)
        )
