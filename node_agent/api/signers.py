"""Lets any node reach a signer, and find the certificates that members hold."""

from dataclasses import dataclass, replace

from fogorch.codec.tags import FLEET_WIDE
from fogorch.errors import BusyError, NotFoundError, UnreachableError
from fogorch.records.revocations import EVERY_ZONE, Certificates, Revocation
from fogorch.records.users import UserQuery
from fogorch.rpc import calls
from fogorch.rpc.messages import SignerReply
from fogorch.security.identity import USERS
from fogorch.security.signing import Signed, certificates_in
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient


@dataclass(eq=False, repr=False)
class Signers:
    _timing: Timing
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _zone_client: ZoneClient

    @property
    def here(self) -> list[str]:
        """The signers of this zone: first this node, and then the live ones."""
        membership = self._membership
        signers = (node for node, member in membership.members.items() if member.identity.signer)
        return sorted(membership.alive_first(signers), key=lambda node: node != membership.me)

    async def zones(self) -> list[str]:
        """Returns the zones that have a signer, this one first."""
        others = await self._zone_client.other_zones()
        own = [self._records.zone] if self.here else []
        return own + sorted(zone for zone, record in others.items() if record.has_signer)

    async def on_certify_anywhere(self, caller: str, signed: Signed) -> SignerReply:
        failure: Exception = UnreachableError("no signer is known")
        for zone in await self.zones():
            try:
                return await self._zone_client.call(zone, calls.CERTIFY, signed, self._timing.call_timeout_s)
            except (UnreachableError, NotFoundError, BusyError) as error:
                failure = error
        raise failure if isinstance(failure, BusyError) else NotFoundError(f"this takes a signer: {failure}")

    async def on_certify(self, caller: str, signed: Signed) -> SignerReply:
        failure: Exception = UnreachableError(f"none of {', '.join(self.here)} is up")
        for node in (node for node in self.here if node in self._membership.present):
            try:
                return await self._peers.call(node, calls.SIGN, signed)
            except (UnreachableError, BusyError) as error:
                failure = error
        raise failure if isinstance(failure, BusyError) else NotFoundError(str(failure))

    async def on_find_certificates(self, caller: str, query: UserQuery) -> Certificates:
        """Signers also know those that joined and have never published a record."""
        slow_s = 0 if query.name else self._zone_client.slow_s / 2
        enrolled, _ = await self._peers.ask_each(self.here, calls.READ_ENROLMENT, query, slow_s)
        found = [certificate for reply in enrolled.values() for certificate in reply.found]
        if not query.name:
            known = {signed: None for reply in enrolled.values() for signed in reply.revocations}
            return replace(self._with_own_certificates(found), revocations=tuple(known))
        for entry in (each for each in self._records.entries.values() if each.author.name == query.name):
            if entry.author.role not in USERS and entry.author.key not in self._records.revoked:
                found.append(entry.signed.certificate)
        revocations = (entry for entry in self._records.all(Revocation) if entry.record.name == query.name)
        unfinished = (entry.signed for entry in revocations if EVERY_ZONE not in entry.record.zones)
        return Certificates(tuple(dict.fromkeys(found)), tuple(unfinished))

    def _with_own_certificates(self, found: list[bytes]) -> Certificates:
        """Adds all on this zone's records. A node that reaches few others may lack some, and says so."""
        own = (entry for entry in self._records.entries.values() if type(entry.record) not in FLEET_WIDE)
        found += (certificate for entry in own for certificate in certificates_in(entry.signed))
        is_whole = 2 * len(self._membership.alive) > len(self._membership.members)
        return Certificates(tuple(dict.fromkeys(found)), zones=(self._records.zone,) if is_whole else ())
