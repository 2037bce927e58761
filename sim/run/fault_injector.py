"""Does to a simulated fleet what a plan's incidents say, and undoes it. They may overlap."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from sim.scenario.model import FaultKind
from sim.scenario.plan import CONTROLLER, Incident, Plan
from sim.world import World


class FaultInjector:
    def __init__(self, world: World, plan: Plan, on_rewired: Callable[[], None]) -> None:
        self._world = world
        self._layout = plan.layout
        self._on_rewired = on_rewired
        self._crashes: Counter[str] = Counter()
        self._losses: list[float] = []

    async def inject(self, incident: Incident) -> None:
        network, island = self._world.network, self._island(incident)
        for step in (1, -1):
            for name in incident.nodes if incident.kind is FaultKind.CRASH else ():
                self._crashes[name] += step
                await self._power(name)
            for link in incident.links:
                network.site_graph.set_link(*link, is_up=step < 0)
                self._on_rewired()
            if island:
                (network.islands.append if step > 0 else network.islands.remove)(island)
            if incident.loss:
                (self._losses.append if step > 0 else self._losses.remove)(incident.loss)
                loss = 1 - math.prod(1 - each for each in self._losses)
                network.conditions = replace(network.conditions, loss=loss)
            await asyncio.sleep(incident.end_s - incident.start_s)

    async def _power(self, name: str) -> None:
        if name == CONTROLLER and self._crashes[name]:
            self._world.controllers[0].kill()
        elif name == CONTROLLER:
            await self._world.controllers[0].start()
        elif self._crashes[name]:
            self._world.machines[name].power_off()
        else:
            await self._world.machines[name].start()

    def _island(self, incident: Incident) -> set[str]:
        """A site's device goes with it if all of its nodes do."""
        if incident.kind is not FaultKind.ISOLATE:
            return set()
        nodes, boxes = set(incident.nodes), self._layout.boxes
        sites = {box.site for box in boxes} - {box.site for box in boxes if box.name not in nodes}
        return nodes | {self._layout.devices[site] for site in sites}
