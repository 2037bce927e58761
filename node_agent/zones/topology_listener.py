"""The topology listener, and `topology`."""

import asyncio

from fogorch.errors import DeniedError
from fogorch.records.members import Liveness
from fogorch.records.topology import Heard, Pulse, Topology, TopologyReport
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing
from fogorch.spec.addresses import Address
from node_agent.membership.knowledge import Knowledge
from node_agent.zones.distances import Distances

_CONTACTS = 8


class TopologyListener:
    def __init__(self, knowledge: Knowledge, distances: Distances) -> None:
        self._k = knowledge
        self._distances = distances
        knowledge.router.add(calls.PUBLISH, self._on_publish)
        knowledge.router.add(calls.READ_TOPOLOGY, self._on_read_topology)

    async def _on_publish(self, caller: str, news: News) -> Heard:
        k = self._k
        for entry in map(k.records.verify, news.records):
            if not isinstance(entry.record, Topology | Pulse) or entry.record.source != caller:
                raise DeniedError(f"{caller} may publish its own graph and nothing else")
            k.records.add(entry)
        held = (k.records.entries.get(kind(caller, 0).key) for kind in (Topology, Pulse))
        alive = [k.membership.members[node].record.address for node in k.membership.named(Liveness.ALIVE)]
        groups = (group for request in k.records.requests.values() for group in request.record.stack.groups)
        wanted = [member.record.address for member in k.membership.members.values()]
        wanted += [group.near.address for group in groups if group.near and group.near.address]
        return Heard(
            max((entry.record.version[0] for entry in held if entry), default=0),
            tuple(alive[:_CONTACTS]),
            tuple(sorted({Address.parse(address).host for address in wanted})),
        )

    async def _on_read_topology(self, caller: str, _: Nothing) -> TopologyReport:
        k = self._k
        others = {
            node: k.membership.members[node].record.address for node in k.membership.present if node != k.me
        }
        others |= {
            zone_record.contacts[0].name: zone_record.contacts[0].address
            for zone_record in k.records.other_zones.values()
        }
        trips = await asyncio.gather(*map(self._distances.measure, others.values()))
        found = {node: round(trip, 3) for node, trip in zip(others, trips, strict=True) if trip is not None}
        return TopologyReport(self._distances.graphs, k.me, found)
