"""Answers the calls of other zones, each within a session that only its caller and one node here can read.

A session lives in memory, and a caller that finds it gone begins another. A relay can drop a call, or repeat
it for a while, as the network may.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.codec import wire
from fogorch.errors import ProtocolError, UnreachableError
from fogorch.rpc import calls
from fogorch.rpc.envelopes import Envelope, NodeCall, Outcome, Reply, session_id
from fogorch.rpc.router import Router
from fogorch.security.handshake import Hello, Keys
from fogorch.security.identity import Identity
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.transport.peers import Peers
from node_agent.zones.access import ZoneAccess
from node_agent.zones.gateway import Gateway
from node_agent.zones.handshakes import Handshakes

PURPOSE = b"calls"

_LONGEST_S = 100
_LATEST_S = 2 * _LONGEST_S
_SESSION_S = 3600
_MAX_SESSIONS = 8192


class _Session(NamedTuple):
    caller: Identity
    keys: Keys
    began_at: float


@dataclass(eq=False, repr=False)
class ZoneServer:
    _me: str
    _zone: str
    _timing: Timing
    _clock: Clock
    _membership: Membership
    _peers: Peers
    _gateway: Gateway
    _handshakes: Handshakes
    _access: ZoneAccess
    _for_zone: Router

    def __post_init__(self) -> None:
        self._sessions = OrderedDict[bytes, _Session]()
        """The oldest comes first."""

    async def on_forward(self, caller: str, envelope: Envelope) -> Reply:
        timeout_s = min(envelope.timeout_s, _LONGEST_S)
        try:
            return await self._gateway.call(envelope.zone, calls.DELIVER, envelope, timeout_s)
        except UnreachableError as error:
            return Reply(silence=str(error))

    async def on_deliver(self, relay: str, envelope: Envelope) -> Reply:
        if envelope.zone != self._zone:
            raise ProtocolError(f"{self._me} takes no calls for zone {envelope.zone[:63]}")
        if envelope.hello:
            return Reply(hello=self._begin(envelope.hello))
        if envelope.node != self._me:
            return await self._pass_on(envelope)
        if not (session := self._sessions.get(envelope.session)):
            return Reply()
        asked = wire.decode(NodeCall, session.keys.decrypt(envelope.data))
        age_s = self._clock.now() - session.began_at
        if age_s > min(_SESSION_S, asked.made_after_s + _LATEST_S):
            return Reply()
        outcome = await Outcome.of(self._answer(session.caller, asked))
        return Reply(session.keys.encrypt(wire.encode(outcome), in_reply_to=envelope.data))

    def _begin(self, hello: Hello) -> Hello:
        caller, answer, keys = self._handshakes.answer(hello, PURPOSE)
        sessions, now = self._sessions, self._clock.now()
        sessions[session_id(answer)] = _Session(caller, keys, now)
        while len(sessions) > _MAX_SESSIONS or now - next(iter(sessions.values())).began_at > _SESSION_S:
            sessions.popitem(last=False)
        return answer

    async def _pass_on(self, envelope: Envelope) -> Reply:
        """To the node that has the session. If that is gone, the caller should learn of it at once."""
        node, timeout_s = envelope.node, min(envelope.timeout_s, _LONGEST_S)
        if not self._membership.is_alive(node):
            return Reply()
        passing = asyncio.ensure_future(self._peers.try_call(node, calls.DELIVER, envelope, timeout_s))
        try:
            while not passing.done() and self._membership.is_alive(node):
                await asyncio.wait([passing], timeout=self._timing.probe_interval_s)
            return (passing.result() if passing.done() else None) or Reply()
        finally:
            passing.cancel()

    async def _answer(self, caller: Identity, asked: NodeCall) -> object:
        self._handshakes.check(caller)
        call = self._for_zone.named(asked.call)
        argument = wire.decode(call.argument, asked.argument)
        if caller.zone != self._zone and (instead := self._access.screen(caller, call, argument)):
            return instead
        return await self._for_zone.answer(call, caller, argument)
