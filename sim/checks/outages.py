"""When each node was last in trouble, by the faults themselves and not by what any agent believes."""

import math
from collections import defaultdict
from itertools import permutations

from sim.engine import SimEngine
from sim.machine import Machine
from sim.network import NetworkConditions
from sim.world import World


class Outages:
    def __init__(self, world: World) -> None:
        self._world = world
        self._down_at: dict[str, float] = defaultdict(lambda: -math.inf)
        self._cut_at = self._down_at.copy()
        self._slow_at = self._down_at.copy()
        self._apart_at: dict[tuple[str, str], float] = defaultdict(lambda: -math.inf)
        self._impaired_at = -math.inf

    def look(self) -> None:
        world, network = self._world, self._world.network
        for machine in world.machines.values():
            if self._is_down(machine):
                self._down_at[machine.name] = world.now
            if machine.engine.pull_delay_s != SimEngine.pull_delay_s:
                self._slow_at[machine.name] = world.now
        if (
            network.slow_links
            or network.conditions.loss
            or network.conditions.delay_s != NetworkConditions().delay_s
        ):
            self._impaired_at = world.now
        if network.cuts:
            cuts: dict[str, set[str]] = {name: set() for name in world.machines}
            for one, other in (pair for pair in network.cuts if cuts.keys() >= {*pair}):
                cuts[one].add(other)
                cuts[other].add(one)
            self._cut_at.update((name, world.now) for name, others in cuts.items() if others)
            self._apart_at.update((p, world.now) for p in permutations(cuts, 2) if cuts[p[0]] != cuts[p[1]])

    def was_hidden(self, node: str, other: str, since: float) -> bool:
        """Whether `other` may have been on a side of the fleet that could not see `node`."""
        self.look()
        return max(self._down_at[node], self._apart_at[node, other], self._impaired_at) >= since

    def was_troubled(self, node: str, since: float) -> bool:
        self.look()
        return max(self._down_at[node], self._cut_at[node], self._impaired_at) >= since

    def was_delayed(self, node: str, since: float) -> bool:
        return self.was_troubled(node, since) or self._slow_at[node] >= since

    def was_calm(self, since: float) -> bool:
        return not any(self.was_troubled(node, since) for node in self._world.machines)

    def has_pull_failed(self, image: str, since: float) -> bool:
        engines = (machine.engine for machine in self._world.machines.values())
        return any(engine.pull_failed_at.get(image, -math.inf) >= since for engine in engines)

    def _is_down(self, machine: Machine) -> bool:
        is_frozen = getattr(self._world.loop, "frozen_until", {}).get(machine.name, 0) > self._world.now
        engine = machine.engine
        return (
            is_frozen
            or not machine.agent
            or engine.halted
            or engine.frozen
            or machine.store.is_full
            or bool(engine.unpullable)
        )
