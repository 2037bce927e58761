"""Which version of a group must win: a good one everywhere, and a bad one as its `failure_action` says.

A version is judged by what its containers did. One that has both passed and failed may go either way.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, pairwise, takewhile

from fogorch.spec.stack import Group, OnFailure, Service
from node_agent.runtime.interface import ContainerKey
from sim.checks.containers import Build, Containers, Run
from sim.checks.outages import Outages
from sim.checks.statements import Statements
from sim.checks.users import Users, Version
from sim.checks.violations import Report, ViolationError
from sim.machine import Machine
from sim.world import World

NEWS_S = 3
"""How long a fleet may take to hear how a container is doing."""
CALM_S = 30
"""How long after a fault a fleet may still act on it."""

Outcome = tuple[Group, ...]
"""The specs that a group's replicas may end up in. It has several if its update is paused."""


@dataclass(eq=False)
class WrongVersionError(ViolationError):
    version: Version
    group: Group
    what: str
    is_good: bool = True

    def __str__(self) -> str:
        return f"{self.version}/{self.group.name} {self.what}"


class Versions:
    def __init__(
        self,
        world: World,
        users: Users,
        containers: Containers,
        outages: Outages,
        statements: Statements,
        report: Report,
    ) -> None:
        self._world = world
        self._users = users
        self._containers = containers
        self._outages = outages
        self._statements = statements
        self._report = report
        self._serving: set[tuple[Version, str]] = set()
        """The services that had a healthy replica when a version was sent."""
        self._settled: set[tuple[Version, str]] = set()
        """The groups whose last update had ended by then, for all to see."""
        self._last_run: dict[tuple[str, ContainerKey], Run] = {}
        users.on_version.append(self._note_version)
        containers.on_start.append(self._check_start)

    def outcomes(self, version: Version, group: Group) -> list[Outcome]:
        """Returns the outcomes that are correct for this version of the group."""
        action, fallbacks = group.update.on_failure, list(self.fallbacks(version, group))
        if action is OnFailure.CONTINUE or not fallbacks or not self._may_have_failed(version, group):
            return [(group,)]
        if action is OnFailure.PAUSE:
            return [(group,), (group, *self.specs_before(version, group))]
        is_bad = any(self.is_bad(version, group, s) for s in group.services if s not in fallbacks[0].services)
        must_go_back = is_bad and not group.update.max_failure_ratio and self.is_guarded(version, group)
        return [(spec,) for spec in (fallbacks if must_go_back else [group, *fallbacks])]

    def may_stay_behind(self, version: Version, group: Group, host: Machine) -> bool:
        """Whether a host may keep an older spec, since this one has failed on it, or as its zone's canary.

        That holds only for a host that may have come late, or if the update allows failures.
        """
        pace, since = group.update, unchanged_since(version, group)[-1].sent_at
        if pace.on_failure is OnFailure.CONTINUE:
            return False

        def is_excused(machine: Machine) -> bool:
            is_late = self._outages.was_delayed(machine.name, since - CALM_S)
            return (
                is_late or self._statements.waited_at[machine.name] >= since or bool(pace.max_failure_ratio)
            )

        for build in _builds(version, group):
            failed, zone = [*filter(is_excused, self._containers.failed_on(build))], host.identity.zone
            passed = {each.identity.zone for each in self._containers.passed_on(build, pace.monitor_s)}
            is_proven = pace.on_failure is OnFailure.ROLLBACK and zone in passed
            if host in failed or (zone in {each.identity.zone for each in failed} and not is_proven):
                return True
        return False

    def fallbacks(self, version: Version, group: Group) -> Iterator[Group]:
        """The specs that can count as the last that worked, newest first."""
        for newer, older in pairwise(version.lineage):
            if not (spec := older.stack.group(group.name)):
                return
            if spec.revision != group.revision:
                yield spec
                if (newer, group.name) in self._settled:
                    return

    def specs_before(self, version: Version, group: Group) -> Iterator[Group]:
        """Yields every other spec that users have sent, since a node may have missed any of them."""
        versions = self._users.versions[version.stack.name].values()
        specs = filter(None, (each.stack.group(group.name) for each in reversed(versions)))
        return (spec for spec in specs if spec.revision != group.revision)

    def is_bad(self, version: Version, group: Group, service: Service) -> bool:
        return self._containers.is_bad(Build.of(version.stack.name, service), group.update.monitor_s)

    def is_guarded(self, version: Version, group: Group) -> bool:
        """Whether it is to go step by step, and back. The manual names the cases that change all at once."""
        since = unchanged_since(version, group)
        parent = since[-1].parent
        earlier = parent.stack.group(group.name) if parent else None
        names = {service.name for service in group.services}
        return (
            earlier is not None
            and (earlier.everywhere, {s.name for s in earlier.services}) == (group.everywhere, names)
            and not all(service.is_job for service in group.services)
            and all((each, name) in self._serving for each in since for name in names)
            and not any(self._takes_a_port(each, group) for each in since)
        )

    def _takes_a_port(self, version: Version, group: Group) -> bool:
        """Whether it takes a port from another group of its stack, whose pace it then has to follow."""
        others = (other for other in version.stack.groups if _ports(group).isdisjoint(_ports(other)))
        return any(
            _ports(group) & _ports(*self.fallbacks(version, other)) for other in others if other != group
        )

    def goes_back(self, old: Build, new: Build) -> bool:
        """Whether a change of container is a rollback: no user has asked for the new one since the old."""
        since = self.since(old)
        return bool(since and self.since(new)) and not any(new in _builds(*each) for each in since)

    def since(self, build: Build) -> list[tuple[Version, Group]]:
        """The service's group in each version, from the first with that build.

        A later one that fails can take an unfinished update back with it.
        """
        versions = sorted(self._users.versions[build.stack].values(), key=lambda version: version.rank)
        groups = ((v, group) for v in versions if (group := v.stack.group_of(build.service)))
        return list(dropwhile(lambda each: build not in _builds(*each), groups))

    def _may_have_failed(self, version: Version, group: Group) -> bool:
        engines = [machine.engine for machine in self._world.machines.values()]
        asked_at = unchanged_since(version, group)[-1].sent_at
        for service in group.services:
            build = Build.of(version.stack.name, service)
            is_missing = self._outages.has_pull_failed(service.image, asked_at)
            taken = (port for engine in engines for port in engine.foreign_ports)
            if (
                self._containers.has_failed(build)
                or (is_missing and not self._containers.has_passed(build, group.update.monitor_s))
                or any(port.clashes_with(own) for port in taken for own in service.ports)
            ):
                return True
        return False

    def _note_version(self, version: Version) -> None:
        if not (parent := version.parent):
            return
        keeps_images = version.command and version.command.name in ("scale", "move", "restart")
        for group in parent.stack.groups:
            if not (spec := version.stack.group(group.name)):
                continue
            runs = [run for s in group.services for run in self._containers.of(version.stack.name, s.name)]
            healthy = (run for run in runs if run.healthy_at <= self._world.now - NEWS_S)
            self._serving.update((version, run.key.service) for run in healthy if spec.replicas)
            if runs and self._is_at_rest(parent, group, runs):
                self._settled.add((version, group.name))
            images = {service.image for service in spec.services}
            for build in _builds(parent, group) if keeps_images else ():
                if build.image not in images:  # The client builds on a rollback that a node has told it of.
                    self._check_rollback(build)

    def _is_at_rest(self, version: Version, group: Group, runs: list[Run]) -> bool:
        now, builds = self._world.now, _builds(version, group)
        since = now - group.update.monitor_s - group.update.delay_s - NEWS_S
        return (
            version.sent_at <= since
            and self._outages.was_calm(now - CALM_S)
            and all(run.build in builds and run.healthy_at <= since for run in runs)
            and all(_is_same(run.machine.group_of(run.key), group) for run in runs)
        )

    def _check_start(self, run: Run) -> None:
        last, self._last_run[run.node, run.key] = self._last_run.get((run.node, run.key)), run
        is_restored = last and last.started_at < self._users.lost_at <= run.started_at
        if last and not is_restored and self.goes_back(last.build, run.build):
            self._check_rollback(last.build)

    def _check_rollback(self, build: Build) -> None:
        suspects = self.since(build)
        version, group = suspects[0]
        if not any(self._may_have_failed(*suspect) for suspect in suspects):
            self._report(WrongVersionError(version, group, "is good, and was rolled back"))
        elif all(spec.update.on_failure is not OnFailure.ROLLBACK for _, spec in suspects):
            self._report(ViolationError(f"{version}/{group.name} went back, against its failure_action"))


def unchanged_since(version: Version, group: Group) -> list[Version]:
    """Returns this version and its ancestors, back to the one that gave the group its spec."""
    return list(takewhile(lambda each: _is_same(each.stack.group(group.name), group), version.lineage))


def _is_same(spec: Group | None, group: Group) -> bool:
    return spec is not None and spec.revision == group.revision


def _ports(*groups: Group) -> set[int]:
    return {port.published for group in groups for port in group.ports}


def _builds(version: Version, group: Group) -> list[Build]:
    return [Build.of(version.stack.name, service) for service in group.services]
