"""The real transport: gRPC over mutual TLS."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import grpc

from fogorch.codec import wire
from fogorch.errors import UnreachableError
from fogorch.rpc import channels
from fogorch.rpc.calls import TUNNEL, Call, Q, R
from fogorch.rpc.pipes import Chunk, Opening, Pipe
from fogorch.rpc.router import Router
from fogorch.rpc.server import listen
from fogorch.security.identity import ANY_SIGNER, Credentials, server_name
from fogorch.spec.addresses import Address
from node_agent.clock import Clock, sleep
from node_agent.routines import Routines
from node_agent.transport.interface import Peer

_IDLE_S = 60.0
_PATIENCES_PER_PING = 3


@dataclass(slots=True)
class _Link:
    channel: grpc.aio.Channel
    used_at: float
    answered_at: float = 0.0
    silent_since: float | None = None
    streams: int = 0


class GrpcTransport:
    """A channel that has been silent for `patience_s` is dropped.

    After a long outage TCP would otherwise sleep for up to two minutes before it noticed the recovery.
    """

    def __init__(self, credentials: Credentials, address: Address, clock: Clock, patience_s: float) -> None:
        self.calls: Counter[str] = Counter()
        self._credentials = credentials
        self._tls = channels.mutual_tls(credentials)
        self._address = address
        self._clock = clock
        self._patience_s = patience_s
        self._links: dict[Peer, _Link] = {}
        self._stream_links: dict[Peer, _Link] = {}
        """Streams have channels of their own, so that a bulk transfer never delays a probe."""
        self._retired: list[_Link] = []
        """Stream links that take no new streams."""
        self._servers: list[grpc.aio.Server] = []
        self._routines = Routines()

    async def serve(self, router: Router) -> None:
        self._servers.append(await listen(lambda: self._credentials, self._address, router))
        self._routines.keep(self._drop_idle_links)

    async def accept_joins(self, router: Router) -> None:
        address = self._address.join_endpoint
        self._servers.append(await listen(lambda: self._credentials, address, router, mutual=False))

    def renew(self, credentials: Credentials) -> None:
        """A channel would show the old certificate whenever it reconnects, so all are replaced."""
        self._credentials, self._tls = credentials, channels.mutual_tls(credentials)
        for peer, link in list(self._links.items()):
            self._drop(peer, link)
        self._retired += self._stream_links.values()
        self._stream_links = {}

    async def call(self, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        if peer.name == ANY_SIGNER:
            return await self._call_join_endpoint(peer.address, call, argument, timeout_s)
        asked_at = self._clock.now()
        self.calls[call.name] += 1
        link = self._links.get(peer)
        if link is None:
            options = channels.channel_options(server_name(peer.name))
            channel = grpc.aio.secure_channel(peer.address, self._tls, options)
            link = self._links[peer] = _Link(channel, asked_at)
        link.used_at = asked_at
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = link.channel.unary_unary(call.path)
        try:
            reply = await method(wire.encode(argument), timeout=timeout_s)
        except grpc.aio.AioRpcError as failure:
            error = channels.error_from(failure.code(), failure.details(), peer.address)
            if isinstance(error, UnreachableError) and failure.code() is not channels.RELAYED_SILENCE:
                link.silent_since = link.silent_since or max(asked_at, link.answered_at)
                waited = failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                if not waited or self._clock.now() - link.silent_since > self._patience_s:
                    self._drop(peer, link)
            raise error from None
        link.answered_at, link.silent_since = self._clock.now(), None
        return wire.decode(call.reply, reply)

    async def open(self, peer: Peer, opening: Opening, timeout_s: float) -> Pipe:
        if peer not in self._stream_links:
            options = channels.stream_options(server_name(peer.name), _PATIENCES_PER_PING * self._patience_s)
            self._stream_links[peer] = _Link(grpc.aio.secure_channel(peer.address, self._tls, options), 0)
        link = self._stream_links[peer]
        method: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = link.channel.stream_stream(TUNNEL.path)
        stream = method()
        link.streams += 1

        def let_go(is_complete: bool) -> None:
            link.streams, link.used_at = link.streams - 1, self._clock.now()
            if not is_complete:  # Otherwise the other end closes it, once it has passed on all that was sent.
                stream.cancel()
            else:
                self._routines.let_go(stream.code())

        pipe, is_accepted = channels.GrpcPipe(stream, peer.address, let_go), False
        try:
            async with asyncio.timeout(timeout_s):
                await pipe.write(Chunk(opening=opening))
                await pipe.read()
            is_accepted = True
        except TimeoutError:
            raise UnreachableError(f"{peer.address} did not answer in time") from None
        finally:
            if not is_accepted:
                pipe.close()
        return pipe

    async def stop_serving(self) -> None:
        for server in self._servers:
            await server.stop(grace=0.2)

    async def close(self) -> None:
        await self._routines.close()
        for link in (*self._links.values(), *self._stream_links.values(), *self._retired):
            await link.channel.close()

    async def _call_join_endpoint(
        self, join_endpoint: str, call: Call[Q, R], argument: Q, timeout_s: float
    ) -> R:
        tls, options = channels.join_tls(self._credentials.authority), channels.channel_options(ANY_SIGNER)
        async with grpc.aio.secure_channel(join_endpoint, tls, options) as channel:
            method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(call.path)
            try:
                return wire.decode(call.reply, await method(wire.encode(argument), timeout=timeout_s))
            except grpc.aio.AioRpcError as failure:
                raise channels.error_from(failure.code(), failure.details(), join_endpoint) from None

    def _drop(self, peer: Peer, link: _Link) -> None:
        if self._links.get(peer) is link:
            del self._links[peer]
            # Closing cancels calls in flight, so leave them time to reach their own deadlines.
            self._routines.spawn(link.channel.close(grace=_IDLE_S))

    async def _drop_idle_links(self) -> None:
        while True:
            await sleep(_IDLE_S / 2)
            for peer, link in list(self._links.items()):
                if self._clock.now() - link.used_at > _IDLE_S:
                    self._drop(peer, link)
            for peer, link in list(self._stream_links.items()):
                if not link.streams and self._clock.now() - link.used_at > _IDLE_S:
                    self._retired.append(self._stream_links.pop(peer))
            for link in [link for link in self._retired if not link.streams]:
                self._retired.remove(link)
                self._routines.spawn(link.channel.close(grace=_IDLE_S))
