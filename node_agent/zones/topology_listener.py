"""The topology listener, and `topology`."""

import asyncio
from dataclasses import dataclass

from fogorch.errors import DeniedError
from fogorch.records.members import Liveness
from fogorch.records.topology import PublishReply, Pulse, Topology, TopologyReport
from fogorch.rpc.messages import News, Nothing
from fogorch.spec.addresses import Address
from node_agent.membership.members import Membership
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.zones.distances import Distances

_CONTACTS = 8


@dataclass(eq=False, repr=False)
class TopologyListener:
    _me: str
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _distances: Distances

    async def on_publish(self, caller: str, news: News) -> PublishReply:
        for entry in map(self._records.verify, news.records):
            if not isinstance(entry.record, Topology | Pulse) or entry.record.source != caller:
                raise DeniedError(f"{caller} may publish its own graph and nothing else")
            self._records.add(entry)
        held = (self._records.entries.get(kind(caller, 0).key) for kind in (Topology, Pulse))
        alive = [
            self._membership.members[node].record.address for node in self._membership.named(Liveness.ALIVE)
        ]
        groups = (group for instance in self._instances.values() for group in instance.stack.groups)
        wanted = [member.record.address for member in self._membership.members.values()]
        wanted += [group.near.address for group in groups if group.near and group.near.address]
        return PublishReply(
            max((entry.record.version[0] for entry in held if entry), default=0),
            tuple(alive[:_CONTACTS]),
            tuple(sorted({Address.parse(address).host for address in wanted})),
        )

    async def on_read_topology(self, caller: str, _: Nothing) -> TopologyReport:
        others = {
            node: self._membership.members[node].record.address
            for node in self._membership.present
            if node != self._me
        }
        others |= {
            zone_record.contacts[0].name: zone_record.contacts[0].address
            for zone_record in self._records.other_zones.values()
        }
        trips = await asyncio.gather(*map(self._distances.measure, others.values()))
        found = {node: round(trip, 3) for node, trip in zip(others, trips, strict=True) if trip is not None}
        return TopologyReport(self._distances.graphs, self._me, found)
