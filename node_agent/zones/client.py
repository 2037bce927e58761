"""Calls between zones. They leave through the gateway, so no other node needs a way out."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from fogorch.codec import wire
from fogorch.errors import FogorchError, NotFoundError, ProtocolError, UnreachableError
from fogorch.records.members import Liveness, NodeRecord, node_key
from fogorch.records.zones import CONTACTS, Envelope, Reply, ZoneRecord, ZoneRecords
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import Nothing, Wanted
from fogorch.rpc.router import Router
from fogorch.security.signing import Verified
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.gateway import Gateway

_AT_ONCE = 32
_LONGEST_S = 100

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(eq=False, repr=False)
class ZoneClient:
    """Other zones can make the calls of `for_zone`, and those of `for_stack` if this is a stack's home."""

    _me: str
    _zone: str
    _keyring: Keyring
    _timing: Timing
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _gateway: Gateway
    _for_zone: Router
    _for_stack: Router

    async def call(
        self, zone: str, call: Call[Q, R], argument: Q, slow_s: float = 0, *, for_stack: bool = False
    ) -> R:
        """`slow_s` is for a handler that does more than ask its own zone's nodes once."""
        if zone == self._zone:
            reply: R = await (self._for_stack.handlers if for_stack else self._for_zone.handlers)[call](
                self._me, argument
            )
            return reply
        data = wire.encode(argument)
        timeout_s = self._peers.timeout_s(len(data)) + 2 * self._timing.call_timeout_s + slow_s
        answer = await self.ask_gateway(
            calls.FORWARD, Envelope(zone, call.name, data, timeout_s, for_stack), timeout_s
        )
        if answer.silence:
            raise UnreachableError(answer.silence)
        return wire.decode(call.reply, answer.data)

    async def ask_each(
        self, zones: Iterable[str], call: Call[Q, R], argument: Q, slow_s: float = 0
    ) -> tuple[dict[str, R], tuple[str, ...]]:
        """The replies by zone, and the zones that gave none. One that finds nothing is in neither."""
        turns, replies, silent = asyncio.Semaphore(_AT_ONCE), {}, []

        async def ask(zone: str) -> None:
            async with turns:
                try:
                    replies[zone] = await self.call(zone, call, argument, slow_s)
                except NotFoundError:
                    pass
                except FogorchError:
                    silent.append(zone)

        await asyncio.gather(*map(ask, zones))
        return dict(sorted(replies.items())), tuple(sorted(silent))

    async def ask_gateway(self, call: Call[Q, R], argument: Q, far_s: float) -> R:
        """`far_s` is how long the gateway may have to wait for another zone."""
        timeout_s = far_s + CONTACTS * self._timing.call_timeout_s
        nodes = sorted(
            self._membership.gateways[:2], key=lambda n: self._membership.state_of(n) is not Liveness.ALIVE
        )
        for node in nodes[:-1]:
            with suppress(UnreachableError):
                return await self._peers.call(node, call, argument, timeout_s)
        return await self._peers.call(nodes[-1], call, argument, timeout_s)

    async def other_zones(self) -> dict[str, ZoneRecord]:
        """Without a gateway, the few that this node knows itself."""
        zone_records = dict(self._records.other_zones)
        if zone_records:
            with suppress(FogorchError):
                found = await self.ask_gateway(calls.LIST_ZONES, Nothing(), self._timing.call_timeout_s)
                valid = {
                    zone: zone_record
                    for zone, zone_record in zone_records.items()
                    if zone_record.key in self._records.entries
                }
                zone_records = valid | {
                    zone_record.zone: zone_record
                    for zone_record in found.zone_records
                    if zone_record.zone != self._zone
                }
        return zone_records

    async def find_node(self, node: str) -> Verified[NodeRecord] | None:
        """It asks every zone, so its answer is worth keeping."""
        key = node_key(node)
        if own := self._records.get(NodeRecord, key):
            return own
        replies, _ = await self.ask_each(await self.other_zones(), calls.FIND, Wanted((key,)))
        for signed in (signed for news in replies.values() for signed in news.records):
            with suppress(FogorchError):
                zone_record = self._keyring.trust.verify(NodeRecord, signed)
                if zone_record.record.node == zone_record.author.name == node:
                    return zone_record
        return None

    async def on_forward(self, caller: str, envelope: Envelope) -> Reply:
        try:
            return await self._gateway.call(
                envelope.zone, calls.DELIVER, envelope, min(envelope.timeout_s, _LONGEST_S)
            )
        except UnreachableError as error:
            return Reply(silence=str(error))

    async def on_deliver(self, caller: str, envelope: Envelope) -> Reply:
        handlers = self._for_stack.handlers if envelope.for_stack else self._for_zone.handlers
        call = next((call for call in handlers if call.name == envelope.call), None)
        if not call or envelope.zone != self._zone:
            raise ProtocolError(
                f"{self._me} takes no call {envelope.call[:40]} for zone {envelope.zone[:63]}"
            )
        return Reply(wire.encode(await handlers[call](caller, wire.decode(call.argument, envelope.argument))))

    async def on_list_zones(self, caller: str, _: Nothing) -> ZoneRecords:
        if not self._gateway.is_oriented:
            await self._gateway.read_partners()
        return ZoneRecords(tuple(self._gateway.directory.zone_records.values()))
