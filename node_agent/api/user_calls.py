"""Lets a user ask any zone through any node, although that node may not ask for itself.

The user signs the call. This node finds the zones that it concerns. Each of those checks the user's role, and
encrypts its answer for that user, so a node gains nothing by keeping the call or by sending it again.
"""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any

from fogorch.codec import wire
from fogorch.errors import DeniedError, NotFoundError, ProtocolError, UnreachableError
from fogorch.records.backups import BackupPage
from fogorch.records.blobs import ImageQuery
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.envelopes import Outcome, UserAnswer, UserAnswers, UserCall, purpose_of
from fogorch.rpc.messages import Query
from fogorch.rpc.relaying import is_private
from fogorch.rpc.router import Router
from fogorch.security.handshake import Handshake, Hello
from fogorch.security.identity import Identity
from fogorch.security.signing import Signed
from fogorch.spec.names import suggestion
from node_agent.api.fleet_reports import REPORTS, is_slow
from node_agent.api.images import REGISTRY_TIMEOUT_S
from node_agent.gossip.broadcast import PAGE_BYTES
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient
from node_agent.zones.homes import HomeLocator


@dataclass(eq=False, repr=False)
class UserCalls:
    """`for_stack` answers for a stack's followers too, and `for_zone` for this zone alone."""

    _zone: str
    _keyring: Keyring
    _records: RecordStore
    _peers: Peers
    _zone_client: ZoneClient
    _homes: HomeLocator
    _for_zone: Router
    _for_stack: Router

    async def on_relay(self, caller: str, signed: Signed) -> UserAnswers:
        user, call, argument = self._read(signed)
        return await self._for_zone.filtered(call, user, argument, partial(self._relay, signed, call))

    async def on_answer_user(self, caller: str, signed: Signed) -> UserAnswer:
        outcome = await Outcome.of(self._answer(*self._read(signed)))
        handshake = Handshake(self._keyring.credentials)
        keys = handshake.finish(Hello(signed.certificate), purpose_of(signed), is_caller=False)
        return UserAnswer(handshake.hello, keys.encrypt(wire.encode(outcome)))

    async def on_unsigned(self, call: Call[Any, Any], user: Identity, argument: Any) -> Any:
        """Answers only what this zone can answer by its own right."""
        if call is calls.LOOK_UP or call in REPORTS:
            instance = self._records.instances.get(getattr(argument, "stack", ""))
            is_at_home = instance is not None and instance.is_home and not instance.request.deleted
            is_own = is_at_home or (
                not self._records.other_zones and getattr(argument, "zone", "") in ("", self._zone)
            )
        else:
            is_own = _zone_in(argument) in ("", self._zone)
        if not is_own:
            raise DeniedError("a call that may concern another zone must be signed; upgrade the client")
        return await self._answer(user, call, argument)

    def _read(self, signed: Signed) -> tuple[Identity, Call[Any, Any], Any]:
        entry = self._records.vouch(UserCall, signed)
        call = self._for_zone.named(entry.record.call)
        if not is_private(call):
            raise ProtocolError(f"{call.name} is not a call to relay")
        return entry.author, call, wire.decode(call.argument, entry.record.argument)

    async def _answer(self, user: Identity, call: Call[Any, Any], argument: Any) -> Any:
        is_about_stack = call in REPORTS and not _is_about_fleet(call, argument)
        return await (self._for_stack if is_about_stack else self._for_zone).dispatch(call, user, argument)

    async def _relay(self, signed: Signed, call: Call[Any, Any], argument: Any) -> UserAnswers:
        client = self._zone_client
        if _is_about_fleet(call, argument):
            zones, slow_s = await client.other_zones(), client.slow_s if is_slow(call, argument) else 0
            own, (others, unheard) = await asyncio.gather(
                self.on_answer_user("", signed), client.ask_each(zones, calls.ANSWER_USER, signed, slow_s)
            )
            return UserAnswers((own, *others.values()), unheard)
        zone, silent = await self._zone_for(call, argument)
        try:
            answer = await client.call(zone, calls.ANSWER_USER, signed, self._slow_s(argument))
        except UnreachableError as error:
            if call is calls.LOOK_UP:
                raise UnreachableError(f"{error}, and it is the home of {argument.stack}") from None
            if call not in REPORTS or argument.stack not in self._records.instances:
                raise
            answer = await self.on_answer_user("", signed)  # A follower knows much without its home.
        return UserAnswers((answer,), silent)

    async def _zone_for(self, call: Call[Any, Any], argument: Any) -> tuple[str, tuple[str, ...]]:
        """For a stack that seems to be new, it also returns the silent zones that might know better."""
        if call is calls.LOOK_UP:
            return await self._home_or_new(argument)
        if call not in REPORTS:
            return _zone_in(argument) or self._zone, ()
        home, silent = await self._homes.home_of(argument.stack)
        home = home or getattr(argument, "zone", "")  # The user may know what this zone has yet to hear.
        if not home and silent:
            raise UnreachableError(
                f"zone {silent[0]} does not answer, and no other knows a stack {argument.stack[:80]!r}"
            )
        return home or self._zone, ()

    async def _home_or_new(self, query: Query) -> tuple[str, tuple[str, ...]]:
        home, silent = await self._homes.home_of(query.stack)
        if not home and query.zone not in ("", self._zone):
            zones = [self._zone, *await self._zone_client.other_zones()]
            if query.zone not in zones:
                raise NotFoundError(f"there is no zone {query.zone[:80]!r}{suggestion(query.zone, zones)}")
        return home or query.zone or self._zone, silent

    def _slow_s(self, argument: object) -> float:
        if isinstance(argument, BackupPage):
            return self._peers.timeout_s(PAGE_BYTES)
        return REGISTRY_TIMEOUT_S if isinstance(argument, ImageQuery) else self._zone_client.slow_s


def _is_about_fleet(call: Call[Any, Any], argument: object) -> bool:
    return call in REPORTS and not getattr(argument, "stack", "")


def _zone_in(argument: Any) -> str:
    zone: str = argument.home if isinstance(argument, Request) else argument.zone
    return zone
