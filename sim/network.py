"""A network that loses, delays and repeats messages, and can be cut anywhere.

It is harsher than TCP, which would send a lost message again: here each loss fails a call.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

from fogorch.core import wire
from fogorch.core.addresses import Address
from fogorch.core.calls import Call
from fogorch.core.errors import FogorchError, UnreachableError
from fogorch.core.identity import Identity
from fogorch.core.server import Router
from fogorch.core.topology import Topology
from node_agent.clock import Clock
from node_agent.cluster.transport import Peer
from node_agent.routines import Routines
from sim.terrain import Terrain

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Weather:
    """`loss` and `duplicates` are chances for each message, and each delay is drawn from `delay_s`."""

    delay_s: tuple[float, float] = (0.0005, 0.003)
    loss: float = 0.0
    duplicates: float = 0.0


class Network:
    """With `encoded`, every message passes through protobuf as it would on a wire. That is slower."""

    def __init__(self, rng: Random, *, encoded: bool = False) -> None:
        self.weather = Weather()
        self.terrain = Terrain(Topology("", 0))
        self.cuts: set[tuple[str, str]] = set()
        """No message gets from the first name to the second."""
        self.calls: Counter[str] = Counter()
        self.sent_bytes = 0
        """Counted only if messages are encoded."""
        self.listeners: dict[str, SimTransport | None] = {}
        """By address. None is a machine with no agent, which refuses calls. Other addresses are silent."""
        self.tamper: Callable[[str, Call[Any, Any], bytes], bytes] | None = None
        """Rewrites encoded replies, given the name of the node that sends them."""
        self._rng = rng
        self._encoded = encoded

    async def call(
        self, caller: Identity | None, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float
    ) -> R:
        loop, source = asyncio.get_running_loop(), caller.name if caller else ""
        outcome: asyncio.Future[Any] = loop.create_future()

        def conclude(result: object) -> None:
            if not outcome.done():
                outcome.set_result(result)

        async def handle(router: Router) -> None:
            try:
                reply = await router.dispatch(call, caller, self._carry(call, call.argument, argument))
                self._send(peer.name, source, conclude, self._carry(call, call.reply, reply, peer.name))
            except FogorchError as error:
                self._send(peer.name, source, conclude, type(error)(str(error)))

        def arrive(_: None) -> None:
            listener = self.listeners.get(peer.address)
            if listener and listener.router and listener.identity.name == peer.name:
                listener.handlers.spawn(handle(listener.router))
            elif peer.address in self.listeners:
                self._send(
                    peer.name, source, conclude, UnreachableError(f"nothing listens at {peer.address}")
                )

        self.calls[call.name] += 1
        self._send(source, peer.name, arrive, None)
        deadline = loop.call_later(timeout_s, conclude, None)
        try:
            result: R | FogorchError | None = await outcome
        finally:
            deadline.cancel()
        if result is None:
            raise UnreachableError(f"{peer.address} did not answer in time")
        if isinstance(result, FogorchError):
            raise result
        return result

    def round_trip_s(self, source: str, address: Address) -> float | None:
        """As a TCP handshake finds it. A host answers if the terrain has it, or if a machine is on there."""
        listener = self.listeners.get(str(address))
        is_there = str(address) in self.listeners or address.host in self.terrain.site_of
        target = listener.identity.name if listener else address.host
        way = self.terrain.way(source, target)
        if not is_there or not way or not self.cuts.isdisjoint([(source, target), (target, source)]):
            return None
        return 2 * (way.delay_s + self.weather.delay_s[0])

    def _send(self, source: str, target: str, receive: Callable[[Any], None], message: object) -> None:
        weather, rng = self.weather, self._rng
        way = self.terrain.way(source, target)
        if not way or (source, target) in self.cuts or (weather.loss and rng.random() < weather.loss):
            return
        for _ in range(2 if weather.duplicates and rng.random() < weather.duplicates else 1):
            asyncio.get_running_loop().call_later(
                way.delay_s + rng.uniform(*weather.delay_s), receive, message
            )

    def _carry(self, call: Call[Any, Any], kind: type[R], record: R, replier: str = "") -> R:
        if not self._encoded:
            return record
        data = wire.encode(record)
        self.sent_bytes += len(data)
        return wire.decode(kind, self.tamper(replier, call, data) if self.tamper and replier else data)


class SimTransport:
    def __init__(self, network: Network, identity: Identity, address: str, clock: Clock) -> None:
        self.identity = identity
        self.router: Router | None = None
        self.handlers = Routines(clock)
        self._network = network
        self._address = address

    async def serve(self, router: Router) -> None:
        self.router = router
        self._network.listeners[self._address] = self

    async def call(self, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        return await self._network.call(self.identity, peer, call, argument, timeout_s)

    async def stop_serving(self) -> None:
        self.router = None

    async def close(self) -> None:
        await self.handlers.close()
