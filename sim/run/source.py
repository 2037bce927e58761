"""Stands in for `fogorch sdn`: it publishes the terrain as it is, from the centre."""

from contextlib import suppress
from dataclasses import replace
from itertools import count

from fogorch.errors import UnreachableError
from fogorch.records.topology import PULSE_S, Pulse
from fogorch.rpc import calls
from fogorch.rpc.messages import News
from fogorch.security.identity import Identity, Role
from node_agent.clock import Wakeup
from node_agent.transport.interface import Peer
from sim.hardware import SimClock
from sim.scenario.plan import Plan
from sim.terrain import Terrain
from sim.world import World

_NAME = "sdn"
_NOTICE_S = 3


class GraphSource:
    def __init__(self, world: World, plan: Plan, terrain: Terrain) -> None:
        self._world = world
        self._layout = plan.layout
        self._terrain = terrain
        self._changed = Wakeup()

    def notice(self) -> None:
        self._world.loop.call_later(_NOTICE_S, self._changed.set)

    async def run(self) -> None:
        world, terrain, clock = self._world, self._terrain, SimClock(self._world.loop)
        credentials = world.issue(Identity(Role.SDN, _NAME))
        terrain.site_of[_NAME], graph = self._layout.centre, replace(terrain.topology, source=_NAME)
        boxes = sorted(self._layout.boxes, key=lambda box: box.site != self._layout.centre)
        for number in count(1):
            if terrain.links != graph.links or not graph.number:
                graph = replace(graph, number=number, links=terrain.links)
            news = News(
                tuple(world.trust.sign(record, credentials) for record in (graph, Pulse(_NAME, number)))
            )
            machines = (world.machines[box.name] for box in boxes)
            if machine := next((machine for machine in machines if machine.agent), None):
                peer = Peer(machine.name, machine.settings.address)
                with suppress(UnreachableError):
                    await world.network.call(credentials.identity, peer, calls.PUBLISH, news, _NOTICE_S)
            await clock.wait(self._changed, until=clock.now() + PULSE_S)
