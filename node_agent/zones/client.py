"""Calls between zones. They leave through the gateway, so no other node needs a way out."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fogorch.codec import wire
from fogorch.errors import FogorchError, NotFoundError, ProtocolError, UnreachableError
from fogorch.records.members import NodeRecord, node_key
from fogorch.records.zones import CONTACTS, Envelope, Reply, ZoneRecord, ZoneRecords
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, Q, R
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
_SLOW_TIMEOUTS = 10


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

    @property
    def slow_s(self) -> float:
        """The extra time for a zone that has to ask other zones in turn."""
        return _SLOW_TIMEOUTS * self._timing.call_timeout_s

    async def call(
        self, zone: str, call: Call[Q, R], argument: Q, slow_s: float = 0, *, for_stack: bool = False
    ) -> R:
        """`slow_s` is extra time, for a handler that does more than ask its own zone's nodes once."""
        if zone == self._zone:
            return await self._router(for_stack).answer(call, self._keyring.identity, argument)
        data = wire.encode(argument)
        timeout_s = self._peers.timeout_s(len(data)) + 2 * self._timing.call_timeout_s + slow_s
        envelope = Envelope(zone, call.name, data, timeout_s, for_stack)
        answer = await self.ask_gateway(calls.FORWARD, envelope, timeout_s)
        if answer.silence:
            raise UnreachableError(answer.silence)
        return wire.decode(call.reply, answer.data)

    async def call_slow(self, zone: str, call: Call[Q, R], argument: Q, *, for_stack: bool = False) -> R:
        """Calls a zone that may have to ask others in turn. An empty name stands for this zone."""
        return await self.call(zone or self._zone, call, argument, self.slow_s, for_stack=for_stack)

    async def call_node(self, node: str, call: Call[Q, R], argument: Q) -> R:
        """Has another node of this zone answer a slow call for the zone."""
        envelope = Envelope(self._zone, call.name, wire.encode(argument), self.slow_s)
        answer = await self._peers.call(node, calls.DELIVER, envelope, self.slow_s)
        return wire.decode(call.reply, answer.data)

    async def ask_each(
        self, zones: Iterable[str], call: Call[Q, R], argument: Q, slow_s: float = 0
    ) -> tuple[dict[str, R], tuple[str, ...]]:
        """Returns the replies by zone, and the silent zones. A zone that finds nothing is in neither."""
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
        nodes = self._membership.alive_first(self._membership.gateways[:2])
        for node in nodes[:-1]:
            with suppress(UnreachableError):
                return await self._peers.call(node, call, argument, timeout_s)
        return await self._peers.call(nodes[-1], call, argument, timeout_s)

    async def other_zones(self) -> dict[str, ZoneRecord]:
        """Asks the gateway for all zones, and falls back on the few that this node knows itself."""
        known = dict(self._records.other_zones)
        if known:
            with suppress(FogorchError):
                found = await self.ask_gateway(calls.LIST_ZONES, Nothing(), self._timing.call_timeout_s)
                valid = {zone: each for zone, each in known.items() if each.key in self._records.entries}
                return valid | {each.zone: each for each in found.zone_records if each.zone != self._zone}
        return known

    async def find_node(self, node: str) -> Verified[NodeRecord] | None:
        """This may ask every zone, so the caller should keep the answer."""
        key = node_key(node)
        if own := self._records.get(NodeRecord, key):
            return own
        replies, _ = await self.ask_each(await self.other_zones(), calls.FIND, Wanted((key,)))
        for signed in (signed for news in replies.values() for signed in news.records):
            with suppress(FogorchError):
                entry = self._keyring.trust.verify(NodeRecord, signed)
                if entry.record.node == entry.author.name == node:
                    return entry
        return None

    async def on_forward(self, caller: str, envelope: Envelope) -> Reply:
        timeout_s = min(envelope.timeout_s, _LONGEST_S)
        try:
            return await self._gateway.call(envelope.zone, calls.DELIVER, envelope, timeout_s)
        except UnreachableError as error:
            return Reply(silence=str(error))

    async def on_deliver(self, caller: Any, envelope: Envelope) -> Reply:
        router = self._router(envelope.for_stack)
        call = next((call for call in router.handlers if call.name == envelope.call), None)
        if not call or envelope.zone != self._zone:
            raise ProtocolError(
                f"{self._me} takes no call {envelope.call[:40]} for zone {envelope.zone[:63]}"
            )
        return Reply(
            wire.encode(await router.answer(call, caller, wire.decode(call.argument, envelope.argument)))
        )

    async def on_list_zones(self, caller: str, _: Nothing) -> ZoneRecords:
        directory = await self._gateway.synced_directory()
        return ZoneRecords(tuple(directory.zone_records.values()))

    def _router(self, for_stack: bool) -> Router:
        return self._for_stack if for_stack else self._for_zone
