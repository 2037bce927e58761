"""Makes and withdraws the tokens with which nodes join."""

import secrets
from collections.abc import Mapping

from fogorch.client.nodes import list_nodes
from fogorch.client.record_client import RecordClient
from fogorch.errors import InputError, UnreachableError
from fogorch.records.invitations import Invitation, invitation_id
from fogorch.records.members import Liveness
from fogorch.security.identity import Role, check_labels, to_der
from fogorch.security.tokens import Token
from fogorch.spec.addresses import Address
from fogorch.spec.names import check_name

_LONGEST_S = 10 * 365 * 86400


def create(records: RecordClient, role: Role, valid_s: float, zone: str, labels: Mapping[str, str]) -> str:
    if not 0 < valid_s <= _LONGEST_S:
        raise InputError("a token must be valid for some time, and for ten years at most")
    check_labels(labels)
    secret, expires_at = secrets.token_bytes(16), records.connection.wall() + valid_s
    zone = zone and check_name("zone", zone)
    invitation = Invitation(invitation_id(secret), expires_at, zone, labels, role=role)
    signers = [node for node in list_nodes(records.connection) if node.signer]
    if not signers:
        raise UnreachableError("no zone with a signer answers")
    records.submit([records.sign(invitation)])
    signers.sort(key=lambda node: node.state is not Liveness.ALIVE)
    join_endpoints = tuple(str(Address.parse(node.address).join_endpoint) for node in signers)
    root = to_der(records.trust.newest_root) if records.trust.rotation else b""
    return Token(join_endpoints, to_der(records.credentials.authority), secret, root).to_text()


def withdraw(records: RecordClient, text: str) -> None:
    token = Token.from_text(text)
    if token.authority != to_der(records.credentials.authority):
        raise InputError("that token belongs to another cluster")
    records.submit([records.sign(Invitation(invitation_id(token.secret), withdrawn=True))])
