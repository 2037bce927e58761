"""Any node's way to a signer, and to the certificates that members hold."""

from dataclasses import dataclass

from fogorch.errors import BusyError, NotFoundError, UnreachableError
from fogorch.records.members import Liveness
from fogorch.records.revocations import EVERY_ZONE, Certificates, Revocation
from fogorch.records.users import UserQuery
from fogorch.rpc import calls
from fogorch.rpc.messages import SignerReply
from fogorch.security.identity import USERS
from fogorch.security.signing import Signed
from node_agent.membership.members import Membership
from node_agent.settings import Timing
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient


@dataclass(eq=False, repr=False)
class Signers:
    _me: str
    _zone: str
    _timing: Timing
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _zone_client: ZoneClient

    @property
    def here(self) -> list[str]:
        """This zone's, with this node and then the live ones first."""
        members = self._membership.members
        signers = (node for node, member in members.items() if member.identity.signer)
        return sorted(signers, key=lambda node: (node != self._me, members[node].state is not Liveness.ALIVE))

    async def zones(self) -> list[str]:
        """Those with a signer, this one first."""
        zone_records = await self._zone_client.other_zones()
        return [self._zone] * bool(self.here) + sorted(
            zone for zone in zone_records if zone_records[zone].has_signer
        )

    async def ask(self, signed: Signed) -> SignerReply:
        failure: Exception = UnreachableError("no signer is known")
        for zone in await self.zones():
            try:
                return await self._zone_client.call(zone, calls.CERTIFY, signed, self._timing.call_timeout_s)
            except (UnreachableError, NotFoundError, BusyError) as error:
                failure = error
        raise failure if isinstance(failure, BusyError) else NotFoundError(f"this takes a signer: {failure}")

    async def on_certify_anywhere(self, caller: str, signed: Signed) -> SignerReply:
        return await self.ask(signed)

    async def on_certify(self, caller: str, signed: Signed) -> SignerReply:
        failure: Exception = UnreachableError(f"none of {', '.join(self.here)} is up")
        for node in (node for node in self.here if node in self._membership.present):
            try:
                return await self._peers.call(node, calls.SIGN, signed)
            except (UnreachableError, BusyError) as error:
                failure = error
        raise failure if isinstance(failure, BusyError) else NotFoundError(str(failure))

    async def on_find_certificates(self, caller: str, query: UserQuery) -> Certificates:
        """Signers also know those who joined and have never said a word."""
        enrolled, _ = await self._peers.ask_each(self.here, calls.READ_ENROLMENT, query)
        found = [certificate for reply in enrolled.values() for certificate in reply.found]
        for entry in self._records.entries.values():
            author = entry.author
            if (
                author.name == query.name
                and author.role not in USERS
                and author.key not in self._records.revoked
            ):
                found.append(entry.signed.certificate)
        revocations = (entry for entry in self._records.all(Revocation) if entry.record.name == query.name)
        unfinished = (entry.signed for entry in revocations if EVERY_ZONE not in entry.record.zones)
        return Certificates(tuple(dict.fromkeys(found)), tuple(unfinished))
