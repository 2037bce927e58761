"""The seam between the agent and the network."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from fogorch.core.calls import Call
from fogorch.core.errors import DeniedError
from fogorch.core.identity import Identity

Q = TypeVar("Q")
R = TypeVar("R")


class Peer(NamedTuple):
    name: str
    address: str


class Router:
    """Hands each call to its handler, if the caller's role allows it."""

    def __init__(self) -> None:
        self.handlers: dict[Call[Any, Any], Callable[[str, Any], Awaitable[Any]]] = {}

    def add(self, call: Call[Q, R], handler: Callable[[str, Q], Awaitable[R]]) -> None:
        """The handler is given the caller's name and the argument."""
        self.handlers[call] = handler

    async def dispatch(self, call: Call[Q, R], caller: Identity | None, argument: Q) -> R:
        if call.role and not (caller and caller.role is call.role):
            who = f"the {caller.role} {caller.name}" if caller else "a caller without a certificate"
            raise DeniedError(f"{who} may not call {call.name}: that takes the role {call.role}")
        reply: R = await self.handlers[call](caller.name if caller else "", argument)
        return reply


class Transport(Protocol):
    """Proves the names at both ends. A call may be lost, late or repeated, and so may its reply."""

    async def serve(self, router: Router) -> None:
        """Starts to take calls. A handler runs to its end even if its caller gives up."""

    async def call(self, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        """Raises the handler's `FogorchError`, or `UnreachableError`."""

    async def stop_serving(self) -> None: ...

    async def close(self) -> None: ...
