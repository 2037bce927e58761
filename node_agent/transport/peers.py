"""The one way in which the agent calls another process, or opens a stream to one.

A member of the zone is called by its name, and any other peer by its name and address: a contact of another
zone, a controller or a join endpoint. Nothing else uses the transport to send.
"""

import asyncio
import logging
from collections.abc import Iterable, KeysView
from dataclasses import dataclass
from typing import TypeVar

from fogorch.errors import FogorchError, RevokedError, UnreachableError
from fogorch.rpc.calls import Call
from fogorch.rpc.pipes import Opening, Pipe
from fogorch.rpc.router import Router
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.keyring import Keyring
from node_agent.transport.interface import Peer, Transport

_SLOWEST_BYTES_PER_S = 16 * 1024

Q = TypeVar("Q")
R = TypeVar("R")

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Peers:
    _keyring: Keyring
    _timing: Timing
    _membership: Membership
    _router: Router
    _transport: Transport

    def __post_init__(self) -> None:
        self.revocation_claimed: Signal[[str]] = Signal()
        """With a member that says that this node's key is revoked."""

    def find(self, node: str) -> Peer:
        if node not in self._membership.members:
            raise UnreachableError(f"{node} is not a known member")
        return Peer(node, self._membership.members[node].record.address)

    @property
    def members(self) -> KeysView[str]:
        return self._membership.members.keys()

    def is_present(self, node: str) -> bool:
        return node in self._membership.present

    def timeout_s(self, size_bytes: int) -> float:
        """Long enough for a slow link: a fixed deadline would keep a large record out for good."""
        return self._timing.call_timeout_s + size_bytes / _SLOWEST_BYTES_PER_S

    async def call(self, to: str | Peer, call: Call[Q, R], argument: Q, timeout_s: float | None = None) -> R:
        """A call to this node's own name stays off the network."""
        if to == self._membership.me:
            return await self._router.dispatch(call, self._keyring.identity, argument)
        peer = self.find(to) if isinstance(to, str) else to
        return await self._transport.call(peer, call, argument, timeout_s or self._timing.call_timeout_s)

    async def open(self, to: Peer, opening: Opening, timeout_s: float) -> Pipe:
        return await self._transport.open(to, opening, timeout_s)

    async def try_call(
        self,
        node: str,
        call: Call[Q, R],
        argument: Q,
        timeout_s: float | None = None,
        *,
        patient: bool = False,
    ) -> R | None:
        """For callers to whom a member's silence, refusal and nonsense are all the same.

        A `patient` call waits longer while this node lags. That is for one that would otherwise be made
        again, and so add to the work. It is not for one on which a lease or a user waits.
        """
        if patient:
            timeout_s = (timeout_s or self._timing.call_timeout_s) + self._membership.grace_s
        try:
            return await self.call(node, call, argument, timeout_s)
        except FogorchError as error:
            if isinstance(error, RevokedError):
                self.revocation_claimed.emit(node)
            level = logging.DEBUG if isinstance(error, UnreachableError) else logging.WARNING
            log.log(level, "%s on %s failed: %s", call.name, node, error)
            return None

    async def ask_each(
        self, nodes: Iterable[str], call: Call[Q, R], argument: Q, timeout_s: float | None = None
    ) -> tuple[dict[str, R], tuple[str, ...]]:
        """The replies by node, and the nodes that gave none. Those known to be away are not called."""
        asked = sorted(nodes)
        present = list(filter(self.is_present, asked))
        replies = await asyncio.gather(*(self.try_call(node, call, argument, timeout_s) for node in present))
        found = {node: reply for node, reply in zip(present, replies, strict=True) if reply}
        return found, tuple(node for node in asked if node not in found)
