"""Accepts the network graphs that topology sources publish, and answers `fogorch topology`."""

import asyncio
from dataclasses import dataclass

from fogorch.errors import DeniedError
from fogorch.records.topology import PublishReply, Pulse, Topology, TopologyReport
from fogorch.rpc.messages import News, Nothing
from fogorch.spec.addresses import Address
from node_agent.membership.members import Membership
from node_agent.store.records import RecordStore
from node_agent.zones.distances import Distances

_CONTACTS = 8


@dataclass(eq=False, repr=False)
class TopologyListener:
    _records: RecordStore
    _membership: Membership
    _distances: Distances

    async def on_publish(self, caller: str, news: News) -> PublishReply:
        for entry in map(self._records.verify, news.records):
            if not isinstance(entry.record, Topology | Pulse) or entry.record.source != caller:
                raise DeniedError(f"{caller} may publish its own graph and nothing else")
            self._records.add(entry)
        held = (self._records.entries.get(kind(caller, 0).key) for kind in (Topology, Pulse))
        groups = (group for instance in self._records.instances.values() for group in instance.stack.groups)
        wanted = [member.record.address for member in self._membership.members.values()]
        wanted += [group.near.address for group in groups if group.near and group.near.address]
        return PublishReply(
            max((entry.record.version[0] for entry in held if entry), default=0),
            tuple(map(self._membership.address_of, self._membership.alive[:_CONTACTS])),
            tuple(sorted({Address.parse(address).host for address in wanted})),
        )

    async def on_read_topology(self, caller: str, _: Nothing) -> TopologyReport:
        me, contacts = self._membership.me, (zone.contacts[0] for zone in self._records.other_zones.values())
        others = {node: self._membership.address_of(node) for node in self._membership.present if node != me}
        others |= {contact.name: contact.address for contact in contacts}
        trips = await asyncio.gather(*map(self._distances.measure, others.values()))
        found = {node: round(trip, 3) for node, trip in zip(others, trips, strict=True) if trip is not None}
        return TopologyReport(self._distances.graphs, me, found)
