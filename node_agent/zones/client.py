"""Calls between zones. They leave through the gateway, so no other node needs a way out."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from fogorch.codec import wire
from fogorch.errors import FogorchError, NotFoundError, ProtocolError, UnreachableError
from fogorch.records.members import Liveness, NodeRecord, node_key
from fogorch.records.zones import CONTACTS, Envelope, Reply, ZoneRecord, ZoneRecords
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import Nothing, Wanted
from fogorch.security.signing import Verified
from node_agent.gossip import broadcast
from node_agent.membership.knowledge import Knowledge
from node_agent.zones.gateway import Gateway

_AT_ONCE = 32
_LONGEST_S = 100

Q = TypeVar("Q")
R = TypeVar("R")


class ZoneClient:
    """Other zones can make the calls in `Knowledge.for_zone`, and as a stack's home those in `for_stack`."""

    def __init__(self, knowledge: Knowledge, gateway: Gateway) -> None:
        self.for_stack: dict[Call[Any, Any], Callable[[str, Any], Awaitable[Any]]] = {}
        self._k = knowledge
        self._gateway = gateway
        knowledge.router.add(calls.FORWARD, self._on_forward)
        knowledge.router.add(calls.DELIVER, self._on_deliver)
        knowledge.router.add(calls.LIST_ZONES, self._on_list_zones)

    async def call(
        self, zone: str, call: Call[Q, R], argument: Q, slow_s: float = 0, *, whole: bool = False
    ) -> R:
        """`slow_s` is for a handler that does more than ask its own zone's nodes once."""
        k = self._k
        if zone == k.zone:
            reply: R = await (self.for_stack if whole else k.for_zone.handlers)[call](k.me, argument)
            return reply
        data = wire.encode(argument)
        timeout_s = broadcast.transfer_timeout_s(k, len(data)) + 2 * k.timing.call_timeout_s + slow_s
        answer = await self.ask_gateway(
            calls.FORWARD, Envelope(zone, call.name, data, timeout_s, whole), timeout_s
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
        k = self._k
        timeout_s = far_s + CONTACTS * k.timing.call_timeout_s
        nodes = sorted(
            k.membership.gateways[:2], key=lambda n: k.membership.state_of(n) is not Liveness.ALIVE
        )
        for node in nodes[:-1]:
            with suppress(UnreachableError):
                return await k.call(node, call, argument, timeout_s)
        return await k.call(nodes[-1], call, argument, timeout_s)

    async def other_zones(self) -> dict[str, ZoneRecord]:
        """Without a gateway, the few that this node knows itself."""
        k, zone_records = self._k, dict(self._k.records.other_zones)
        if zone_records:
            with suppress(FogorchError):
                found = await self.ask_gateway(calls.LIST_ZONES, Nothing(), k.timing.call_timeout_s)
                valid = {
                    zone: zone_record
                    for zone, zone_record in zone_records.items()
                    if zone_record.key in k.records.entries
                }
                zone_records = valid | {
                    zone_record.zone: zone_record
                    for zone_record in found.zone_records
                    if zone_record.zone != k.zone
                }
        return zone_records

    async def find_node(self, node: str) -> Verified[NodeRecord] | None:
        """It asks every zone, so its answer is worth keeping."""
        k, key = self._k, node_key(node)
        if own := k.records.get(NodeRecord, key):
            return own
        replies, _ = await self.ask_each(await self.other_zones(), calls.FIND, Wanted((key,)))
        for signed in (signed for news in replies.values() for signed in news.records):
            with suppress(FogorchError):
                zone_record = k.trust.verify(NodeRecord, signed)
                if zone_record.record.node == zone_record.author.name == node:
                    return zone_record
        return None

    async def _on_forward(self, caller: str, envelope: Envelope) -> Reply:
        try:
            return await self._gateway.call(
                envelope.zone, calls.DELIVER, envelope, min(envelope.timeout_s, _LONGEST_S)
            )
        except UnreachableError as error:
            return Reply(silence=str(error))

    async def _on_deliver(self, caller: str, envelope: Envelope) -> Reply:
        handlers = self.for_stack if envelope.whole else self._k.for_zone.handlers
        call = next((call for call in handlers if call.name == envelope.call), None)
        if not call or envelope.zone != self._k.zone:
            raise ProtocolError(
                f"{self._k.me} takes no call {envelope.call[:40]} for zone {envelope.zone[:63]}"
            )
        return Reply(wire.encode(await handlers[call](caller, wire.decode(call.argument, envelope.argument))))

    async def _on_list_zones(self, caller: str, _: Nothing) -> ZoneRecords:
        if not self._gateway.is_oriented:
            await self._gateway.read_partners()
        return ZoneRecords(tuple(self._gateway.directory.zone_records.values()))
