"""The real transport: gRPC over mutual TLS."""

import asyncio
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import grpc
from cryptography import x509

from fogorch.core import channels, wire
from fogorch.core.addresses import Address
from fogorch.core.calls import Call
from fogorch.core.errors import FogorchError, UnreachableError
from fogorch.core.identity import Credentials, Identity, server_name
from node_agent.clock import Clock
from node_agent.cluster.transport import Peer, Router
from node_agent.routines import Routines

_IDLE_S = 60.0
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_connection_idle_ms", int(3 * _IDLE_S * 1000)),
]
_DOOR_ARGUMENT_BYTES = 64 * 1024

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(slots=True)
class _Link:
    channel: grpc.aio.Channel
    used_at: float
    silent_since: float | None = None


class GrpcTransport:
    """A channel that has been silent for `patience_s` is dropped. After a long outage TCP would otherwise
    sleep for up to two minutes before it noticed that the link is back.
    """

    def __init__(self, credentials: Credentials, listen: Address, clock: Clock, patience_s: float) -> None:
        self._credentials = credentials
        self._tls = channels.mutual_tls(credentials)
        self._listen = listen
        self._clock = clock
        self._patience_s = patience_s
        self._links: dict[Peer, _Link] = {}
        self._servers: list[grpc.aio.Server] = []
        self._routines = Routines(clock)

    async def serve(self, router: Router) -> None:
        await self._open(self._listen, router, mutual=True)
        if any(call.role is None for call in router.handlers):
            await self._open(self._listen.door, router, mutual=False)
        self._routines.keep(self._drop_idle_links)

    async def call(self, peer: Peer, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
        asked_at = self._clock.now()
        link = self._links.get(peer)
        if link is None:
            options = channels.channel_options(server_name(peer.name))
            link = self._links[peer] = _Link(
                grpc.aio.secure_channel(peer.address, self._tls, options), asked_at
            )
        link.used_at = asked_at
        method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = link.channel.unary_unary(call.path)
        try:
            reply = await method(wire.encode(argument), timeout=timeout_s)
        except grpc.aio.AioRpcError as failure:
            error = channels.error_from(failure.code(), failure.details(), peer.address)
            if isinstance(error, UnreachableError):
                link.silent_since = link.silent_since or asked_at
                waited = failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED
                if not waited or self._clock.now() - link.silent_since > self._patience_s:
                    self._drop(peer, link)
            raise error from None
        link.silent_since = None
        return wire.decode(call.reply, reply)

    async def stop_serving(self) -> None:
        for server in self._servers:
            await server.stop(grace=0.2)

    async def close(self) -> None:
        await self._routines.close()
        for link in self._links.values():
            await link.channel.close()

    async def _open(self, address: Address, router: Router, *, mutual: bool) -> None:
        limit = channels.MAX_ARGUMENT_BYTES if mutual else _DOOR_ARGUMENT_BYTES
        server = grpc.aio.server(options=[*_SERVER_OPTIONS, ("grpc.max_receive_message_length", limit)])
        for call in router.handlers:
            if (call.role is not None) == mutual:
                method: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(
                    partial(self._answer, router, call)
                )
                handler = grpc.method_handlers_generic_handler(
                    f"{wire.PACKAGE}.{call.service}", {call.name: method}
                )
                server.add_generic_rpc_handlers([handler])
        pem = {part: text.encode() for part, text in self._credentials.to_pem().items()}
        tls = grpc.ssl_server_credentials(
            [(pem["key"], pem["certificate"])],
            pem["authority"] if mutual else None,
            require_client_auth=mutual,
        )
        try:
            server.add_secure_port(str(address), tls)
        except RuntimeError:
            raise FogorchError(
                f"cannot listen on {address}: the port is in use (a signer takes two in a row), "
                "or the address is not this machine's"
            ) from None
        await server.start()
        self._servers.append(server)

    async def _answer(
        self,
        router: Router,
        call: Call[Any, Any],
        data: bytes,
        context: grpc.aio.ServicerContext[bytes, bytes],
    ) -> bytes:
        try:
            certificate = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
            caller = _identity_in(certificate) if certificate else None
            work = router.dispatch(call, caller, wire.decode(call.argument, data))
            return wire.encode(await asyncio.shield(work))
        except FogorchError as error:
            await context.abort(channels.status_of(error), str(error))

    def _drop(self, peer: Peer, link: _Link) -> None:
        if self._links.get(peer) is link:
            del self._links[peer]
            # Closing cancels calls in flight, so leave them time to reach their own deadlines.
            self._routines.spawn(link.channel.close(grace=_IDLE_S))

    async def _drop_idle_links(self) -> None:
        while True:
            await self._clock.sleep(_IDLE_S / 2)
            for peer, link in list(self._links.items()):
                if self._clock.now() - link.used_at > _IDLE_S:
                    self._drop(peer, link)


@lru_cache(maxsize=256)
def _identity_in(pem: bytes) -> Identity:
    return Identity.of(x509.load_pem_x509_certificate(pem))
