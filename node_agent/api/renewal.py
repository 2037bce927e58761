"""Renews this node's certificate, follows the authority to a new key, and notices promotion and revocation.

Whatever its clock says, a node asks a signer every day, and at once if it reaches no other node. It may have
been off for years, and have woken with the time at which it was switched off.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.errors import FogorchError, RevokedError
from fogorch.records.members import NodeLabels, NodeRecord
from fogorch.records.revocations import Revocation
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing, Renewal, SignerReply
from fogorch.security.encryption import unsealed_authority
from fogorch.security.identity import ANY_SIGNER, Authority, Identity
from fogorch.security.rotation import Rotation
from fogorch.security.signing import Signed, Verified
from fogorch.spec.addresses import Address
from fogorch.spec.ranking import weight
from node_agent.api.signers import Signers
from node_agent.clock import Clock, Wakeup
from node_agent.membership.enrolment import Enrolment
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.transport.interface import Peer
from node_agent.transport.peers import Peers

_LONGEST_PAUSE_S = 600.0
_FIRST_ASK_S = 1800.0
_ASK_EVERY_S = 86400.0


@dataclass(eq=False, repr=False)
class CertificateRenewer:
    """A new enrolment is first stored by `save`, and then put to use by `apply`."""

    _me: str
    _keyring: Keyring
    _timing: Timing
    _clock: Clock
    _events: EventLog
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _enrolment: Enrolment
    _signers: Signers
    _save: Callable[[Enrolment], Awaitable[None]]
    _apply: Callable[[Enrolment], Awaitable[None]]

    def __post_init__(self) -> None:
        self._wakeup = Wakeup()
        self._claimant = ""
        self._has_warned = False

    async def run(self) -> None:
        """Returns once this node knows for sure that it is revoked."""
        pause_s = 0.0
        first_ask_s = _FIRST_ASK_S * (1 + weight("renewal", self._me) / 2**63)
        asks_at = self._clock.now() + min(first_ask_s, self._identity.life_s / 10)
        if not self._identity.is_due(self._clock.wall()) and not self._is_revoked and not self._is_behind:
            await self._wakeup.wait_for(min(self._timing.settle_s, self._identity.life_s / 20))
        while not self._is_revoked:
            if claimant := self._claimant:
                proof = await self._peers.try_call(claimant, calls.READ_REVOCATION, Nothing())
                self._claimant = ""
                self._records.receive(proof.records if proof else (), claimant)
            await self._follow_rotation()
            is_due = not self._is_revoked and (self._is_urgent or self._clock.now() >= asks_at)
            if is_due and await self._renew():
                asks_at = self._clock.now() + min(_ASK_EVERY_S, self._identity.life_s / 10)
            longest_s = min(_LONGEST_PAUSE_S, self._identity.life_s / 20)
            pause_s = min(max(2 * pause_s, 2 * self._timing.retry_s), longest_s) if self._is_urgent else 0
            await self._wakeup.wait_for(pause_s or longest_s)

    def on_revocation_claimed(self, node: str) -> None:
        """The node is asked for the signed revocation, since a stolen node could claim this to anybody."""
        if not self._claimant:
            self._claimant = node
            self._wakeup.set()

    def on_labels(self, old: object, new: Verified[NodeLabels]) -> None:
        if new.record.signer:
            self._wakeup.set()

    def on_rotation(self, old: object, new: Verified[Rotation]) -> None:
        self._wakeup.set()

    def on_node(self, old: Verified[NodeRecord] | None, new: Verified[NodeRecord]) -> None:
        """It may have been the last of the zone that still needed an old key."""
        if self._keyring.trust.rotation and old and old.signed.certificate != new.signed.certificate:
            self._wakeup.set()

    def on_revocation(self, old: object, new: Verified[Revocation]) -> None:
        if new.record.holder == self._identity.key:
            self._wakeup.set()

    async def on_read_revocation(self, caller: Identity, _: Nothing) -> News:
        own = self._records.revoked.get(caller.key, {}).values()
        return News(tuple(entry.signed for entry in (self._keyring.trust.rotation, *own) if entry))

    @property
    def _identity(self) -> Identity:
        return self._keyring.identity

    @property
    def _is_revoked(self) -> bool:
        return self._identity.key in self._records.revoked

    @property
    def _is_behind(self) -> bool:
        return not self._keyring.trust.is_current(self._identity.certificate)

    @property
    def _is_urgent(self) -> bool:
        is_alone = not self._membership.neighbours and len(self._membership.members) > 1
        return (
            is_alone or self._is_behind or self._identity.is_due(self._clock.wall()) or bool(self._promotion)
        )

    @property
    def _promotion(self) -> Signed | None:
        entry = None if self._enrolment.authority else self._records.labels_of(self._me)
        if entry and entry.record.signer and entry.record.holder == self._identity.key:
            return entry.signed
        return None

    async def _follow_rotation(self) -> None:
        """Stores the rotation, and a signer's new key. An old key stays while a live member shows it.

        So a zone that returns after the end of a rotation stays whole, even if its link fails again.
        """
        trust, old, membership = self._keyring.trust, self._enrolment, self._membership
        if not trust.rotation:
            return
        needed = (membership.members[node].identity.certificate for node in membership.present)
        new = replace(old, credentials=trust.updated(old.credentials, needed))
        sealed = trust.rotation.record.sealed_keys.get(self._identity.key)
        with suppress(FogorchError):  # It tries again, or gets the key from another signer.
            if sealed and old.authority and not trust.is_newest(old.authority):
                new = replace(new, authority=unsealed_authority(sealed, old.credentials, trust))
            if new != old:
                await self._take_up(new)

    async def _take_up(self, enrolment: Enrolment) -> None:
        await self._save(enrolment)
        self._enrolment = enrolment
        await self._apply(enrolment)

    async def _renew(self) -> bool:
        """Returns whether a signer answered."""
        trust, old = self._keyring.trust, self._enrolment
        renewal = Renewal(self._promotion, rotation=trust.rotation.hash if trust.rotation else b"")
        try:
            reply = await self._ask(trust.sign(renewal, old.credentials))
            self._records.receive((signed for signed in reply.first_contacts if signed.is_a(Rotation)), "")
            new = replace(old, credentials=trust.renewed(old.credentials, reply.certificate))
            if new.credentials.certificate != old.credentials.certificate:
                authority = self._authority_in(reply, new)
                await self._take_up(replace(new, authority=authority, join_endpoints=reply.join_endpoints))
                what = "it is a signer now" if authority and not old.authority else "it is renewed"
                self._events.record("certificate-renewed", f"{self._me} has a new certificate: {what}")
            self._has_warned = False
        except FogorchError as error:
            is_late = self._clock.wall() > self._identity.expires_at - self._identity.life_s / 3
            is_unlisted = self._is_behind and not trust.lists(self._identity.certificate)
            is_refused = is_unlisted or isinstance(error, RevokedError)
            if (is_late or is_refused or self._promotion) and not self._has_warned:
                self._has_warned = True
                self._events.record("renewal-failed", f"{self._me} cannot get a new certificate: {error}")
            return False
        return True

    async def _ask(self, renewal: Signed) -> SignerReply:
        """Asks through the zone, and then at each join endpoint, which takes an expired certificate too."""
        try:
            return await self._signers.on_certify_anywhere(self._me, renewal)
        except FogorchError:
            for join_endpoint in dict.fromkeys([*self._join_endpoints(), *self._enrolment.join_endpoints]):
                with suppress(FogorchError):
                    return await self._peers.call(Peer(ANY_SIGNER, join_endpoint), calls.RENEW, renewal)
            raise

    def _join_endpoints(self) -> list[str]:
        addresses = map(self._membership.address_of, self._signers.here)
        return [str(Address.parse(address).join_endpoint) for address in addresses]

    def _authority_in(self, reply: SignerReply, enrolment: Enrolment) -> Authority | None:
        trust, held = self._keyring.trust, enrolment.authority
        if not enrolment.credentials.identity.signer or (held and trust.is_newest(held)):
            return held
        return unsealed_authority(reply.authority_key, enrolment.credentials, trust)
