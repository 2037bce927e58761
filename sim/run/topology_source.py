"""Stands in for `fogorch sdn`: it publishes the current site graph, from the central site."""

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
from sim.site_graph import SiteGraph
from sim.world import World

_NAME = "sdn"
_NOTICE_S = 3


class SimTopologySource:
    def __init__(self, world: World, plan: Plan, site_graph: SiteGraph) -> None:
        self._world = world
        self._layout = plan.layout
        self._site_graph = site_graph
        self._changed = Wakeup()

    def notice(self) -> None:
        self._world.loop.call_later(_NOTICE_S, self._changed.set)

    async def run(self) -> None:
        world, site_graph, clock = self._world, self._site_graph, SimClock(self._world.loop)
        credentials = world.issue(Identity(Role.SDN, _NAME))
        site_graph.site_of[_NAME], graph = self._layout.centre, replace(site_graph.topology, source=_NAME)
        boxes = sorted(self._layout.boxes, key=lambda box: box.site != self._layout.centre)
        for number in count(1):
            if site_graph.links != graph.links or not graph.number:
                graph = replace(graph, number=number, links=site_graph.links)
            news = News(
                tuple(world.trust.sign(record, credentials) for record in (graph, Pulse(_NAME, number)))
            )
            machines = (world.machines[box.name] for box in boxes)
            if machine := next((machine for machine in machines if machine.agent), None):
                peer = Peer(machine.name, machine.settings.address)
                with suppress(UnreachableError):
                    await world.network.call(credentials.identity, peer, calls.PUBLISH, news, _NOTICE_S)
            await self._changed.wait(until=clock.now() + PULSE_S)
