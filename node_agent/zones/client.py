"""Calls between zones. They leave through the gateway, so no other node needs a way out.

Each is encrypted from the node that makes it to the one that answers it. The first call to a zone takes one
more round trip, in which the two agree on the keys of a session.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.codec import wire
from fogorch.errors import DeniedError, FogorchError, NotFoundError, ProtocolError, UnreachableError
from fogorch.records.members import NodeRecord, node_key
from fogorch.records.zones import CONTACTS, ZoneRecord, ZoneRecords
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.envelopes import Envelope, NodeCall, Outcome, Reply, session_id
from fogorch.rpc.messages import Nothing, Wanted
from fogorch.rpc.router import Router
from fogorch.security.handshake import Keys
from fogorch.security.identity import Identity
from fogorch.security.signing import Verified
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.gateway import Gateway
from node_agent.zones.handshakes import Handshakes
from node_agent.zones.server import PURPOSE

_AT_ONCE = 32
_SLOW_TIMEOUTS = 10


class _Place(NamedTuple):
    """A zone or, within this one, a node."""

    zone: str
    node: str = ""


class _Session(NamedTuple):
    node: Identity
    id: bytes
    keys: Keys
    began_at: float


@dataclass(eq=False, repr=False)
class ZoneClient:
    _zone: str
    _keyring: Keyring
    _timing: Timing
    _clock: Clock
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _gateway: Gateway
    _handshakes: Handshakes
    _for_zone: Router

    def __post_init__(self) -> None:
        self._sessions: dict[_Place, _Session] = {}

    @property
    def slow_s(self) -> float:
        """The extra time for a zone that has to ask other zones in turn."""
        return _SLOW_TIMEOUTS * self._timing.call_timeout_s

    async def call(self, zone: str, call: Call[Q, R], argument: Q, slow_s: float = 0) -> R:
        """`slow_s` is extra time, for a handler that does more than ask its own zone's nodes once."""
        if zone == self._zone:
            return await self._for_zone.answer(call, self._keyring.identity, argument)
        return await self._call(_Place(zone), call, argument, slow_s)

    async def call_slow(self, zone: str, call: Call[Q, R], argument: Q) -> R:
        """Calls a zone that may have to ask others in turn. An empty name stands for this zone."""
        return await self.call(zone or self._zone, call, argument, self.slow_s)

    async def call_node(self, node: str, call: Call[Q, R], argument: Q) -> R:
        """Has another node of this zone answer a slow call for the zone."""
        return await self._call(_Place(self._zone, node), call, argument, self.slow_s)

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

    async def on_list_zones(self, caller: str, _: Nothing) -> ZoneRecords:
        directory = await self._gateway.synced_directory()
        return ZoneRecords(tuple(directory.zone_records.values()))

    async def _call(self, to: _Place, call: Call[Q, R], argument: Q, slow_s: float) -> R:
        data = wire.encode(argument)
        timeout_s = self._peers.timeout_s(len(data)) + 2 * self._timing.call_timeout_s + slow_s
        try:
            outcome = await self._try(to, call, data, timeout_s) or await self._try(to, call, data, timeout_s)
        except FogorchError as error:  # Any relay can raise any error, so only an encrypted one is believed.
            raise UnreachableError(str(error)) from None
        if not outcome:
            raise UnreachableError(f"zone {to.zone} does not answer")
        return wire.decode(call.reply, outcome.result())

    async def _try(self, to: _Place, call: Call[Q, R], argument: bytes, timeout_s: float) -> Outcome | None:
        """Returns None if the session is over."""
        session = self._sessions.get(to) or await self._begin(to)
        asked = NodeCall(call.name, argument, round(self._clock.now() - session.began_at))
        data = session.keys.encrypt(wire.encode(asked))
        with suppress(DeniedError, ProtocolError):
            self._handshakes.check(session.node)
            envelope = Envelope(to.zone, timeout_s, node=session.node.name, session=session.id, data=data)
            if answer := (await self._send(to, envelope)).data:
                return wire.decode(Outcome, session.keys.decrypt(answer, in_reply_to=data))
        if self._sessions.get(to) is session:
            del self._sessions[to]
        return None

    async def _begin(self, to: _Place) -> _Session:
        begun, began_at = self._handshakes.begin(), self._clock.now()
        timeout_s = self._peers.timeout_s(2 * len(begun.hello.certificate)) + 2 * self._timing.call_timeout_s
        if not (answer := (await self._send(to, Envelope(to.zone, timeout_s, begun.hello))).hello):
            raise ProtocolError(f"zone {to.zone} did not finish the handshake")
        node, keys = self._handshakes.finish(begun, answer, PURPOSE, to.zone)
        return self._sessions.setdefault(to, _Session(node, session_id(answer), keys, began_at))

    async def _send(self, to: _Place, envelope: Envelope) -> Reply:
        if to.node:
            return await self._peers.call(to.node, calls.DELIVER, envelope, envelope.timeout_s)
        reply = await self.ask_gateway(calls.FORWARD, envelope, envelope.timeout_s)
        if reply.silence:
            raise UnreachableError(reply.silence)
        return reply
