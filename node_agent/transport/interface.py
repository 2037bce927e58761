"""The seam between the agent and the network."""

from collections.abc import Awaitable
from typing import NamedTuple, Protocol

from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.pipes import Opening, Pipe
from fogorch.rpc.router import Router
from fogorch.security.identity import Credentials


class Peer(NamedTuple):
    name: str
    address: str


class Transport(Protocol):
    """Proves the names at both ends. A call may be lost, late or repeated, and so may its reply."""

    async def serve(self, router: Router) -> None:
        """Starts to take calls. A handler runs to its end even if its caller gives up."""

    async def accept_joins(self, router: Router) -> None:
        """Also takes the calls that need no certificate."""

    def renew(self, credentials: Credentials) -> None:
        """Shows these credentials from now on."""

    def call(self, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float) -> Awaitable[R]:
        """Raises the handler's `FogorchError`, or `UnreachableError`.

        A peer named `ANY_SIGNER` is a join endpoint, to which this node shows no certificate.
        """

    async def open(self, peer: Peer, opening: Opening, timeout_s: float) -> Pipe:
        """Returns once the stream has been accepted. Raises as `call` does."""

    async def stop_serving(self) -> None: ...

    async def close(self) -> None: ...
