"""A signer issues certificates: to those who renew theirs, and to the users that an administrator names.

It decides by its own clock whether a renewal is due, since the caller's clock may say anything.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.errors import BusyError, DeniedError, RevokedError
from fogorch.records.backups import BackupOrder
from fogorch.records.members import Liveness, NodeLabels
from fogorch.records.revocations import Revocation
from fogorch.records.users import Account, account_key
from fogorch.rpc.messages import News, Renewal, SignerReply
from fogorch.security.encryption import sealed_authority
from fogorch.security.identity import USERS, Authority, Identity, Role, from_point, to_der
from fogorch.security.rotation import RotationOrder
from fogorch.security.signing import Signed, Verified, require_author
from fogorch.spec.addresses import Address
from node_agent.api.audit import Audit
from node_agent.api.intake import Intake
from node_agent.clock import Clock
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.membership.members import Membership
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Signer:
    _keyring: Keyring
    _clock: Clock
    _buffer: WriteBuffer
    _records: RecordStore
    _membership: Membership
    _authority: Callable[[], Authority | None]
    _life_s: float
    _sync: AntiEntropy
    _audit: Audit
    _intake: Intake

    @property
    def join_endpoints(self) -> tuple[str, ...]:
        signers = [member for member in self._membership.members.values() if member.identity.signer]
        signers.sort(key=lambda member: member.state is not Liveness.ALIVE)
        return tuple(str(Address.parse(member.record.address).join_endpoint) for member in signers)

    def rotation_unless(self, known: bytes = b"") -> tuple[Signed, ...]:
        """The record that leads to this signer's key, unless it has the `known` hash."""
        rotation = self._keyring.trust.rotation
        return (rotation.signed,) if rotation and rotation.hash != known else ()

    def is_current(self, certificate: bytes) -> bool:
        return self._keyring.trust.is_current(certificate)

    def certify(self, identity: Identity, key: ec.EllipticCurvePublicKey) -> bytes:
        return to_der(self._newest_authority.certify(identity, key, self._wall, self._life_s))

    async def on_sign(self, caller: str, signed: Signed) -> SignerReply:
        if signed.is_a(Account):
            return await self._certify_user(self._vouched(Account, signed))
        if signed.is_a(BackupOrder):
            order = self._vouched(BackupOrder, signed)
            order.record.check_author(order.author, self._keyring.trust)
            self._audit.record(order.author.name, "backup", "took a backup, with the authority's key")
            return SignerReply(signed.certificate, authority_key=self._sealed_for(signed))
        if signed.is_a(RotationOrder):
            admin = self._vouched(RotationOrder, signed).author
            require_author(admin, admin.role is Role.ADMIN, "an order for the authority's key")
            sealed = self._sealed_for(signed)
            self._audit.record(admin.name, "authority-read", "took the authority's key, for a rotation")
            return SignerReply(signed.certificate, authority_key=sealed)
        return await self.on_renew(caller, signed)

    async def on_renew(self, caller: str, signed: Signed) -> SignerReply:
        if (asked := self._keyring.trust.verify(Renewal, signed)).record.new_key:
            return await self._change_key(asked)
        entry = self._vouched(Renewal, signed)
        holder, is_current = entry.author, self._keyring.trust.is_current(signed.certificate)
        sealed = self._sealed_for(signed) if holder.signer and not is_current else b""
        if entry.record.node_labels:
            labels = self._records.verify_as(NodeLabels, entry.record.node_labels).record
            if not labels.signer or labels.holder != holder.key:
                raise DeniedError(f"no administrator has made {holder.name} a signer")
            holder, sealed = replace(holder, signer=True), self._sealed_for(signed)
        certificate, due_at = signed.certificate, holder.issued_at + min(holder.life_s, self._life_s) / 3
        if holder != entry.author or not is_current or self._wall >= due_at:
            certificate = self.certify(holder, self._keyring.trust.key_of(signed))
        return SignerReply(
            certificate, self.rotation_unless(entry.record.rotation), self.join_endpoints, sealed
        )

    def on_account(self, old: Verified[Account] | None, new: Verified[Account]) -> None:
        """Revokes a key that its account no longer names, since nobody could revoke it by name later."""
        if old and old.record.fingerprint not in (new.record.fingerprint, *self._records.revoked):
            account, own_key = old.record, self._keyring.identity.key
            revocation = Revocation(account.fingerprint, own_key, account.name, account.role)
            self._records.add(self._records.sign(revocation))

    @property
    def _newest_authority(self) -> Authority:
        authority = self._authority()
        if not authority or not self._keyring.trust.is_newest(authority):
            raise BusyError(f"the signer {self._membership.me} does not have the authority's new key yet")
        return authority

    @property
    def _wall(self) -> float:
        """Even after a boot in 1970, the time is never earlier than the signer's own certificate."""
        return max(self._clock.wall(), self._keyring.identity.issued_at)

    async def _certify_user(self, entry: Verified[Account]) -> SignerReply:
        account, held = entry.record, self._records.entries
        account.check_author(entry.author, self._keyring.trust)
        self._check_not_revoked(account)
        if account.key not in held or held[account.key].order < entry.order:
            self._records.add(entry)  # Or the key could never be revoked.
            audit_entries = tuple(filter(None, [self._audit.record_entry(entry)]))
            await self._intake.store([entry], News((entry.signed,), audit_entries=audit_entries))
        if held[account.key].hash != entry.hash:
            raise DeniedError(f"there is a newer account of {account.name}")
        await self._buffer.flush()
        return self._reply_for(account)

    async def _change_key(self, asked: Verified[Renewal]) -> SignerReply:
        """A user whose answer was lost asks again with the revoked key, and gets the same answer."""
        user, new_key = asked.author, asked.record.new_key
        entry = self._records.get(Account, account_key(user.name)) if user.role in USERS else None
        if not entry or entry.record.public_key != new_key:
            self._vouched(Renewal, asked.signed)
            if not entry or entry.record.fingerprint != user.key:
                raise DeniedError(f"that is not the key of a user {user.name}")
            account = replace(entry.record, public_key=new_key, counter=entry.record.counter + 1)
            taken = {*self._records.revoked, *(each.author.key for each in self._records.entries.values())}
            taken.update(each.record.fingerprint for each in self._records.all(Account))
            if account.fingerprint in taken:
                raise DeniedError("that key has been used before")
            self._records.add(entry := self._records.sign(account))
            ended = self._records.revoked[user.key][self._keyring.identity.key].signed
            audited = self._audit.record(user.name, "key-changed", "changed its key")
            await self._intake.store([entry], News((entry.signed, ended), audit_entries=(audited,)))
        self._check_not_revoked(entry.record)
        return self._reply_for(entry.record)

    def _check_not_revoked(self, account: Account) -> None:
        if account.fingerprint in self._records.revoked:
            raise RevokedError.of(account.role, account.name)

    def _reply_for(self, account: Account) -> SignerReply:
        certificate = self.certify(Identity(account.role, account.name), from_point(account.public_key))
        return SignerReply(certificate, self.rotation_unless(), self.join_endpoints)

    def _vouched(self, kind: type[T], signed: Signed) -> Verified[T]:
        """A signer that has just started may have missed a revocation, so it serves only itself."""
        entry = self._records.vouch(kind, signed)
        is_informed = self._sync.settled and not self._buffer.has_gaps
        if not is_informed and entry.author.key != self._keyring.identity.key:
            raise BusyError(f"the signer {self._membership.me} has only just started")
        return entry

    def _sealed_for(self, signed: Signed) -> bytes:
        return sealed_authority(self._newest_authority, self._keyring.trust.key_of(signed))
