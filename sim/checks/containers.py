"""What the engines show of each container's life, and so which versions work."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.spec.stack import Restart, Service
from node_agent.runtime.interface import ContainerKey, Health
from sim.machine import Machine
from sim.world import World

_CRASHES_THAT_FAIL = 3


class Build(NamedTuple):
    """Tells one version of a service from another, in a request and in an engine alike."""

    stack: str
    service: str
    image: str
    generation: int

    @classmethod
    def of(cls, stack: str, service: Service) -> "Build":
        return cls(stack, service.name, service.image, service.generation)


@dataclass(eq=False)
class Run:
    """One container, from one start to its end."""

    machine: Machine
    key: ContainerKey
    service: Service
    pid: int
    started_at: float
    healthy_at: float = math.inf
    """Since when it has been healthy. Without a health check, that is since its start."""
    has_crashed: bool = False

    @property
    def node(self) -> str:
        return self.machine.name

    @property
    def build(self) -> Build:
        return Build.of(self.key.stack, self.service)


class Containers:
    def __init__(self, world: World) -> None:
        self.running: dict[str, dict[ContainerKey, Run]] = defaultdict(dict)
        """By node."""
        self.on_start: list[Callable[[Run], None]] = []
        self.on_healthy: list[Callable[[Run], None]] = []
        self.on_stop: list[Callable[[Run], None]] = []
        """These are called when a container is stopped, and not when it crashes."""
        self._world = world
        self._crashes = Counter[tuple[str, int, Build]]()
        self._failed_on: dict[Build, set[Machine]] = defaultdict(set)
        self._longest_health_s: dict[Build, dict[Machine, float]] = defaultdict(dict)

    def look(self, machine: Machine) -> None:
        running, engine = self.running[machine.name], machine.engine
        for key, run in list(running.items()):
            container = engine.containers.get(key)
            if not container or not container.running or container.pid != run.pid:
                del running[key]
                run.has_crashed = bool(container and container.exit_code)
                self._end(run)
        for key, container in engine.containers.items():
            if container.running and key not in running:
                running[key] = Run(machine, key, engine.launches[key].service, container.pid, self._world.now)
                for listener in self.on_start:
                    listener(running[key])
            if container.running:
                self._note_health(running[key], container.health)

    def of(self, stack: str, service: str) -> list[Run]:
        runs = (run for by_key in self.running.values() for run in by_key.values())
        return [run for run in runs if run.key[:2] == (stack, service)]

    def has_failed(self, build: Build) -> bool:
        """Whether it has failed on any node, by the rules that the manual gives."""
        return bool(self.failed_on(build))

    def failed_on(self, build: Build) -> set[Machine]:
        return self._failed_on[build]

    def has_passed(self, build: Build, monitor_s: float) -> bool:
        """Whether a container of it has been healthy for that long, anywhere."""
        return bool(self.passed_on(build, monitor_s))

    def passed_on(self, build: Build, monitor_s: float) -> set[Machine]:
        runs = (run for run in self.of(*build[:2]) if run.build == build)
        lives_s = (
            *self._longest_health_s[build].items(),
            *((r.machine, self._world.now - r.healthy_at) for r in runs),
        )
        return {machine for machine, life_s in lives_s if life_s >= monitor_s}

    def is_bad(self, build: Build, monitor_s: float) -> bool:
        return self.has_failed(build) and not self.has_passed(build, monitor_s)

    def _note_health(self, run: Run, health: Health | None) -> None:
        if health is Health.UNHEALTHY:
            self._note_longest(run)
            self._failed_on[run.build].add(run.machine)
            run.healthy_at = math.inf
        elif health is not Health.STARTING and run.healthy_at == math.inf:
            run.healthy_at = self._world.now
            for listener in self.on_healthy:
                listener(run)

    def _note_longest(self, run: Run) -> None:
        longest_s = self._longest_health_s[run.build]
        longest_s[run.machine] = max(longest_s.get(run.machine, -math.inf), self._world.now - run.healthy_at)

    def _end(self, run: Run) -> None:
        self._note_longest(run)
        if run.has_crashed:
            place = (run.node, run.key.replica, run.build)
            self._crashes[place] += 1
            is_final = (
                run.service.restart is Restart.NO or 0 < run.service.max_restarts < self._crashes[place]
            )
            if is_final or self._crashes[place] >= _CRASHES_THAT_FAIL:
                self._failed_on[run.build].add(run.machine)
        else:
            for listener in self.on_stop:
                listener(run)
