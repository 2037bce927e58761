"""How a data folder comes to belong to a cluster. Shared by the agent and the controller."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import grpc
from cryptography import x509

from fogorch.codec import files
from fogorch.errors import BusyError, FogorchError, InputError, UnreachableError
from fogorch.rpc import calls, channels
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.messages import JoinRequest, Renewal, SignerReply
from fogorch.security.identity import (
    ANY_SIGNER,
    Credentials,
    Key,
    Role,
    key_from_pem,
    key_to_pem,
    new_key,
    to_point,
)
from fogorch.security.signing import Signed, Trust
from fogorch.security.tokens import Token

FORMAT = 1
_PATIENCE_S = 10.0


@dataclass(frozen=True, slots=True)
class JoinOptions:
    """What a newcomer asks to be. With `may_rename`, a name that is taken gets a number."""

    name: str
    may_rename: bool
    zone: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    role: Role = Role.NODE


@contextmanager
def locked(folder: Path, by: str) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)  # Unlike a file in it, this works on a full or read-only disk.
    except OSError as error:
        hint = "; run it as root, or name another --data-dir" if isinstance(error, PermissionError) else ""
        raise InputError(f"cannot use {folder} as the data folder: {error.strerror}{hint}") from None
    with ExitStack() as cleanup:
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FogorchError(f"another {by} is using {folder}") from None
        yield


@contextmanager
def pending_key(path: Path) -> Iterator[Key]:
    """Keeps a new key in a file until all has gone well, so that a lost answer can be asked for again."""
    if not path.exists():
        files.write_private(path, FORMAT, {"key": key_to_pem(new_key())})
    with files.reading(path, FORMAT) as content:
        key = key_from_pem(content["key"])
    yield key
    path.unlink()


@contextmanager
def joining(folder: Path, options: JoinOptions, token: Token) -> Iterator[tuple[Credentials, SignerReply]]:
    """Yields credentials, and the signer's answer, for the caller to store."""
    with pending_key(folder / "joining.toml") as key:
        asked = (options.name, options.may_rename, options.zone, options.labels, options.role)
        request = JoinRequest(token.secret, to_point(key.public_key()), *asked)
        root = x509.load_der_x509_certificate(token.root or token.authority)
        reply = call_signer(token.join_endpoints, root, calls.JOIN, request)
        trust = Trust(x509.load_der_x509_certificate(token.authority))
        trust.learn_from(reply.first_contacts)
        yield trust.credentials_for(key, reply.certificate), reply


def renew(join_endpoints: tuple[str, ...], credentials: Credentials) -> tuple[Credentials, tuple[str, ...]]:
    """Returns new credentials and the signers' join endpoints. It works with an expired certificate too."""
    root = credentials.root or credentials.authority
    return renew_by(
        partial(call_signer, join_endpoints, root, calls.RENEW), credentials, Trust.of(credentials)
    )


def renew_by(
    ask: Callable[[Signed], SignerReply], credentials: Credentials, trust: Trust
) -> tuple[Credentials, tuple[str, ...]]:
    reply = ask(trust.sign(Renewal(rotation=trust.rotation.hash if trust.rotation else b""), credentials))
    trust.learn_from(reply.first_contacts)
    return trust.updated(trust.renewed(credentials, reply.certificate)), reply.join_endpoints


def call_signer(join_endpoints: tuple[str, ...], root: x509.Certificate, call: Call[Q, R], argument: Q) -> R:
    tls, deadline = channels.join_tls(root), time.monotonic() + _PATIENCE_S
    while True:
        cause = "no signer is known"
        for join_endpoint in join_endpoints:
            try:
                with grpc.secure_channel(join_endpoint, tls, channels.channel_options(ANY_SIGNER)) as channel:
                    return channels.call_on(channel, join_endpoint, call, argument, _PATIENCE_S)
            except (UnreachableError, BusyError) as error:
                cause = str(error)
        if time.monotonic() > deadline:
            raise UnreachableError(f"cannot {call.name.lower()}: {cause}; a signer must be up for that")
        time.sleep(0.5)
