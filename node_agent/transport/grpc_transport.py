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
    users: int = 0
    """The calls or streams that are under way. The channel is closed only when there are none."""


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
        """Links that take no new calls or streams."""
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
        self._retired += (*self._links.values(), *self._stream_links.values())
        self._links, self._stream_links = {}, {}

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
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = link.channel.unary_unary(call.path)
        link.users += 1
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
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # That is how gRPC says that this end has closed the channel.
            raise UnreachableError(f"the channel to {peer.address} has been closed") from None
        finally:
            self._release(link)
        link.answered_at, link.silent_since = self._clock.now(), None
        return wire.decode(call.reply, reply)

    async def open(self, peer: Peer, opening: Opening, timeout_s: float) -> Pipe:
        if peer not in self._stream_links:
            options = channels.stream_options(server_name(peer.name), _PATIENCES_PER_PING * self._patience_s)
            self._stream_links[peer] = _Link(grpc.aio.secure_channel(peer.address, self._tls, options), 0)
        link = self._stream_links[peer]
        method: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = link.channel.stream_stream(TUNNEL.path)
        stream = method()
        link.users += 1

        def let_go(is_complete: bool) -> None:
            self._release(link)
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

    def _release(self, link: _Link) -> None:
        link.users, link.used_at = link.users - 1, self._clock.now()

    def _drop(self, peer: Peer, link: _Link) -> None:
        if self._links.get(peer) is link:
            self._retired.append(self._links.pop(peer))
            self._routines.spawn(self._close_retired())

    async def _drop_idle_links(self) -> None:
        while True:
            await sleep(_IDLE_S / 2)
            for links in (self._links, self._stream_links):
                for peer, link in list(links.items()):
                    if not link.users and self._clock.now() - link.used_at > _IDLE_S:
                        self._retired.append(links.pop(peer))
            self._routines.spawn(self._close_retired())

    async def _close_retired(self) -> None:
        """The grace is for a stream that has ended here, and whose last bytes are still on their way."""
        unused = [link for link in self._retired if not link.users]
        self._retired = [link for link in self._retired if link.users]
        await asyncio.gather(*(link.channel.close(grace=_IDLE_S) for link in unused))
