"""Looks after this node's own certificate: renews it, takes up the work of a signer, and notices its end.

Whatever its clock says, a node asks a signer every day, and at once if it reaches no other node. It may have
been off for years, and have woken with the time at which it was switched off.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from fogorch.errors import FogorchError, RevokedError
from fogorch.records.members import NodeLabels
from fogorch.records.revocations import Revocation
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing, Renewal, Welcome
from fogorch.security.encryption import unsealed_authority
from fogorch.security.identity import Authority, Identity
from fogorch.security.signing import Signed, Verified
from fogorch.spec.addresses import Address
from fogorch.spec.ranking import weight
from node_agent.api.signers import Signers
from node_agent.clock import Wakeup
from node_agent.membership.enrolment import Enrolment
from node_agent.membership.knowledge import Knowledge

_LONGEST_PAUSE_S = 600.0
_FIRST_ASK_S = 1800.0
_ASK_EVERY_S = 86400.0


class CertificateRenewer:
    """`keep` stores a new enrolment, before `take_up` puts it to use."""

    def __init__(
        self,
        knowledge: Knowledge,
        enrolment: Enrolment,
        signers: Signers,
        keep: Callable[[Enrolment], Awaitable[None]],
        take_up: Callable[[Enrolment], Awaitable[None]],
    ) -> None:
        self._k = knowledge
        self._enrolment = enrolment
        self._signers = signers
        self._keep = keep
        self._take_up = take_up
        self._wakeup = Wakeup()
        self._accuser = ""
        self._trouble = ""
        knowledge.on_revoked = self._hear_accusation
        knowledge.records.watch(NodeLabels, lambda _, new: self._wakeup.set() if new.record.signer else None)
        knowledge.records.watch(Revocation, self._on_revocation)
        knowledge.router.add_identified(calls.READ_REVOCATION, self._on_read_revocation)

    async def run(self) -> None:
        """Returns once this node knows for sure that it is revoked."""
        k, pause_s = self._k, 0.0
        asks_at = k.clock.now() + min(
            _FIRST_ASK_S * (1 + weight("renewal", k.me) / 2**63), k.identity.life_s / 10
        )
        if not k.identity.is_due(k.clock.wall()) and not self._is_revoked:
            await k.clock.wait(
                self._wakeup, until=k.clock.now() + min(k.timing.settle_s, k.identity.life_s / 20)
            )
        while not self._is_revoked:
            if accuser := self._accuser:
                proof, self._accuser = await k.try_call(accuser, calls.READ_REVOCATION, Nothing()), ""
                k.records.receive(proof.records if proof else (), accuser)
            if (
                not self._is_revoked
                and (self._is_pressing or k.clock.now() >= asks_at)
                and await self._renew()
            ):
                asks_at = k.clock.now() + min(_ASK_EVERY_S, k.identity.life_s / 10)
            longest_s = min(_LONGEST_PAUSE_S, k.identity.life_s / 20)
            pause_s = min(max(2 * pause_s, 2 * k.timing.retry_s), longest_s) if self._is_pressing else 0
            await k.clock.wait(self._wakeup, until=k.clock.now() + (pause_s or longest_s))

    @property
    def _is_revoked(self) -> bool:
        return self._k.identity.key in self._k.records.revoked

    @property
    def _is_pressing(self) -> bool:
        k = self._k
        is_alone = not k.membership.neighbours and len(k.membership.members) > 1
        return is_alone or k.identity.is_due(k.clock.wall()) or bool(self._promotion)

    @property
    def _promotion(self) -> Signed | None:
        k = self._k
        entry = None if self._enrolment.authority else k.labels_of(k.me)
        return (
            entry.signed if entry and entry.record.signer and entry.record.holder == k.identity.key else None
        )

    async def _renew(self) -> bool:
        """Returns whether a signer answered."""
        k, old = self._k, self._enrolment
        try:
            welcome = await self._ask(k.trust.sign(Renewal(self._promotion), old.credentials))
            new = replace(old, credentials=k.trust.renewed(old.credentials, welcome.certificate))
            if new.credentials != old.credentials:
                new = replace(
                    new,
                    authority=old.authority or _authority_in(welcome, new),
                    join_endpoints=welcome.join_endpoints,
                )
                await self._keep(new)
                self._enrolment = new
                await self._take_up(new)
                what = "it is a signer now" if new.authority and not old.authority else "it is renewed"
                k.events.record("certificate-renewed", f"{k.me} has a new certificate: {what}")
            self._trouble = ""
        except FogorchError as error:
            is_late = k.clock.wall() > k.identity.expires_at - k.identity.life_s / 3
            if (is_late or self._promotion or isinstance(error, RevokedError)) and not self._trouble:
                self._trouble = f"{k.me} cannot get a new certificate: {error}"
                k.events.record("renewal-failed", self._trouble)
            return False
        return True

    async def _ask(self, renewal: Signed) -> Welcome:
        """Through the zone, and failing that at each join endpoint: an expired certificate opens nothing
        else.
        """
        k = self._k
        try:
            return await self._signers.ask(renewal)
        except FogorchError:
            addresses = (Address.parse(k.peer(node).address) for node in self._signers.here)
            for join_endpoint in dict.fromkeys(
                [*(str(address.join_endpoint) for address in addresses), *self._enrolment.join_endpoints]
            ):
                with suppress(FogorchError):
                    return await k.transport.knock(
                        join_endpoint, calls.RENEW, renewal, k.timing.call_timeout_s
                    )
            raise

    def _hear_accusation(self, node: str) -> None:
        """A refusal proves nothing: a stolen node could send one to anybody."""
        if not self._accuser:
            self._accuser = node
            self._wakeup.set()

    def _on_revocation(self, old: object, new: Verified[Revocation]) -> None:
        self._k.router.expel()
        if new.record.holder == self._k.identity.key:
            self._wakeup.set()

    async def _on_read_revocation(self, caller: Identity, _: Nothing) -> News:
        return News(tuple(entry.signed for entry in self._k.records.revoked.get(caller.key, {}).values()))


def _authority_in(welcome: Welcome, enrolment: Enrolment) -> Authority | None:
    credentials = enrolment.credentials
    return unsealed_authority(welcome.authority_key, credentials) if credentials.identity.signer else None
