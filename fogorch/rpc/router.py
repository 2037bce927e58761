"""Hands each call to its handler, if the caller's certificate allows it. It is checked at every call."""

from collections.abc import Awaitable, Callable, Collection, Container, Iterable
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from fogorch.errors import DeniedError, ProtocolError, RevokedError
from fogorch.rpc.calls import CONSOLE, READ_REVOCATION, Call, Q, R
from fogorch.rpc.pipes import Chunk, Opening, Pipe
from fogorch.security.identity import Identity, Role

ProviderFilter = Callable[[Call[Any, Any], Identity, Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]]


class Router:
    _streams: WeakKeyDictionary[Pipe, Identity] | None = None

    def __init__(
        self, zone: str = "", revoked: Container[str] = (), provider_filter: ProviderFilter | None = None
    ) -> None:
        """Each call of a provider goes through `provider_filter`. Without one, providers are refused."""
        self.revoked = revoked
        self.provider_filter = provider_filter
        self.opener: Callable[[Opening], Awaitable[Pipe]] | None = None
        self.handlers: dict[Call[Any, Any], Callable[[Any, Any], Awaitable[Any]]] = {}
        self._identified: tuple[Call[Any, Any], ...] = ()
        self.check_certificate: Callable[[Identity], None] = lambda _: None
        """Refuses what TLS has let in, and the authority no longer stands for."""
        self._zone = zone

    def add(self, call: Call[Q, R], handler: Callable[[str, Q], Awaitable[R]]) -> None:
        """The handler is given the caller's name and the argument."""
        self.handlers[call] = handler

    def add_identified(self, call: Call[Q, R], handler: Callable[[Identity, Q], Awaitable[R]]) -> None:
        """The handler is given all that the caller's certificate grants."""
        assert call.roles
        self.handlers[call] = handler
        self._identified += (call,)

    def add_each(self, calls: Iterable[Call[Any, Any]], handler: Callable[..., Awaitable[Any]]) -> None:
        """The handler is given the call first. `partial` would do too, in four times the memory."""
        self.handlers |= {call: MethodType(handler, call) for call in calls}

    def add_each_identified(
        self, calls: Collection[Call[Any, Any]], handler: Callable[..., Awaitable[Any]]
    ) -> None:
        self.add_each(calls, handler)
        self._identified += (*calls,)

    def named(self, name: str) -> Call[Any, Any]:
        if call := next((call for call in self.handlers if call.name == name), None):
            return call
        raise ProtocolError(f"{name[:40]} is not answered here")

    def add_streams(self, opener: Callable[[Opening], Awaitable[Pipe]]) -> None:
        self.opener = opener

    def dispatch(self, call: Call[Q, R], caller: Identity | None, argument: Q) -> Awaitable[R]:
        self.check(call, caller)
        return self.answer(call, caller, argument)

    def answer(self, call: Call[Q, R], caller: Identity | None, argument: Q) -> Awaitable[R]:
        """For a caller whose right to the call has been checked by other rules than its role."""
        handler = self.handlers.get(call)
        if not handler:
            raise ProtocolError(f"{call.name} is not answered here")
        who = caller if call in self._identified else caller.name if caller else ""
        if caller and caller.role is Role.PROVIDER and self.provider_filter:
            return self.provider_filter(call, caller, argument, lambda filtered: handler(who, filtered))
        return handler(who, argument)

    def filtered(
        self, call: Call[Q, Any], user: Identity, argument: Q, work: Callable[[Q], Awaitable[R]]
    ) -> Awaitable[R]:
        """Does `work` for a call that is answered elsewhere, unless the user may not make it."""
        self.check(call, user)
        if user.role is Role.PROVIDER and self.provider_filter:
            return self.provider_filter(call, user, argument, work)
        return work(argument)

    async def open(self, call: Call[Chunk, Chunk], caller: Identity | None, opening: Opening | None) -> Pipe:
        self.check(call, caller)
        if not self.opener or not opening or (call is CONSOLE and (opening.dial or not opening.session)):
            raise ProtocolError("a stream must begin with an opening, and a user's with a session alone")
        assert caller
        pipe = await self.opener(opening)
        if self._streams is None:
            self._streams = WeakKeyDictionary()
        self._streams[pipe] = caller
        self._close_if_refused(pipe, caller)
        return pipe

    def close_revoked_streams(self, *_: object) -> None:
        """Breaks the open streams of callers that have been revoked, or whom the authority has disowned."""
        for pipe, caller in list(self._streams.items()) if self._streams else ():
            self._close_if_refused(pipe, caller)

    def check(self, call: Call[Any, Any], caller: Identity | None) -> None:
        if not call.roles:
            return
        if (
            not caller
            or caller.role not in call.roles
            or (caller.role is Role.PROVIDER and not self.provider_filter)
        ):
            who = f"the {caller.role} {caller.name}" if caller else "a caller without a certificate"
            roles = " or ".join(sorted(call.roles))
            raise DeniedError(f"{who} may not call {call.name}: that takes the role {roles}")
        self.check_certificate(caller)
        if caller.key in self.revoked and call is not READ_REVOCATION:
            raise RevokedError.of(caller.role, caller.name)
        if caller.zone != self._zone and call.stays_in_zone:
            raise DeniedError(f"{caller.name} may not call {call.name}: it is not of the zone {self._zone}")

    def _close_if_refused(self, pipe: Pipe, caller: Identity) -> None:
        try:
            self.check_certificate(caller)
        except DeniedError:
            pipe.close()
        if caller.key in self.revoked:
            pipe.close()
