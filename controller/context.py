"""What all of a controller's services share: who it is, its clock, and its way to the database."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from controller.database import Database, Records
from fogorch.codec import wire
from fogorch.errors import RevokedError
from fogorch.learning.federated.messages import LONGEST_WAIT_S
from fogorch.learning.federated.transfers import PIECE_BYTES, Ticket, read_ticket
from fogorch.records.revocations import Revocation
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.router import Router
from fogorch.security.identity import Credentials, Identity, Role
from fogorch.security.signing import Signed, Trust

Offload = Callable[[Callable[[], Any]], Awaitable[Any]]

_POLL_S = 1.0
"""Changes that another controller has made are noticed only by polling."""


@dataclass(eq=False, repr=False)
class Context:
    """`_store` runs one transaction at a time off the event loop, and `_compute` does so for arithmetic."""

    _credentials: Credentials
    _database: Database
    wall: Callable[[], float]
    _store: Offload
    _compute: Offload
    _on_unknown_issuer: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.name = self._credentials.identity.name
        self.trust = Trust.of(self._credentials)
        self.revoked: set[str] = set()
        """The revoked keys that have been read from the database so far."""
        self.router = Router(
            revoked=self.revoked, provider_filter=lambda call, caller, argument, handler: handler(argument)
        )
        self.router.check_certificate = self._check_certificate
        self._changes: dict[str, set[asyncio.Event]] = {}
        self._database.prepare(self.trust.cluster)

    def sign(self, record: object) -> Signed:
        return self.trust.sign(record, self._credentials)

    async def transact(self, work: Callable[[Records], R], caller: Identity | None = None) -> R:
        def transaction() -> R:
            with self._database.transaction() as records:
                if caller and records.get(Revocation, caller.key):
                    raise RevokedError.of(caller.role, caller.name)
                return work(records)

        result: R = await self._store(transaction)
        return result

    async def compute(self, work: Callable[[], R], size_bytes: int) -> R:
        """For small models, a thread would cost more than it saves."""
        result: R = work() if size_bytes <= 2 * PIECE_BYTES else await self._compute(work)
        return result

    def answer(
        self,
        call: Call[Q, R],
        handler: Callable[[Records, Identity, Q], R],
        on_change: Callable[[str], None] | None = None,
    ) -> None:
        """The call is one transaction. With `on_change`, the call is logged and that function is run."""

        async def handle(caller: Identity, argument: Q) -> R:
            wire.require_known(argument)
            reply = await self.transact(lambda records: handler(records, caller, argument), caller)
            if on_change:
                name = getattr(argument, "federation", "") or getattr(argument, "name", "")
                self.log(name, call, caller)
                on_change(name)
            return reply

        self.router.add_identified(call, handle)

    def log(self, name: str, call: Call[Any, Any], caller: Identity) -> None:
        logging.getLogger(__name__).info("%s: %s by %s", name, call.name, caller.name)

    def announce(self, topic: str) -> None:
        for changed in self._changes.get(topic, ()):
            changed.set()

    async def await_news(
        self,
        topic: str,
        wait_s: float,
        caller: Identity,
        look: Callable[[Records], R],
        is_news: Callable[[R], object],
    ) -> R:
        """Returns what `look` finds, as soon as that is news or the time is up."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        deadline, waiting = loop.time() + min(wait_s, LONGEST_WAIT_S), self._changes.setdefault(topic, set())
        waiting.add(changed)
        try:
            while not is_news(found := await self.transact(look, caller)) and loop.time() < deadline:
                await pause(changed, min(_POLL_S, deadline - loop.time()))
            return found
        finally:
            waiting.remove(changed)
            if not waiting:
                del self._changes[topic]

    def user_behind(self, node: Identity, signed: Signed | None) -> tuple[Identity, Ticket]:
        """The user whom a node acts for."""
        ticket, _ = read_ticket(self.trust, signed, node.zone)
        if ticket.holder in self.revoked:
            raise RevokedError.of("user", ticket.user)
        return replace(node, role=Role.PARTICIPANT, name=ticket.user, key=ticket.holder), ticket

    def _check_certificate(self, caller: Identity) -> None:
        """A caller that has renewed is the first sign that the authority has a new key."""
        if caller.certificate and not self.trust.generation_of(caller.certificate):
            self._on_unknown_issuer()
        self.trust.check_caller(caller)


async def pause(event: asyncio.Event, duration_s: float) -> None:
    """Sleeps, but no longer than until the event is set. Then it clears the event."""
    timer = asyncio.get_running_loop().call_later(duration_s, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()
