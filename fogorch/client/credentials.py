"""Finds the user's settings, and renews the certificate in them when that is due."""

import os
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import platformdirs

from fogorch.client.connection import GrpcConnection
from fogorch.client.local_state import LocalState
from fogorch.errors import FogorchError, InputError, RevokedError, UnreachableError
from fogorch.rpc import calls, joining
from fogorch.rpc.messages import Renewal
from fogorch.security.config import Config
from fogorch.security.identity import Credentials, to_point
from fogorch.security.signing import Trust
from fogorch.spec.addresses import Address


def connect(
    given: str | os.PathLike[str] | None, via: str | None
) -> tuple[GrpcConnection, Credentials, LocalState]:
    path = _config_path(given)
    config = Config.read(path)
    local_state = LocalState(platformdirs.user_state_path("fogorch") / Trust.of(config.credentials).cluster)
    nodes = (str(Address.parse(via)),) if via else config.nodes
    credentials, join_endpoints = config.credentials, config.join_endpoints

    def save(renewed: Credentials) -> None:
        """A file that cannot be written is renewed at each use. One with another key by now is left alone."""
        with suppress(FogorchError):
            if (now := Config.read(path)).credentials.identity.key == renewed.identity.key:
                replace(now, credentials=renewed, join_endpoints=join_endpoints).write(path.resolve())

    def dial(credentials: Credentials) -> GrpcConnection:
        return GrpcConnection(credentials, nodes, local_state, bool(via), save)

    identity = credentials.identity
    if time.time() >= identity.expires_at:
        try:
            credentials, join_endpoints = joining.renew(_join_endpoints(config, nodes), credentials)
        except UnreachableError as error:
            raise UnreachableError(f"the certificate in {path} has expired, and {error}") from None
    elif identity.is_due(time.time()):
        # If this fails, the next command tries again.
        with suppress(FogorchError), closing(dial(credentials)) as connection:
            ask = partial(connection.call, calls.CERTIFY)
            credentials, join_endpoints = joining.renew_by(ask, credentials, connection.trust)
    if credentials != config.credentials:
        save(credentials)
    return dial(credentials), credentials, local_state


def change_key(given: str | os.PathLike[str] | None) -> None:
    path = _config_path(given).resolve()
    config = Config.read(path)
    old, trust = config.credentials, Trust.of(config.credentials)
    with joining.pending_key(path.with_name(f"{path.name}.next")) as key:
        if key.public_key() == old.key.public_key():
            return  # An earlier try was cut short only after its last step.
        renewal = trust.sign(Renewal(new_key=to_point(key.public_key())), old)
        try:
            with closing(GrpcConnection(old, config.nodes, LocalState())) as connection:
                reply = connection.call(calls.CERTIFY, renewal)
        except (RevokedError, UnreachableError):  # The key may have expired, or an earlier try have ended it.
            endpoints = _join_endpoints(config, config.nodes)
            reply = joining.call_signer(endpoints, old.root or old.authority, calls.RENEW, renewal)
        trust.learn_from(reply.first_contacts)
        new = trust.credentials_for(key, reply.certificate)
        replace(config, credentials=new, join_endpoints=reply.join_endpoints).write(path)


def _join_endpoints(config: Config, nodes: tuple[str, ...]) -> tuple[str, ...]:
    of_nodes = (str(Address.parse(node).join_endpoint) for node in nodes)
    return tuple(dict.fromkeys([*config.join_endpoints, *of_nodes]))


def _config_path(given: str | os.PathLike[str] | None) -> Path:
    if named := given or os.environ.get("FOGORCH_CONFIG"):
        return Path(named)
    own = platformdirs.user_config_path("fogorch") / "config.toml"
    if not own.exists():
        raise InputError(
            "no credentials: set FOGORCH_CONFIG to the admin.toml that `fogorch agent --init` wrote, "
            f"or move it to {own}"
        )
    return own
