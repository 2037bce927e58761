"""A network that loses, delays and repeats messages, and can be cut anywhere.

A loss on one of the terrain's links costs a message the time to be sent again, as TCP would have it. The
weather is harsher: each of its losses fails a call.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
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

_SAMPLE = 31
_RESEND_S, _GIVE_UP_S = 0.2, 120

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Weather:
    """`loss` and `duplicates` are chances for each message, and each delay is drawn from `delay_s`."""

    delay_s: tuple[float, float] = (0.0005, 0.003)
    loss: float = 0.0
    duplicates: float = 0.0


@dataclass(slots=True)
class _Trip:
    """One call, there and back. Its size counts for `stands_for` calls."""

    loop: asyncio.AbstractEventLoop
    caller: Identity | None
    source: str
    peer: Peer
    call: Call[Any, Any]
    stands_for: int
    outcome: asyncio.Future[Any]


class Network:
    """With `encoded`, every message passes through protobuf as it would on a wire. That is slower."""

    def __init__(self, rng: Random, *, encoded: bool = False) -> None:
        self.weather = Weather()
        self.terrain = Terrain(Topology("", 0))
        self.cuts: set[tuple[str, str]] = set()
        """No message gets from the first name to the second."""
        self.islands: list[Collection[str]] = []
        """No message gets onto one or off it, but for those of users, who are not on the terrain."""
        self.calls: Counter[str] = Counter()
        self.answered: Counter[str] = Counter()
        """By node."""
        self.sent_bytes: Counter[str] = Counter()
        """By call, both ways. Unless messages are encoded, it is estimated from a sample of them."""
        self.listeners: dict[str, SimTransport | None] = {}
        """By address. None is a machine with no agent, which refuses calls. Other addresses are silent."""
        self.tamper: Callable[[str, Call[Any, Any], bytes], bytes] | None = None
        """Rewrites encoded replies, given the name of the node that sends them."""
        self._rng = rng
        self._encoded = encoded

    async def call(
        self, caller: Identity | None, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float
    ) -> R:
        loop = asyncio.get_running_loop()
        count = self.calls[call.name] = self.calls[call.name] + 1
        stands_for = 1 if self._encoded or count < _SAMPLE**2 else 0 if count % _SAMPLE else _SAMPLE
        trip = _Trip(
            loop, caller, caller.name if caller else "", peer, call, stands_for, loop.create_future()
        )
        self._send(trip, trip.source, peer.name, self._arrive, argument)
        deadline = loop.call_later(timeout_s, _conclude, trip, None)
        try:
            result: R | FogorchError | None = await trip.outcome
        finally:
            deadline.cancel()
        if result is None:
            raise UnreachableError(f"{peer.address} did not answer in time")
        if isinstance(result, FogorchError):
            raise type(result)(str(result))
        return result

    def reset_counts(self) -> None:
        for counter in (self.calls, self.answered, self.sent_bytes):
            counter.clear()

    def round_trip_s(self, source: str, address: Address) -> float | None:
        """As a TCP handshake finds it. A host answers if the terrain has it, or if a machine is on there."""
        listener = self.listeners.get(str(address))
        is_there = str(address) in self.listeners or address.host in self.terrain.site_of
        target = listener.identity.name if listener else address.host
        way = self.terrain.way(source, target)
        if not is_there or not way or self._is_cut(source, target) or self._is_cut(target, source):
            return None
        return 2 * (way.delay_s + self.weather.delay_s[0])

    def _arrive(self, trip: _Trip, argument: object) -> None:
        peer = trip.peer
        listener = self.listeners.get(peer.address)
        if listener and listener.router and listener.identity.name == peer.name:
            self.answered[peer.name] += 1
            listener.handlers.spawn(self._handle(trip, listener.router, argument))
        elif peer.address in self.listeners:
            refusal = UnreachableError(f"nothing listens at {peer.address}")
            self._send(trip, peer.name, trip.source, _conclude, refusal)

    async def _handle(self, trip: _Trip, router: Router, argument: object) -> None:
        try:
            reply = await router.dispatch(trip.call, trip.caller, argument)
            self._send(trip, trip.peer.name, trip.source, _conclude, reply)
        except FogorchError as error:
            self._send(trip, trip.peer.name, trip.source, _conclude, type(error)(str(error)))

    def _send(
        self, trip: _Trip, source: str, target: str, receive: Callable[[_Trip, Any], None], message: object
    ) -> None:
        weather, random, way = self.weather, self._rng.random, self.terrain.way(source, target)
        if not way:
            return
        delay_s = way.delay_s
        if (trip.stands_for or way.bytes_per_s) and not isinstance(message, FogorchError):
            data = wire.encode(message)
            self.sent_bytes[trip.call.name] += trip.stands_for * len(data)
            delay_s += len(data) / way.bytes_per_s if way.bytes_per_s else 0
            if self._encoded:
                data = self.tamper(source, trip.call, data) if self.tamper and receive is _conclude else data
                message = wire.decode(type(message), data)
        if (self.cuts or self.islands) and self._is_cut(source, target):
            return
        if weather.loss and random() < weather.loss:
            return
        resend_s = _RESEND_S + 2 * way.delay_s
        while way.loss and random() < way.loss and resend_s < _GIVE_UP_S:
            delay_s, resend_s = delay_s + resend_s, 2 * resend_s
        least_s, most_s = weather.delay_s
        for _ in range(2 if weather.duplicates and random() < weather.duplicates else 1):
            trip.loop.call_later(delay_s + least_s + (most_s - least_s) * random(), receive, trip, message)

    def _is_cut(self, source: str, target: str) -> bool:
        is_placed = source in self.terrain.site_of and target in self.terrain.site_of
        islands = self.islands if is_placed else ()
        return (source, target) in self.cuts or any((source in i) != (target in i) for i in islands)


def _conclude(trip: _Trip, result: object) -> None:
    if not trip.outcome.done():
        trip.outcome.set_result(result)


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
