"""Replaces the authority's key. Each step is one signed record, so any command can simply be run again."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, InputError, SupersededError
from fogorch.records.members import Liveness
from fogorch.records.revocations import Revocation
from fogorch.records.users import Account, UserQuery
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.security.encryption import sealed_authority, unsealed_authority
from fogorch.security.identity import USERS, Authority, Identity, Role, from_point, new_key, read_certificate
from fogorch.security.rotation import AuthorityKey, Rotation, RotationOrder, holder_id, holder_in
from fogorch.security.signing import Signed
from fogorch.spec.versions import too_old

R = TypeVar("R", Account, Revocation)

_PAUSES_S = (1, 2, 4, 8, 15, 30)
"""Between looks at the live nodes, while they renew."""


@dataclass(frozen=True, slots=True)
class RotationReport:
    """`key` is the fingerprint of the authority's newest key. The `admins` and `signers` can get that key.

    `not_renewed` names nodes, controllers and topology sources. Most nodes of the `uncounted` zones have not
    answered since the rotation began.
    """

    key: str
    is_finished: bool
    admins: tuple[str, ...]
    signers: tuple[str, ...]
    not_renewed: tuple[str, ...]
    uncounted: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Census:
    """Who holds which certificate. A stolen node may have lied, so a stranger gets no power unasked."""

    holders: tuple[Identity, ...]
    accounts: tuple[Account, ...]
    revoked: frozenset[str]
    silent: frozenset[str]
    zones: frozenset[str]

    @property
    def admins(self) -> list[Account]:
        return [a for a in self.accounts if a.role is Role.ADMIN and a.fingerprint not in self.revoked]

    @property
    def in_force(self) -> list[Identity]:
        return [holder for holder in self.holders if holder.key not in self.revoked]


@dataclass(frozen=True, slots=True)
class Rotator:
    """`kept` and `dropped` name the strangers that are to stay trusted, and those that are not."""

    _records: RecordClient
    _kept: Collection[str] = ()
    _dropped: Collection[str] = ()

    def preview(self) -> RotationReport:
        self._held()
        return self._report(self._count())

    def begin(self) -> RotationReport:
        """Goes on with a rotation that has not been finished, if there is one."""
        records, held = self._records, self._held()
        if held and not held.is_finished:
            return self._follow(self._fetch_key(), finish=False)
        if old := [
            node.name
            for node in records.connection.call(calls.LIST_NODES, Nothing()).nodes
            if not node.release
        ]:
            raise too_old(old)
        census, before = self._count(), self._fetch_key()
        authority = replace(before, key=new_key())
        keys = (
            *(held.keys if held else ()),
            AuthorityKey.succeeding(before, authority.key, records.credentials),
        )
        first = Rotation(
            keys,
            holders=held.holders if held else (),
            admins=tuple(sorted(map(_holder_of, census.admins))),
            uncounted=tuple(sorted(census.zones)),
        )
        self._submit(_with_holders(first, census, census.holders, authority), authority)
        return self._follow(authority, finish=False)

    def finish(self) -> RotationReport:
        """After the first time, it only counts the zones that have returned."""
        if not self._held():
            raise InputError("no rotation has begun; run `fogorch authority rotate` first")
        return self._follow(self._fetch_key(), finish=True)

    def _follow(self, authority: Authority, *, finish: bool) -> RotationReport:
        """Adds the holders that turn up, and waits a while for the live nodes to renew."""
        connection = self._records.connection
        for pause_s in _PAUSES_S:
            connection.sleep(pause_s)
            report = self._report(self._amend(authority, finish=False))
            nodes = connection.call(calls.LIST_NODES, Nothing()).nodes
            if not any(node.state is Liveness.ALIVE and node.name in report.not_renewed for node in nodes):
                break
        return self._report(self._amend(authority, finish=True)) if finish else report

    def _amend(self, authority: Authority, *, finish: bool) -> _Census:
        held, census, trust = self._held(), self._count(), self._records.trust
        if not held or not trust.is_newest(authority):
            raise SupersededError("another administrator began a rotation at the same time, and that one won")
        old = [holder for holder in census.holders if not trust.is_current(holder.certificate)]
        new = _with_holders(held, census, old, authority)
        if (new := replace(new, is_finished=held.is_finished or finish)) != held:
            self._submit(replace(new, counter=held.counter + 1), authority)
        return census

    def _held(self) -> Rotation | None:
        trust = self._records.trust
        trust.learn_from(self._records.connection.call(calls.READ_REVOCATION, Nothing()).records)
        return trust.rotation.record if trust.rotation else None

    def _fetch_key(self) -> Authority:
        records = self._records
        reply = records.connection.call(calls.CERTIFY, records.sign(RotationOrder(records.connection.wall())))
        return unsealed_authority(reply.authority_key, records.credentials, records.trust)

    def _submit(self, rotation: Rotation, authority: Authority) -> None:
        records = self._records
        signed = records.trust.sign_rotation(rotation, authority, records.credentials.identity.name)
        if records.submit([signed]).superseded:
            raise SupersededError("another administrator changed the rotation at the same time; try again")
        records.trust.learn_from([signed])

    def _count(self) -> _Census:
        records, trust = self._records, self._records.trust
        found = records.connection.call(calls.FIND_CERTIFICATES, UserQuery())
        users = records.connection.call(calls.LIST_ACCOUNTS, UserQuery())
        accounts = self._valid(Account, users.accounts)
        revoked = frozenset(each.holder for each in self._valid(Revocation, found.revocations))
        vouched = {*map(_holder_of, accounts)}
        uncounted = trust.rotation.record.uncounted if trust.rotation else ()

        def is_stranger(holder: Identity) -> bool:
            if trust.lists(holder.certificate) or holder.key in revoked:
                return False
            if holder.role in USERS:
                return holder_in(holder.certificate) not in vouched
            is_expected = holder.role is Role.NODE and holder.zone in uncounted and not holder.signer
            return not is_expected and not trust.admits(holder.certificate)

        issued = filter(trust.generation_of, dict.fromkeys(found.found))
        holders = self._without([read_certificate(each)[0] for each in issued], is_stranger)
        nodes = (each for each in holders if each.role is Role.NODE and each.key not in revoked)
        zones = frozenset(node.zone for node in nodes)
        return _Census(holders, accounts, revoked, zones - {*found.zones}, zones)

    def _valid(self, kind: type[R], found: Iterable[Signed]) -> tuple[R, ...]:
        """A zone that has just returned may have a thief's."""
        admitted = (signed for signed in found if self._records.trust.admits(signed.certificate))
        return tuple(self._records.of_kind(kind, admitted))

    def _without(
        self, holders: list[Identity], is_stranger: Callable[[Identity], bool]
    ) -> tuple[Identity, ...]:
        strangers = [holder for holder in holders if is_stranger(holder) and holder.name not in self._kept]
        if undecided := [holder for holder in strangers if holder.name not in self._dropped]:
            names = sorted(
                {f"the {'signer' if each.signer else each.role} {each.name}" for each in undecided}
            )
            raise FogorchError(
                f"no administrator has vouched for the key of {', '.join(names)}, so it may be a thief's; "
                "give --drop NAME to void all that it has signed, or --keep NAME"
            )
        shut_out = {stranger.certificate for stranger in strangers}
        return tuple(holder for holder in holders if holder.certificate not in shut_out)

    def _report(self, census: _Census) -> RotationReport:
        trust, holders = self._records.trust, census.in_force
        held = trust.rotation.record if trust.rotation else None
        renewed = {holder.key for holder in holders if trust.is_current(holder.certificate)}
        return RotationReport(
            held.keys[-1].fingerprint if held else trust.cluster,
            not held or held.is_finished,
            _names(census.admins),
            _names(holder for holder in holders if holder.signer),
            _names(holder for holder in holders if holder.role not in USERS and holder.key not in renewed),
            held.uncounted if held else tuple(sorted(census.silent)),
        )


def _with_holders(
    rotation: Rotation, census: _Census, old: Iterable[Identity], authority: Authority
) -> Rotation:
    """`old` are the certificates that the newest key has not issued."""
    holders, sealed = {*rotation.holders, *map(_holder_of, census.accounts)}, dict(rotation.sealed_keys)
    for holder in old:
        holders.add(holder_in(holder.certificate))
        if holder.signer and holder.key not in (*census.revoked, *sealed):
            sealed[holder.key] = sealed_authority(authority, read_certificate(holder.certificate)[1])
    uncounted = tuple(zone for zone in rotation.uncounted if zone in census.silent)
    return replace(rotation, holders=tuple(sorted(holders)), uncounted=uncounted, sealed_keys=sealed)


def _holder_of(account: Account) -> bytes:
    return holder_id(Identity(account.role, account.name), from_point(account.public_key))


def _names(named: Iterable[Identity | Account]) -> tuple[str, ...]:
    return tuple(sorted({each.name for each in named}))
