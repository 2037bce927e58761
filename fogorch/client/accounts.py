"""Adds, changes and lists users."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from fogorch.client.record_client import RecordClient
from fogorch.errors import FogorchError, InputError, NotFoundError
from fogorch.records.users import Account, AccountReport, Quota, UserQuery, total
from fogorch.rpc import calls
from fogorch.rpc.messages import Nothing
from fogorch.security.config import Config
from fogorch.security.grants import Grant
from fogorch.security.identity import USERS, Role, new_key, to_point
from fogorch.spec.names import owner_of, suggestion

_NODES_IN_CONFIG = 8


@dataclass(frozen=True, slots=True)
class User:
    """`stacks` are a provider's, and `used` is what they take of its quota."""

    name: str
    role: Role
    grants: tuple[Grant, ...]
    quota: Quota
    used: Quota
    stacks: tuple[str, ...]
    is_revoked: bool


def users(records: RecordClient, name: str = "") -> tuple[User, ...]:
    report, accounts = _read(records, name)
    found = []
    for account in accounts.values():
        own = [each for each in report.footprints if owner_of(each.stack) == account.name]
        used, stacks = total(own, sum(report.nodes)), tuple(sorted(each.stack for each in own))
        is_revoked = account.fingerprint in report.revoked
        found.append(
            User(account.name, account.role, account.grants, account.quota, used, stacks, is_revoked)
        )
    return tuple(found)


def add(
    records: RecordClient, name: str, role: str, path: Path, grants: Collection[Grant], quota: Quota
) -> User:
    if role not in USERS:
        raise InputError(f"there is no role {role[:40]!r}; there are {', '.join(sorted(USERS))}")
    key = new_key()
    account = Account(name, Role(role), to_point(key.public_key()), 1, tuple(sorted(set(grants))), quota)
    report, accounts = _read(records, name)
    if last := accounts.get(name):
        if last.fingerprint not in report.revoked:
            raise InputError(f"there is a user {name} already; to give it a new key or role, revoke it first")
        account = replace(account, counter=last.counter + 1)
    try:
        path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise InputError(f"cannot make {path} for {name}'s key: {error.strerror}") from None
    try:
        reply = records.connection.call(calls.CERTIFY, records.sign(account))
        records.trust.learn_from(reply.first_contacts)
        credentials = records.trust.credentials_for(key, reply.certificate)
        nodes = records.connection.call(calls.LIST_CONTACTS, Nothing()).addresses[:_NODES_IN_CONFIG]
    except FogorchError:
        path.unlink()
        raise
    Config(nodes, credentials, reply.join_endpoints).write(path)
    records.update(account, f"the user {name}")
    return users(records, name)[0]


def change(records: RecordClient, name: str, grants: Collection[Grant] | None, quota: Quota | None) -> User:
    last = account_of(records, name)
    if users(records, name)[0].is_revoked:
        raise InputError(f"{name} is revoked; add it again, with the terms that it is to have")
    new_grants = last.grants if grants is None else tuple(sorted(set(grants)))
    new = replace(last, grants=new_grants, quota=quota or last.quota)
    if new != last:
        records.update(replace(new, counter=last.counter + 1), f"the user {name}")
    return users(records, name)[0]


def account_of(records: RecordClient, name: str) -> Account:
    _, accounts = _read(records)
    if name not in accounts:
        raise NotFoundError(f"there is no user {name[:80]!r}{suggestion(name, accounts)}")
    return accounts[name]


def _read(records: RecordClient, name: str = "") -> tuple[AccountReport, dict[str, Account]]:
    report = records.connection.call(calls.LIST_ACCOUNTS, UserQuery(name))
    entries = [records.verified(Account, signed) for signed in report.accounts]
    entries.sort(key=lambda entry: (entry.key, entry.order))
    return report, {entry.record.name: entry.record for entry in entries}
