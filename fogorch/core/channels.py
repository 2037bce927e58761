"""How gRPC is set up, and how errors cross it. Shared by the agent and the client."""

from typing import Any, TypeVar

import grpc

from fogorch.core import wire
from fogorch.core.calls import Call
from fogorch.core.errors import (
    DeniedError,
    FogorchError,
    InputError,
    NotFoundError,
    ProtocolError,
    StoreError,
    UnreachableError,
)
from fogorch.core.identity import Credentials

MAX_ARGUMENT_BYTES = 8 * 1024 * 1024
MAX_REPLY_BYTES = 64 * 1024 * 1024

Q = TypeVar("Q")
R = TypeVar("R")

_CODES: dict[type[FogorchError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.FAILED_PRECONDITION,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    ProtocolError: grpc.StatusCode.INVALID_ARGUMENT,
    StoreError: grpc.StatusCode.ABORTED,
}
_ERRORS = {code: kind for kind, code in _CODES.items()}


def mutual_tls(credentials: Credentials) -> grpc.ChannelCredentials:
    pem = {part: text.encode() for part, text in credentials.to_pem().items()}
    return grpc.ssl_channel_credentials(pem["authority"], pem["key"], pem["certificate"])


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


def call_on(channel: grpc.Channel, address: str, call: Call[Q, R], argument: Q, timeout_s: float) -> R:
    """A call that blocks, for use outside an agent's event loop."""
    method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(call.path)
    try:
        reply = method(wire.encode(argument), timeout=timeout_s)
    except grpc.RpcError as failure:
        raise error_from(failure.code(), failure.details(), address) from None
    return wire.decode(call.reply, reply)


def status_of(error: FogorchError) -> grpc.StatusCode:
    return _CODES.get(type(error), grpc.StatusCode.INTERNAL)


def error_from(code: grpc.StatusCode, details: str | None, address: str) -> FogorchError:
    details = details or code.name
    if code in _ERRORS:
        return _ERRORS[code](details)
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return UnreachableError(f"{address} did not answer in time")
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return ProtocolError(f"{address} does not know this call: it is a signer's door, or an older agent")
    if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return ProtocolError(f"{address} could not handle the call: {details}")
    if "handshake" in details.lower() or "verification" in details.lower():
        return UnreachableError(f"{address} failed the TLS handshake: it may belong to another cluster")
    if "refused" in details.lower():
        return UnreachableError(f"nothing listens at {address}")
    return UnreachableError(f"{address} cannot be reached")
