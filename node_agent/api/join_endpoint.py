"""A signer's join endpoint: a newcomer shows a token and gets a certificate."""

from dataclasses import dataclass
from itertools import count

from fogorch.codec import wire
from fogorch.errors import DeniedError, RevokedError
from fogorch.records.invitations import Invitation, invitation_id, invitation_key
from fogorch.records.members import ControllerRecord, controller_key, node_key
from fogorch.records.revocations import Certificates, Revocation
from fogorch.records.users import UserQuery
from fogorch.rpc.messages import JoinRequest, Nothing, SignerReply
from fogorch.security.identity import (
    DEFAULT_ZONE,
    USERS,
    Identity,
    Role,
    fingerprint,
    from_point,
    read_certificate,
)
from fogorch.security.rotation import Rotation
from fogorch.security.signing import Signed
from node_agent.api.signer import Signer
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.store.event_log import EventLog
from node_agent.store.records import RecordStore
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer
from node_agent.zones.client import ZoneClient
from node_agent.zones.gateway import Gateway

_FIRST_CONTACTS = 8


@dataclass(frozen=True, slots=True)
class IssuedCertificate:
    public_key: bytes
    certificate: bytes


ISSUED = Table("enrolments", IssuedCertificate)


@dataclass(eq=False, repr=False)
class JoinEndpoint:
    _clock: Clock
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _membership: Membership
    _signer: Signer
    _gateway: Gateway
    _zone_client: ZoneClient

    def __post_init__(self) -> None:
        self._issued = StoredDict(self._buffer, ISSUED)

    async def on_announce(self, caller: str, signed: Signed) -> Nothing:
        entry = self._records.verify(signed)
        if not isinstance(entry.record, ControllerRecord):
            raise DeniedError("the join endpoint takes only a controller's record")
        self._records.add(entry)
        await self._buffer.flush()
        return Nothing()

    async def on_join(self, caller: str, request: JoinRequest) -> SignerReply:
        invitation = self._invitation(request.secret)
        key = from_point(request.public_key)
        if fingerprint(key) in self._records.revoked:
            raise RevokedError.of(request.role, request.name[:63])
        name = self._name_of(request)
        if name is None:
            _granted(request.name, request, invitation)  # A refusal need not wait for other zones.
            free = await self._free_name(request)
            name = self._name_of(request)  # The same call may have come twice.
        if name is None:
            name, identity = free, _granted(free, request, invitation)
            self._issued[name] = IssuedCertificate(request.public_key, self._signer.certify(identity, key))
            self._events.record("node-joined", f"{name} joined with token {invitation.id[:8]}")
        elif not self._signer.is_current(self._issued[name].certificate):  # The key was replaced meanwhile.
            identity = read_certificate(self._issued[name].certificate)[0]
            self._issued[name] = IssuedCertificate(request.public_key, self._signer.certify(identity, key))
        await self._buffer.flush()
        nodes = dict.fromkeys([self._membership.me, *self._membership.alive[: _FIRST_CONTACTS - 1]])
        contacts = [self._records.entries[node_key(node)].signed for node in nodes]
        contacts += (*self._gateway.zone_records(), *self._signer.rotation_unless())
        return SignerReply(self._issued[name].certificate, tuple(contacts), self._signer.join_endpoints)

    async def on_read_enrolment(self, caller: str, query: UserQuery) -> Certificates:
        """With no name, it lists all that it has issued, and the authors of what the whole fleet shares."""
        if not query.name:
            await self._gateway.read_partners()
            shared = (
                e for e in self._gateway.directory.entries.values() if not isinstance(e.record, Rotation)
            )
            issued = (each.certificate for each in self._issued.values())
            found = tuple(dict.fromkeys([*issued, *(entry.signed.certificate for entry in shared)]))
            return Certificates(found, revocations=tuple(e.signed for e in self._records.all(Revocation)))
        return Certificates((self._issued[query.name].certificate,) if self._has_given(query.name) else ())

    def _invitation(self, secret: bytes) -> Invitation:
        entry = self._records.get(Invitation, invitation_key(invitation_id(secret)))
        if not entry:
            raise DeniedError("the cluster does not know this token; make a new one with `fogorch token`")
        if entry.record.withdrawn or entry.author.key in self._records.revoked:
            raise DeniedError("this token has been withdrawn")
        if self._clock.wall() > entry.record.expires_at:
            raise DeniedError("this token has expired; make a new one with `fogorch token`")
        return entry.record

    def _name_of(self, request: JoinRequest) -> str | None:
        return next((n for n, known in self._issued.items() if known.public_key == request.public_key), None)

    async def _free_name(self, request: JoinRequest) -> str:
        """Other signers' nodes are known by their records. A name is free again once its key is revoked."""
        names = (f"{request.name[:56]}-{number}" for number in count(2))
        name = request.name
        # It looks again after the wait, in which another newcomer may have got the name.
        while self._has_given(name) or await self._is_known(name) or self._has_given(name):
            if not request.may_rename:
                raise DeniedError(
                    f"the cluster already has a node named {name}; choose another --name, "
                    f"or free this one with `fogorch node rm {name}`"
                )
            name = next(names)
        return name

    def _has_given(self, name: str) -> bool:
        known = self._issued.get(name)
        return known is not None and fingerprint(from_point(known.public_key)) not in self._records.revoked

    async def _is_known(self, name: str) -> bool:
        return controller_key(name) in self._records.entries or bool(await self._zone_client.find_node(name))


def _granted(name: str, request: JoinRequest, invitation: Invitation) -> Identity:
    wire.require_known(request.role)
    if request.role in USERS:
        raise DeniedError("no token admits users")
    if request.role is not invitation.role:
        how = "no flag" if request.role is Role.NODE else f"--{request.role}"
        raise DeniedError(f"this token is for the role {invitation.role}; make one with {how}")
    if request.role is not Role.NODE:
        return Identity(request.role, name)
    if invitation.zone and request.zone not in ("", invitation.zone):
        raise DeniedError(f"this token is for zone {invitation.zone}, not {request.zone}")
    if invitation.labels and not request.labels.items() <= invitation.labels.items():
        granted = ", ".join(f"{key}={value}" for key, value in invitation.labels.items())
        raise DeniedError(f"this token grants only the labels {granted}")
    zone = invitation.zone or request.zone or DEFAULT_ZONE
    return Identity(Role.NODE, name, zone, invitation.labels or request.labels)
