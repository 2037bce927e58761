"""A signer's door: a newcomer shows a token and gets a certificate."""

from dataclasses import dataclass
from itertools import count

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.core import calls
from fogorch.core.errors import DeniedError, ProtocolError
from fogorch.core.identity import CURVE, DEFAULT_ZONE, Authority, Identity, Role, to_der
from fogorch.core.members import ControllerCard, Liveness
from fogorch.core.messages import Application, Nothing, Welcome
from fogorch.core.signing import Signed
from fogorch.core.tokens import Invitation, invitation_id, invitation_key
from fogorch.core.zones import ZoneCard
from node_agent.cluster.knowledge import Knowledge
from node_agent.cluster.store import Table

_CARDS_IN_WELCOME = 8


@dataclass(frozen=True, slots=True)
class Enrolment:
    public_key: bytes
    certificate: bytes


ENROLMENTS = Table("enrolments", Enrolment)


class Door:
    def __init__(self, knowledge: Knowledge, authority: Authority) -> None:
        self._k = knowledge
        self._authority = authority
        self._enrolled = knowledge.journal.load(ENROLMENTS)
        knowledge.router.add(calls.JOIN, self._on_join)
        knowledge.router.add(calls.ANNOUNCE, self._on_announce)

    async def _on_announce(self, caller: str, card: Signed) -> Nothing:
        entry = self._k.ledger.verify(card)
        if not isinstance(entry.record, ControllerCard):
            raise DeniedError("the door takes only a controller's card")
        self._k.ledger.add(entry)
        await self._k.journal.flush()
        return Nothing()

    async def _on_join(self, caller: str, application: Application) -> Welcome:
        k = self._k
        invitation = self._invitation(application.secret)
        name = next(
            (n for n, known in self._enrolled.items() if known.public_key == application.public_key), None
        )
        if name is None:
            identity = _granted(self._free_name(application), application, invitation)
            name = identity.name
            self._enrolled[name] = Enrolment(
                application.public_key, to_der(self._certify(identity, application))
            )
            k.journal.put(ENROLMENTS, name, self._enrolled[name])
            k.events.record("node-joined", f"{name} joined with token {invitation.id[:8]}")
        await k.journal.flush()
        members = k.membership.members
        introduced = dict.fromkeys([k.me, *k.membership.named(Liveness.ALIVE)[: _CARDS_IN_WELCOME - 1]])
        cards = [k.ledger.entries[members[node].card.key].signed for node in introduced]
        cards += [entry.signed for entry in k.ledger.all(ZoneCard)]  # For a node of another zone.
        return Welcome(self._enrolled[name].certificate, tuple(cards))

    def _invitation(self, secret: bytes) -> Invitation:
        entry = self._k.ledger.entries.get(invitation_key(invitation_id(secret)))
        if not entry or not isinstance(entry.record, Invitation):
            raise DeniedError("the cluster does not know this token; make a new one with `fogorch token`")
        if entry.record.withdrawn:
            raise DeniedError("this token has been withdrawn")
        if self._k.clock.wall() > entry.record.expires_at:
            raise DeniedError("this token has expired; make a new one with `fogorch token`")
        return entry.record

    def _free_name(self, application: Application) -> str:
        taken = {*self._enrolled, *self._k.membership.members}
        if application.name not in taken:
            return application.name
        if not application.may_rename:
            raise DeniedError(
                f"the cluster already has a node named {application.name}; choose another --name"
            )
        return next(name for n in count(2) if (name := f"{application.name[:56]}-{n}") not in taken)

    def _certify(self, identity: Identity, application: Application) -> x509.Certificate:
        try:
            key = ec.EllipticCurvePublicKey.from_encoded_point(CURVE, application.public_key)
        except ValueError:
            raise ProtocolError("the public key is not a point on P-256") from None
        return self._authority.certify(identity, key)


def _granted(name: str, application: Application, invitation: Invitation) -> Identity:
    if application.role is not invitation.role:
        if application.role is Role.ADMIN:
            raise DeniedError("no token admits users")
        how = "no flag" if application.role is Role.NODE else f"--{application.role}"
        raise DeniedError(f"this token is for the role {invitation.role}; make one with {how}")
    if application.role is not Role.NODE:
        return Identity(application.role, name)
    if invitation.zone and application.zone not in ("", invitation.zone):
        raise DeniedError(f"this token is for zone {invitation.zone}, not {application.zone}")
    if invitation.labels and not application.labels.items() <= invitation.labels.items():
        granted = ", ".join(f"{key}={value}" for key, value in invitation.labels.items())
        raise DeniedError(f"this token grants only the labels {granted}")
    zone = invitation.zone or application.zone or DEFAULT_ZONE
    return Identity(Role.NODE, name, zone, invitation.labels or application.labels)
