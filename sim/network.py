"""A network that loses, delays and repeats messages, and can be cut anywhere.

A loss on one of the site graph's links delays a message until it has been sent again, as TCP would. A loss
under `NetworkConditions` is harsher: it fails the call.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Generator
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from fogorch.codec import wire
from fogorch.errors import FogorchError, UnreachableError
from fogorch.records.topology import Topology
from fogorch.rpc.calls import TUNNEL, Call, Q, R
from fogorch.rpc.pipes import Chunk, Opening, Pipe
from fogorch.rpc.router import Router
from fogorch.security.identity import ANY_SIGNER, Credentials, Identity, is_issued_by, to_der
from fogorch.spec.addresses import Address
from node_agent.clock import Clock
from node_agent.routines import Routines
from node_agent.transport.interface import Peer
from sim.loop import VirtualLoop
from sim.site_graph import SiteGraph

_SAMPLE = 31
_DONE = object()
_FRAMING, _HEADER_BYTES = 1.05, 200
_RESEND_S, _GIVE_UP_S = 0.2, 120


@dataclass(frozen=True, slots=True)
class NetworkConditions:
    """`loss` and `duplicates` are chances for each message, and each delay is drawn from `delay_s`."""

    delay_s: tuple[float, float] = (0.0005, 0.003)
    loss: float = 0.0
    duplicates: float = 0.0


@dataclass(slots=True)
class PendingCall:
    """A call that has no answer yet. Sizes are sampled, so its own is counted `stands_for` times."""

    caller: Identity | None
    source: str
    peer: Peer
    call: Call[Any, Any]
    stands_for: int
    deadline: float
    outcome: asyncio.Future[Any]


class SlowLink:
    """The one link between some nodes and all others, users included. Each direction has one queue.

    `carried_bytes` counts both directions, with what TCP, TLS and gRPC would add.
    """

    def __init__(self, inside: Collection[str], bytes_per_s: float) -> None:
        self.inside, self.bytes_per_s = inside, bytes_per_s
        self.carried_bytes = 0
        self.longest_wait_s = 0.0
        """The longest that a message has had to wait for those before it."""
        self._free_at = {True: 0.0, False: 0.0}

    def delay_s(self, source: str, target: str, size_bytes: int, now: float) -> float:
        """Queues a message, and returns how long it takes to cross."""
        if (is_inbound := target in self.inside) == (source in self.inside):
            return 0.0
        size_bytes = round(_FRAMING * size_bytes) + _HEADER_BYTES
        wait_s = max(0.0, self._free_at[is_inbound] - now)
        self._free_at[is_inbound] = now + wait_s + size_bytes / self.bytes_per_s
        self.carried_bytes += size_bytes
        self.longest_wait_s = max(self.longest_wait_s, wait_s)
        return self._free_at[is_inbound] - now


class Network:
    """With `encoded`, every message passes through protobuf as it would on a wire. That is slower."""

    def __init__(self, loop: VirtualLoop, rng: Random, *, encoded: bool = False) -> None:
        self.conditions = NetworkConditions()
        self.site_graph = SiteGraph(Topology("", 0))
        self.cuts: set[tuple[str, str]] = set()
        """No message gets from the first name to the second."""
        self.islands: list[Collection[str]] = []
        """No message gets onto an island or off it. Users are not at any site, so theirs still do."""
        self.slow_links: list[SlowLink] = []
        self.calls: Counter[str] = Counter()
        self.answered: Counter[str] = Counter()
        """How many calls each node has answered."""
        self.sent_bytes: Counter[str] = Counter()
        """The bytes of each kind of call, both ways. Unless messages are encoded, they are from a sample."""
        self.listeners: dict[str, SimTransport | None] = {}
        """By address. None is a machine with no agent, which refuses calls. Other addresses are silent."""
        self.tamper: Callable[[str, Call[Any, Any], bytes], bytes] | None = None
        """Rewrites encoded replies, given the name of the node that sends them."""
        self.loop = loop
        self._rng = rng
        self._encoded = encoded

    def call(
        self, caller: Identity | None, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float
    ) -> asyncio.Future[R]:
        loop, source = self.loop, caller.name if caller else ""
        count = self.calls[call.name] = self.calls[call.name] + 1
        stands_for = 1 if self._encoded or count < _SAMPLE * _SAMPLE else 0 if count % _SAMPLE else _SAMPLE
        pending = PendingCall(
            caller, source, peer, call, stands_for, loop.now + timeout_s, asyncio.Future(loop=loop)
        )
        self._send(pending, source, peer.name, self._arrive, argument)
        return pending.outcome

    async def open(
        self, caller: Identity, peer: Peer, call: Call[Chunk, Chunk], opening: Opening, timeout_s: float
    ) -> Pipe:
        """It takes a round trip. What then goes through the pipe takes no time, and is never lost."""
        listener = self.listeners.get(peer.address)
        trip_s = self.round_trip_s(caller.name, Address.parse(peer.address))
        await self.loop.sleep(timeout_s if trip_s is None else trip_s)
        if trip_s is None or not listener or not listener.router:
            raise UnreachableError(f"{peer.address} cannot be reached")
        return await listener.router.open(call, caller, opening)

    def slow_down(self, inside: Collection[str], bytes_per_s: float = math.inf) -> SlowLink:
        """Puts those nodes behind one link, while it is in `slow_links`. By default it only counts."""
        self.slow_links.append(link := SlowLink(inside, bytes_per_s))
        return link

    def reset_counts(self) -> None:
        for counter in (self.calls, self.answered, self.sent_bytes):
            counter.clear()

    def round_trip_s(self, source: str, address: Address) -> float | None:
        """The time of a TCP handshake. A host answers if it is at a site, or if a machine is on there."""
        listener = self.listeners.get(str(address))
        is_there = str(address) in self.listeners or address.host in self.site_graph.site_of
        target = listener.identity.name if listener else address.host
        route = self.site_graph.route(source, target)
        if not is_there or not route or self._is_cut(source, target) or self._is_cut(target, source):
            return None
        return 2 * (route.delay_s + self.conditions.delay_s[0])

    def _arrive(self, pending: PendingCall, argument: object) -> None:
        peer = pending.peer
        listener = self.listeners.get(peer.address)
        if listener and pending.caller and pending.call.roles and listener.finds_expired(pending.caller):
            refusal = UnreachableError(f"{peer.address} failed the TLS handshake")
            self._send(pending, peer.name, pending.source, _answer, refusal)
        elif listener and listener.router and listener.identity.name == peer.name:
            self.answered[peer.name] += 1
            handling = self._handle(pending, listener.router, argument)
            # Most handlers never wait, and a task for each would be a fifth of a run's cost.
            if (awaited := next(handling, _DONE)) is not _DONE:
                self._set_timer(pending)
                listener.handlers.spawn(_resume(handling, awaited))
        elif peer.address in self.listeners:
            refusal = UnreachableError(f"nothing listens at {peer.address}")
            self._send(pending, peer.name, pending.source, _answer, refusal)
        else:
            self._set_timer(pending)

    def _handle(self, pending: PendingCall, router: Router, argument: object) -> Generator[Any, None, None]:
        try:
            reply = yield from router.dispatch(pending.call, pending.caller, argument).__await__()
        except FogorchError as error:
            reply = type(error)(str(error))
        self._send(pending, pending.peer.name, pending.source, _answer, reply)

    def _send(
        self,
        pending: PendingCall,
        source: str,
        target: str,
        receive: Callable[[PendingCall, Any], None],
        message: object,
    ) -> None:
        conditions, random, route = self.conditions, self._rng.random, self.site_graph.route(source, target)
        if not route:
            return self._set_timer(pending)
        delay_s, loss, bytes_per_s = route
        data = b""
        if (pending.stands_for or bytes_per_s or self.slow_links) and not isinstance(message, FogorchError):
            data = wire.encode(message)
            self.sent_bytes[pending.call.name] += pending.stands_for * len(data)
            delay_s += len(data) / bytes_per_s if bytes_per_s else 0
            if self._encoded:
                data = self.tamper(source, pending.call, data) if self.tamper and receive is _answer else data
                try:
                    message = wire.decode(type(message), data)
                except FogorchError as error:
                    message, receive = error, _answer
        is_cut = (self.cuts or self.islands) and self._is_cut(source, target)
        if is_cut or (conditions.loss and random() < conditions.loss):
            return self._set_timer(pending)
        for link in self.slow_links:
            delay_s += link.delay_s(source, target, len(data), self.loop.now)
        resend_s = _RESEND_S + 2 * route.delay_s
        while loss and random() < loss and resend_s < _GIVE_UP_S:
            delay_s, resend_s = delay_s + resend_s, 2 * resend_s
        least_s, most_s = conditions.delay_s
        for _ in (1, 2) if conditions.duplicates and random() < conditions.duplicates else (1,):
            arrives_at = self.loop.now + delay_s + least_s + (most_s - least_s) * random()
            if arrives_at >= pending.deadline:
                self._set_timer(pending)
            self.loop.schedule(arrives_at, (receive, (pending, message)))
        return None

    def _set_timer(self, pending: PendingCall) -> None:
        """A call gets its timer only once it may need one."""
        self.loop.schedule(pending.deadline, (_time_out, (pending,)))

    def _is_cut(self, source: str, target: str) -> bool:
        is_placed = source in self.site_graph.site_of and target in self.site_graph.site_of
        islands = self.islands if is_placed else ()
        return (source, target) in self.cuts or any((source in i) != (target in i) for i in islands)


def _answer(pending: PendingCall, result: object) -> None:
    if pending.outcome.done():
        return
    if isinstance(result, FogorchError):
        pending.outcome.set_exception(result)
        pending.outcome.exception()  # Its caller may crash before it looks.
    else:
        pending.outcome.set_result(result)


def _time_out(pending: PendingCall) -> None:
    if not pending.outcome.done():
        _answer(pending, UnreachableError(f"{pending.peer.address} did not answer in time"))


async def _resume(work: Generator[Any, None, None], awaited: object) -> None:
    await _Resumed(work, awaited)


class _Resumed(NamedTuple):
    """Work that has run up to its first wait."""

    work: Generator[Any, None, None]
    awaited: object

    def __await__(self) -> Generator[Any, None, None]:
        try:
            yield self.awaited
        except asyncio.CancelledError as cancelled:
            with suppress(StopIteration):
                self.work.throw(cancelled)
            raise
        except Exception:  # noqa: BLE001
            pass  # The work finds it in what it awaited.
        yield from self.work


class SimTransport:
    _root = b""
    _chain: tuple[bytes, ...] = ()

    def __init__(self, network: Network, identity: Identity, address: str, clock: Clock) -> None:
        self.identity = identity
        self.router: Router | None = None
        self.handlers = Routines()
        self._network = network
        self._address = address
        self._clock = clock

    async def serve(self, router: Router) -> None:
        self.router = router
        self._network.listeners[self._address] = self

    async def accept_joins(self, router: Router) -> None:
        """Does nothing: calls to join arrive through the same router as all others."""

    def renew(self, credentials: Credentials) -> None:
        self.identity = credentials.identity
        self._root = to_der(credentials.root) if credentials.root else b""
        self._chain = (self.identity.certificate, *map(to_der, credentials.links))

    def finds_expired(self, other: Identity) -> bool:
        return other.expires_at < self._clock.wall()

    def call(self, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float) -> Awaitable[R]:
        if peer.name == ANY_SIGNER:
            host, port = Address.parse(peer.address)
            signer = self._network.listeners.get(address := str(Address(host, port - 1)))
            peer = Peer(signer.identity.name if signer else host, address)
        callee = self._network.listeners.get(peer.address)
        if callee and (self.finds_expired(callee.identity) or self._has_dropped_issuer_of(callee)):
            peer = peer._replace(name="")  # The handshake fails, as with a node of another name.
        return self._network.call(self.identity, peer, call, argument, timeout_s)

    async def open(self, peer: Peer, opening: Opening, timeout_s: float) -> Pipe:
        return await self._network.open(self.identity, peer, TUNNEL, opening, timeout_s)

    def _has_dropped_issuer_of(self, callee: "SimTransport") -> bool:
        return bool(self._root) and not any(is_issued_by(each, self._root) for each in callee._chain)

    async def stop_serving(self) -> None:
        self.router = None

    async def close(self) -> None:
        await self.handlers.close()
