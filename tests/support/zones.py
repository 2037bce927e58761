"""A simulated fleet of several zones, for short stories."""

from dataclasses import replace

from fogorch.records.topology import Link, Topology, Vertex
from fogorch.rpc import calls
from fogorch.rpc.messages import News
from fogorch.security.identity import Identity, Role
from node_agent.settings import LAN
from node_agent.transport.interface import Peer
from sim.safety import Safety
from sim.site_graph import SiteGraph
from sim.stacks import MIB
from sim.world import SMALL_BOX
from tests.support.stories import StoryZone, Unchecked

TIERS = {"f": "fog", "c": "cloud"}


class Zones(StoryZone):
    """A node's zone and site are its name without the last character. Zone f is fog, and zone c is cloud.

    `delays_ms` is by pair of sites. Without it, all are next to each other.
    """

    def __init__(
        self,
        names,
        *,
        seed=0,
        memory_mib=1024,
        delays_ms=None,
        labels=None,
        checked=True,
        timing=LAN,
        **settings,
    ):
        super().__init__(seed, timing, encoded=True)
        self.settings = replace(self.settings, **settings)
        links = tuple(Link(*pair, delay_ms) for pair, delay_ms in (delays_ms or {}).items())
        sites = dict.fromkeys(end for link in links for end in (link.one, link.other))
        self.site_graph = self.network.site_graph = SiteGraph(
            Topology("", 0, tuple(map(Vertex, sites)), links)
        )
        for name in names.split():
            self.enrol(name, memory_mib, (labels or {}).get(name, {}))
            self.site_graph.site_of |= {name: name[:-1]} if sites else {}
        (Safety if checked else Unchecked)(self)
        self.start()
        self.run_for(15)

    def enrol(self, name, memory_mib=1024, labels=None):
        tier = {"tier": TIERS[name[:-1]]} if name[:-1] in TIERS else {}
        self.add(name, replace(SMALL_BOX, memory_bytes=memory_mib * MIB), tier | (labels or {}), name[:-1])

    def members(self, zone):
        return [name for name in self.machines if name[:-1] == zone]

    def isolate(self, zone):
        self.partition(self.members(zone), self.other_than(*self.members(zone)))

    def zones_of(self, stack):
        """For each running container, by replica."""
        return "".join(node[:-1] for _, node in self.running(stack))

    def run(self, stack, *groups, via="", **shape):
        return self.client(via).wait(self.deploy(stack, *groups, via=via, **shape), timeout_s=60)

    def publish(self, record, to):
        source = self.issue(Identity(Role.SDN, record.source))
        news = News((self.trust.sign(record, source),))
        return self.loop.run(
            self.network.call(source.identity, Peer(to, f"{to}:7400"), calls.PUBLISH, news, 5)
        )
