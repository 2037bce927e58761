"""A signer's join endpoint: a newcomer shows a token and gets a certificate."""

from dataclasses import dataclass
from itertools import count

from fogorch.errors import DeniedError, RevokedError
from fogorch.records.invitations import Invitation, invitation_id, invitation_key
from fogorch.records.members import ControllerRecord, Liveness, controller_key
from fogorch.records.revocations import Certificates
from fogorch.records.users import UserQuery
from fogorch.rpc.messages import JoinRequest, Nothing, SignerReply
from fogorch.security.identity import DEFAULT_ZONE, USERS, Identity, Role, fingerprint, from_point
from fogorch.security.signing import Signed
from node_agent.api.signer import Signer
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.store.event_log import EventLog
from node_agent.store.records import RecordStore
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer
from node_agent.zones.client import ZoneClient
from node_agent.zones.gateway import Gateway

_NODES_IN_WELCOME = 8


@dataclass(frozen=True, slots=True)
class IssuedCertificate:
    public_key: bytes
    certificate: bytes


ISSUED = Table("enrolments", IssuedCertificate)


@dataclass(eq=False, repr=False)
class JoinEndpoint:
    _me: str
    _clock: Clock
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _membership: Membership
    _signer: Signer
    _gateway: Gateway
    _zone_client: ZoneClient

    def __post_init__(self) -> None:
        self._enrolled = self._buffer.load(ISSUED)

    async def on_announce(self, caller: str, node_record: Signed) -> Nothing:
        entry = self._records.verify(node_record)
        if not isinstance(entry.record, ControllerRecord):
            raise DeniedError("the join endpoint takes only a controller's node record")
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
            _granted(request.name, request, invitation)
            free = await self._free_name(request)
            name = self._name_of(request)  # The same call may have come twice.
        if name is None:
            name, identity = free, _granted(free, request, invitation)
            self._enrolled[name] = IssuedCertificate(request.public_key, self._signer.certify(identity, key))
            self._buffer.put(ISSUED, name, self._enrolled[name])
            self._events.record("node-joined", f"{name} joined with token {invitation.id[:8]}")
        await self._buffer.flush()
        members = self._membership.members
        introduced = dict.fromkeys(
            [self._me, *self._membership.named(Liveness.ALIVE)[: _NODES_IN_WELCOME - 1]]
        )
        node_records = [self._records.entries[members[node].record.key].signed for node in introduced]
        node_records += self._gateway.zone_records()
        return SignerReply(self._enrolled[name].certificate, tuple(node_records), self._signer.join_endpoints)

    def _invitation(self, secret: bytes) -> Invitation:
        entry = self._records.entries.get(invitation_key(invitation_id(secret)))
        if not entry or not isinstance(entry.record, Invitation):
            raise DeniedError("the cluster does not know this token; make a new one with `fogorch token`")
        if entry.record.withdrawn or entry.author.key in self._records.revoked:
            raise DeniedError("this token has been withdrawn")
        if self._clock.wall() > entry.record.expires_at:
            raise DeniedError("this token has expired; make a new one with `fogorch token`")
        return entry.record

    def _name_of(self, request: JoinRequest) -> str | None:
        return next(
            (n for n, known in self._enrolled.items() if known.public_key == request.public_key), None
        )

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
        known = self._enrolled.get(name)
        return known is not None and fingerprint(from_point(known.public_key)) not in self._records.revoked

    async def _is_known(self, name: str) -> bool:
        return controller_key(name) in self._records.entries or bool(await self._zone_client.find_node(name))

    async def on_read_enrolment(self, caller: str, query: UserQuery) -> Certificates:
        return Certificates((self._enrolled[query.name].certificate,) if self._has_given(query.name) else ())


def _granted(name: str, request: JoinRequest, invitation: Invitation) -> Identity:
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
