"""Takes a stream one hop nearer to its node: directly within a zone, and otherwise through gateways."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from fogorch.errors import NotFoundError, ProtocolError, UnreachableError
from fogorch.rpc.pipes import Opening, Pipe
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.transport.interface import Peer
from node_agent.transport.peers import Peers
from node_agent.zones.gateway import Gateway

_MAX_HOPS = 3


@dataclass(eq=False, repr=False)
class StreamRelay:
    """`accept` is given the streams that end at this node."""

    _me: str
    _zone: str
    _timing: Timing
    _membership: Membership
    _peers: Peers
    _gateway: Gateway
    _accept: Callable[[Opening], Awaitable[Pipe]]

    async def open(self, opening: Opening) -> Pipe:
        if opening.zone == self._zone and opening.node in ("", self._me):
            return await self._accept(opening)
        if opening.hops >= _MAX_HOPS:
            raise ProtocolError("that stream has been passed on too often")
        timeouts = 1 if opening.zone == self._zone else 2 * (_MAX_HOPS - opening.hops)
        timeout_s = timeouts * self._timing.call_timeout_s
        for peer in await self._next_hops(opening):
            try:
                return await self._peers.open(peer, replace(opening, hops=opening.hops + 1), timeout_s)
            except UnreachableError:
                continue
        raise NotFoundError(f"{self._me} cannot reach {opening.node or f'zone {opening.zone}'}")

    async def _next_hops(self, opening: Opening) -> list[Peer]:
        if opening.zone == self._zone:
            return [self._peers.find(opening.node)] if opening.node in self._membership.members else []
        if not opening.hops and not self._membership.is_gateway:
            return [self._peers.find(node) for node in self._membership.gateways[:2]]
        return [Peer(contact.name, contact.address) for contact in await self._gateway.contacts(opening.zone)]
