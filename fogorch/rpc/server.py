"""Answers calls over gRPC and TLS. Shared by the agent and the controller."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import lru_cache, partial
from typing import Any

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fogorch.codec import wire
from fogorch.errors import FogorchError
from fogorch.rpc import channels
from fogorch.rpc.calls import CONSOLE, LIST_CONTACTS, TUNNEL, Call
from fogorch.rpc.channels import GrpcPipe
from fogorch.rpc.pipes import Chunk, splice
from fogorch.rpc.router import Router
from fogorch.rpc.throttle import Rate, Throttle
from fogorch.security.identity import Credentials, Identity, Role
from fogorch.spec.addresses import Address

NODE_RATE = Rate(2000, 5000)
USER_RATE = Rate(100, 500)
JOIN_RATE = Rate(10, 50)

_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_connection_idle_ms", 180_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # The callers of streams send them.
    ("grpc.keepalive_time_ms", 120_000),
]
_STREAMS = (TUNNEL, CONSOLE)
_JOIN_ARGUMENT_BYTES = 64 * 1024

Context = grpc.aio.ServicerContext[bytes, bytes]


async def listen(
    credentials: Callable[[], Credentials],
    address: Address,
    router: Router,
    *,
    mutual: bool = True,
    user_rate: Rate = USER_RATE,
) -> grpc.aio.Server:
    """Serves the calls that need a certificate or, if not `mutual`, those that need none.

    Each new connection is shown what `credentials` returns then.
    """
    limit = channels.MAX_ARGUMENT_BYTES if mutual else _JOIN_ARGUMENT_BYTES
    dispatcher = _Dispatcher(credentials, router, user_rate, mutual=mutual)
    server = grpc.aio.server(options=[*_SERVER_OPTIONS, ("grpc.max_receive_message_length", limit)])
    server.add_generic_rpc_handlers([dispatcher])
    if mutual:
        await _describe(server, sorted({f"{wire.PACKAGE}.{call.service}" for call in dispatcher.calls}))
    try:
        server.add_secure_port(str(address), _tls(credentials, mutual=mutual))
    except RuntimeError:
        raise FogorchError(
            f"cannot listen on {address}: the port is in use (a signer takes two in a row), "
            "or the address is not this machine's"
        ) from None
    await server.start()
    return server


def _tls(credentials: Callable[[], Credentials], *, mutual: bool) -> grpc.ServerCredentials:
    shown = None

    def if_renewed() -> Any:
        nonlocal shown
        before, shown = shown, credentials()
        if shown is before:
            return None
        pem = {part: text.encode() for part, text in shown.to_pem().items()}
        return grpc.ssl_server_certificate_configuration(
            [(pem["key"], pem["certificate"])], pem["authority"] if mutual else None
        )

    return grpc.dynamic_ssl_server_credentials(if_renewed(), if_renewed, require_client_authentication=mutual)


async def _describe(server: grpc.aio.Server, services: list[str]) -> None:
    """Offers gRPC's health and reflection to any certificate of the cluster."""
    servicer = health.aio.HealthServicer()
    for service in services:
        await servicer.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    contract = wire.pool()
    contract.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME], server, contract)


class _Dispatcher(grpc.GenericRpcHandler):
    """Checks the caller first, so that a call that is refused is never decoded."""

    def __init__(
        self, credentials: Callable[[], Credentials], router: Router, user_rate: Rate, *, mutual: bool
    ) -> None:
        self._credentials = credentials
        self._user_rate = user_rate
        self._router = router
        self._mutual = mutual
        self._throttle = Throttle(time.monotonic)
        self._methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}

    @property
    def calls(self) -> list[Call[Any, Any]]:
        known = [*self._router.handlers, *(_STREAMS if self._router.opener else ())]
        return [call for call in known if bool(call.roles) == self._mutual]

    def service(
        self, handler_call_details: grpc.HandlerCallDetails
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """Handlers are looked up late, since a node can become a signer while it runs."""
        path = handler_call_details.method
        if path not in self._methods:
            for call in (call for call in self.calls if call.path == path):
                self._methods[path] = (
                    grpc.stream_stream_rpc_method_handler(partial(self.stream, call))
                    if call in _STREAMS
                    else grpc.unary_unary_rpc_method_handler(partial(self.answer, call))
                )
        return self._methods.get(path)

    async def answer(self, call: Call[Any, Any], data: bytes, context: Context) -> bytes:
        try:
            work = self._router.dispatch(call, self._admit(call, context), wire.decode(call.argument, data))
            if call is LIST_CONTACTS and (own := self._credentials()).rotation:
                context.set_trailing_metadata(((channels.ROTATION_HEADER, channels.rotation_mark(own)),))
            if isinstance(reply := await asyncio.shield(_outcome(work)), FogorchError):
                raise reply
            return wire.encode(reply)
        except FogorchError as error:
            await context.abort(channels.status_of(error), str(error))

    async def stream(self, call: Call[Chunk, Chunk], _: object, context: Context) -> None:
        near = GrpcPipe(context)
        try:
            caller = self._admit(call, context)
            far = await self._router.open(call, caller, (await near.read()).opening)
            with closing(far):
                await near.send(b"")
                await splice(near, far)
            self._router.check(call, caller)  # Its key may have been revoked meanwhile.
        except FogorchError as error:
            await context.abort(channels.status_of(error), str(error))

    def _admit(self, call: Call[Any, Any], context: Context) -> Identity | None:
        certificate = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
        caller = _identity_in(certificate) if certificate else None
        if caller:
            self._throttle.admit(caller.key, NODE_RATE if caller.role is Role.NODE else self._user_rate)
        else:
            self._throttle.admit(context.peer().rpartition(":")[0], JOIN_RATE)
        self._router.check(call, caller)
        return caller


@lru_cache(maxsize=256)
def _identity_in(pem: bytes) -> Identity:
    return Identity.of(x509.load_pem_x509_certificate(pem))


async def _outcome(work: Awaitable[object]) -> object:
    """Returns a refusal too, since asyncio would log it as a bug if the caller has gone by then."""
    try:
        return await work
    except FogorchError as error:
        return error
