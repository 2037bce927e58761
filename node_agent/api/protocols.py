"""Refuses a change that some node would have to run and cannot, and names the nodes to upgrade."""

from collections.abc import Sequence
from dataclasses import dataclass

from fogorch.records.members import NodeRecord
from fogorch.records.requests import Request
from fogorch.records.zones import ZoneRecord
from fogorch.security.signing import Verified
from fogorch.spec.versions import PROTOCOL, too_old
from node_agent.membership.members import Membership
from node_agent.store.event_log import EventLog
from node_agent.store.records import Entry, RecordStore
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient

_ZONES_NAMED = 8


@dataclass(eq=False, repr=False)
class ProtocolCheck:
    _events: EventLog
    _records: RecordStore
    _membership: Membership
    _zone_client: ZoneClient

    async def check(self, entries: Sequence[Entry]) -> None:
        """Nodes that are away count too. Other zones are judged by their records, and are not asked."""
        if not (needed := max(entry.protocol for entry in entries)):
            return
        members = self._membership.members
        old = sorted(name for name, member in members.items() if member.record.protocol < needed)
        for request in (entry.record for entry in entries if isinstance(entry.record, Request)):
            zones = [z for z in await self._zones_for(request) if summary.protocol_of(z) < needed]
            old += (f"the nodes of zone {record.zone}" for record in zones[:_ZONES_NAMED])
        if old:
            raise too_old(old)

    def on_node(self, old: Verified[NodeRecord] | None, new: Verified[NodeRecord]) -> None:
        """Reports a node that has joined, or gone back to an older release, after such a change was made."""
        node, members = new.record, self._membership.members
        if node.protocol >= PROTOCOL or (old and old.record.protocol == node.protocol):
            return
        requests = (instance.request for instance in self._records.instances.values())
        stacks = sorted(r.stack.name for r in requests if r.protocol > node.protocol and not r.deleted)
        later = (name for name in self._membership.present if members[name].record.protocol > node.protocol)
        if stacks and min(later, default="") == self._membership.me:
            message = f"{node.node} needs a later release of fogorch to run {', '.join(stacks[:20])}"
            self._events.record("node-outdated", message)

    async def _zones_for(self, request: Request) -> list[ZoneRecord]:
        """The other zones that take part in the stack, and those that a global service would bring in."""
        held = self._records.instances.get(request.stack.name)
        followers = held.assignment.followers if held else ()
        everywhere = [group for group in request.stack.groups if group.everywhere]
        zones = await self._zone_client.other_zones() if followers or everywhere else {}
        return [
            record
            for zone, record in sorted(zones.items())
            if zone in followers or any(summary.may_meet(record, group.constraints) for group in everywhere)
        ]
