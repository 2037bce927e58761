"""How gRPC is set up, and how errors cross it. Shared by the agent and the client."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fogorch.codec import wire
from fogorch.errors import (
    BusyError,
    DeniedError,
    EngineError,
    FogorchError,
    InputError,
    NotFoundError,
    ProtocolError,
    RevokedError,
    StoreError,
    UnreachableError,
)
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.pipes import Chunk
from fogorch.security.identity import Credentials

MAX_ARGUMENT_BYTES = 8 * 1024 * 1024
MAX_REPLY_BYTES = 64 * 1024 * 1024
ROTATION_HEADER = "fogorch-rotation"
"""With the reply to a client's ping, a node says here which rotation of the authority's key it has seen."""

RELAYED_SILENCE = grpc.StatusCode.DATA_LOSS
"""The node that was called has answered, but one that it had to ask has not."""

_CODES: dict[type[FogorchError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.FAILED_PRECONDITION,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    ProtocolError: grpc.StatusCode.INVALID_ARGUMENT,
    StoreError: grpc.StatusCode.ABORTED,
    EngineError: grpc.StatusCode.OUT_OF_RANGE,
    RevokedError: grpc.StatusCode.UNAUTHENTICATED,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnreachableError: RELAYED_SILENCE,
}
_ERRORS = {code: kind for kind, code in _CODES.items()}


def mutual_tls(credentials: Credentials) -> grpc.ChannelCredentials:
    pem = {part: text.encode() for part, text in credentials.to_pem().items()}
    return grpc.ssl_channel_credentials(pem.get("root", pem["authority"]), pem["key"], pem["certificate"])


def rotation_mark(credentials: Credentials) -> str:
    return hashlib.sha256(credentials.rotation).hexdigest()[:32]


def join_tls(authority: x509.Certificate) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(authority.public_bytes(Encoding.PEM))


def channel_options(server_name: str) -> list[tuple[str, Any]]:
    return [
        ("grpc.ssl_target_name_override", server_name),
        ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.service_config_disable_resolution", 1),
        # A new channel must mean a new connection: that is how a dead one is left behind.
        ("grpc.use_local_subchannel_pool", 1),
    ]


def stream_options(server_name: str, patience_s: float) -> list[tuple[str, Any]]:
    """A stream has no deadline, so only pings show that its other end is gone."""
    pings = [
        (f"grpc.{name}_ms", round(1000 * patience_s)) for name in ("keepalive_time", "http2.ping_timeout")
    ]
    return [*channel_options(server_name), *pings, ("grpc.http2.max_pings_without_data", 0)]


class GrpcPipe:
    """Either end of a stream. `on_close` is told whether both directions had ended."""

    def __init__(
        self, stream: Any, address: str = "", on_close: Callable[[bool], None] = lambda _: None
    ) -> None:
        self._stream = stream
        self._address = address or "the caller"
        self._on_close: Callable[[bool], None] | None = on_close
        self._ends = 0

    async def write(self, chunk: Chunk) -> None:
        with self._translated():
            await self._stream.write(wire.encode(chunk))

    async def read(self) -> Chunk:
        with self._translated():
            message = await self._stream.read()
        if message is grpc.aio.EOF:
            raise UnreachableError(f"{self._address} has hung up")
        return wire.decode(Chunk, message)

    async def send(self, data: bytes) -> None:
        await self.write(Chunk(data))
        self._ends += not data

    async def receive(self) -> bytes:
        data = (await self.read()).data
        self._ends += not data
        return data

    def close(self) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close(self._ends >= 2)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as failure:
            raise error_from(failure.code(), failure.details(), self._address) from None
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise UnreachableError(f"{self._address} has hung up") from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and not task.cancelling():  # That is how gRPC says that this end has been closed.
                raise UnreachableError(f"the stream to {self._address} has been closed") from None
            raise


def call_on(channel: grpc.Channel, address: str, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
    """A call that blocks, for use outside an agent's event loop."""
    method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(call.path)
    try:
        reply = method(wire.encode(argument), timeout=timeout_s)
    except grpc.RpcError as failure:
        raise error_from(failure.code(), failure.details(), address) from None
    return wire.decode(call.reply, reply)


def status_of(error: FogorchError) -> grpc.StatusCode:
    return next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), grpc.StatusCode.INTERNAL)


def error_from(code: grpc.StatusCode, details: str | None, address: str) -> FogorchError:
    details = details or code.name
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return InputError(f"the message is too large for {address}: {details}")
    if code in _ERRORS:
        return _ERRORS[code](details)
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return UnreachableError(f"{address} did not answer in time")
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return ProtocolError(
            f"{address} does not know this call: it is a signer's join endpoint, or an older agent"
        )
    if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return ProtocolError(f"{address} could not handle the call: {details}")
    if "handshake" in details.lower() or "verification" in details.lower():
        return UnreachableError(
            f"{address} failed the TLS handshake: it is of another cluster, or a certificate has expired"
        )
    if "refused" in details.lower():
        return UnreachableError(f"nothing listens at {address}")
    return UnreachableError(f"{address} cannot be reached")
