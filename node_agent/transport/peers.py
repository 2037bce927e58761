"""The one way in which the agent calls another process, or opens a stream to one.

A member of the zone is called by its name, and any other peer by its name and address: a contact of another
zone, a controller or a join endpoint. Nothing else uses the transport to send.
"""

import asyncio
import logging
from collections.abc import Iterable, KeysView, Sequence
from dataclasses import dataclass

from fogorch.errors import FogorchError, RevokedError, UnreachableError
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.pipes import Opening, Pipe
from fogorch.rpc.router import Router
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.keyring import Keyring
from node_agent.transport.interface import Peer, Transport

_SLOWEST_BYTES_PER_S = 16 * 1024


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
        """Emitted with the name of a member that says that this node's key is revoked."""

    def find(self, node: str) -> Peer:
        if node not in self._membership.members:
            raise UnreachableError(f"{node} is not a known member")
        return Peer(node, self._membership.address_of(node))

    @property
    def members(self) -> KeysView[str]:
        return self._membership.members.keys()

    def is_present(self, node: str) -> bool:
        return node in self._membership.present

    def timeout_s(self, size_bytes: int) -> float:
        """Allows for a slow link, because a fixed deadline would keep a large record out for good."""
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
        """Returns None if the member is silent, refuses, or answers with nonsense.

        A `patient` call waits longer while this node lags. Use it for a call that would otherwise be repeated
        and add to the load, and never for one that a lease or a user waits for.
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

    async def try_each(
        self, nodes: Sequence[str], call: Call[Q, R], argument: Q, timeout_s: float | None = None
    ) -> dict[str, R]:
        """Calls the nodes at once, and returns the replies by node, in the order of `nodes`."""
        replies = await asyncio.gather(*(self.try_call(node, call, argument, timeout_s) for node in nodes))
        return {node: reply for node, reply in zip(nodes, replies, strict=True) if reply}

    async def ask_each(
        self, nodes: Iterable[str], call: Call[Q, R], argument: Q, timeout_s: float | None = None
    ) -> tuple[dict[str, R], tuple[str, ...]]:
        """Returns the replies by node, and the nodes that gave none. It skips nodes known to be gone."""
        asked = sorted(nodes)
        found = await self.try_each(list(filter(self.is_present, asked)), call, argument, timeout_s)
        return found, tuple(node for node in asked if node not in found)
