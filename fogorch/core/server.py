"""Answers calls over gRPC and TLS. Shared by the agent and the controller."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, TypeVar

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fogorch.core import channels, wire
from fogorch.core.addresses import Address
from fogorch.core.calls import CONSOLE, TUNNEL, Call
from fogorch.core.channels import GrpcPipe
from fogorch.core.errors import DeniedError, FogorchError, ProtocolError
from fogorch.core.identity import Credentials, Identity
from fogorch.core.pipes import Chunk, Opening, Pipe, splice

_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_connection_idle_ms", 180_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # The callers of streams send them.
    ("grpc.keepalive_time_ms", 120_000),
]
_DOOR_ARGUMENT_BYTES = 64 * 1024

Q = TypeVar("Q")
R = TypeVar("R")


class Router:
    """Hands each call to its handler, if the caller's role and zone allow it."""

    def __init__(self, zone: str = "") -> None:
        self.handlers: dict[Call[Any, Any], Callable[[Any, Any], Awaitable[Any]]] = {}
        self.opener: Callable[[Opening], Awaitable[Pipe]] | None = None
        """For the calls that are streams."""
        self._identified: tuple[Call[Any, Any], ...] = ()
        self._zone = zone

    def add(self, call: Call[Q, R], handler: Callable[[str, Q], Awaitable[R]]) -> None:
        """The handler is given the caller's name and the argument."""
        self.handlers[call] = handler

    def add_identified(self, call: Call[Q, R], handler: Callable[[Identity, Q], Awaitable[R]]) -> None:
        """The handler is given all that the caller's certificate grants."""
        assert call.role
        self.handlers[call] = handler
        self._identified += (call,)

    def dispatch(self, call: Call[Q, R], caller: Identity | None, argument: Q) -> Awaitable[R]:
        self._check(call, caller)
        return self.handlers[call](
            caller if call in self._identified else caller.name if caller else "", argument
        )

    def open(
        self, call: Call[Chunk, Chunk], caller: Identity | None, opening: Opening | None
    ) -> Awaitable[Pipe]:
        self._check(call, caller)
        if not self.opener or not opening or (call is CONSOLE and not opening.session):
            raise ProtocolError("a stream must begin with an opening, and a user's with a session")
        return self.opener(opening)

    def _check(self, call: Call[Any, Any], caller: Identity | None) -> None:
        if call.role and not (caller and caller.role is call.role):
            who = f"the {caller.role} {caller.name}" if caller else "a caller without a certificate"
            raise DeniedError(f"{who} may not call {call.name}: that takes the role {call.role}")
        if caller and caller.zone != self._zone and call.stays_in_zone:
            raise DeniedError(f"{caller.name} may not call {call.name}: it is not of the zone {self._zone}")


async def listen(
    credentials: Credentials, address: Address, router: Router, *, mutual: bool = True
) -> grpc.aio.Server:
    """Serves the calls that need a certificate or, if not `mutual`, those that need none."""
    limit = channels.MAX_ARGUMENT_BYTES if mutual else _DOOR_ARGUMENT_BYTES
    server = grpc.aio.server(options=[*_SERVER_OPTIONS, ("grpc.max_receive_message_length", limit)])
    methods: dict[Call[Any, Any], grpc.RpcMethodHandler[bytes, bytes]] = {
        call: grpc.unary_unary_rpc_method_handler(partial(_answer, router, call)) for call in router.handlers
    }
    for call in (TUNNEL, CONSOLE) if router.opener else ():
        methods[call] = grpc.stream_stream_rpc_method_handler(partial(_stream, router, call))
    for call, method in methods.items():
        if (call.role is not None) == mutual:
            handler = grpc.method_handlers_generic_handler(
                f"{wire.PACKAGE}.{call.service}", {call.name: method}
            )
            server.add_generic_rpc_handlers([handler])
    if mutual:
        await _describe(server, sorted({f"{wire.PACKAGE}.{call.service}" for call in methods if call.role}))
    pem = {part: text.encode() for part, text in credentials.to_pem().items()}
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
    return server


async def _describe(server: grpc.aio.Server, services: list[str]) -> None:
    """gRPC's health and reflection, for any certificate of the cluster."""
    servicer = health.aio.HealthServicer()
    for service in services:
        await servicer.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    contract = wire.pool()
    contract.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME], server, contract)


async def _answer(
    router: Router,
    call: Call[Any, Any],
    data: bytes,
    context: grpc.aio.ServicerContext[bytes, bytes],
) -> bytes:
    try:
        work = router.dispatch(call, _caller(context), wire.decode(call.argument, data))
        return wire.encode(await asyncio.shield(work))
    except FogorchError as error:
        await context.abort(channels.status_of(error), str(error))


async def _stream(
    router: Router, call: Call[Chunk, Chunk], _: object, context: grpc.aio.ServicerContext[bytes, bytes]
) -> None:
    near = GrpcPipe(context)
    try:
        far = await router.open(call, _caller(context), (await near.read()).opening)
        with closing(far):
            await near.send(b"")
            await splice(near, far)
    except FogorchError as error:
        await context.abort(channels.status_of(error), str(error))


def _caller(context: grpc.aio.ServicerContext[bytes, bytes]) -> Identity | None:
    certificate = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
    return _identity_in(certificate) if certificate else None


@lru_cache(maxsize=256)
def _identity_in(pem: bytes) -> Identity:
    return Identity.of(x509.load_pem_x509_certificate(pem))
