"""Takes a stream one hop nearer to its node: directly within a zone, and otherwise through gateways."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from fogorch.errors import NotFoundError, ProtocolError, UnreachableError
from fogorch.rpc.pipes import Dial, Opening, Pipe
from fogorch.security.signing import Signed
from node_agent.membership.knowledge import Knowledge
from node_agent.transport.interface import Peer
from node_agent.zones.gateway import Gateway

_MAX_HOPS = 3


class StreamRelay:
    on_dial: Callable[[Dial, bool], Awaitable[Pipe]] | None = None
    """Also told whether any node of the zone will do."""
    on_session: Callable[[Signed], Awaitable[Pipe]] | None = None

    def __init__(self, knowledge: Knowledge, gateway: Gateway) -> None:
        self._k = knowledge
        self._gateway = gateway
        knowledge.router.opener = self.open

    async def open(self, opening: Opening) -> Pipe:
        k = self._k
        if opening.zone == k.zone and opening.node in ("", k.me):
            if opening.dial and self.on_dial:
                return await self.on_dial(opening.dial, not opening.node)
            if opening.session and self.on_session:
                return await self.on_session(opening.session)
            raise ProtocolError(f"{k.me} takes no such stream")
        if opening.hops >= _MAX_HOPS:
            raise ProtocolError("that stream has been passed on too often")
        timeout_s = k.timing.call_timeout_s * (
            1 if opening.zone == k.zone else 2 * (_MAX_HOPS - opening.hops)
        )
        for peer in await self._next_hops(opening):
            try:
                return await k.transport.open(peer, replace(opening, hops=opening.hops + 1), timeout_s)
            except UnreachableError:
                continue
        raise NotFoundError(f"{k.me} cannot reach {opening.node or f'zone {opening.zone}'}")

    async def _next_hops(self, opening: Opening) -> list[Peer]:
        k = self._k
        if opening.zone == k.zone:
            return [k.peer(opening.node)] if opening.node in k.membership.members else []
        if not opening.hops and not k.membership.is_gateway:
            return [k.peer(node) for node in k.membership.gateways[:2]]
        return [Peer(contact.name, contact.address) for contact in await self._gateway.contacts(opening.zone)]
