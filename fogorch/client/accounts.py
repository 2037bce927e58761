"""Adds, changes and lists users."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from cryptography import x509

from fogorch.client.author import Author
from fogorch.core import calls
from fogorch.core.config import Config
from fogorch.core.errors import FogorchError, InputError, NotFoundError, ProtocolError
from fogorch.core.grants import Grant
from fogorch.core.identity import USERS, Credentials, Role, new_key, to_point
from fogorch.core.messages import Nothing
from fogorch.core.names import owner_of, suggestion
from fogorch.core.users import Account, AccountReport, Quota, UserQuery, total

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


def parse_role(name: str) -> Role:
    if name not in USERS:
        raise InputError(f"there is no role {name[:40]!r}; there are {', '.join(sorted(USERS))}")
    return Role(name)


def users(author: Author, name: str = "") -> tuple[User, ...]:
    report, accounts = _read(author, name)
    found = []
    for account in accounts.values():
        own = [each for each in report.footprints if owner_of(each.stack) == account.name]
        used, stacks = total(own, sum(report.nodes)), tuple(sorted(each.stack for each in own))
        is_revoked = account.fingerprint in report.revoked
        found.append(
            User(account.name, account.role, account.grants, account.quota, used, stacks, is_revoked)
        )
    return tuple(found)


def add(author: Author, name: str, role: Role, path: Path, grants: Collection[Grant], quota: Quota) -> User:
    key = new_key()
    account = Account(name, role, to_point(key.public_key()), 1, tuple(sorted(set(grants))), quota)
    if path.exists():
        raise InputError(f"{path} exists; name another file for {name}'s key")
    report, accounts = _read(author)
    if last := accounts.get(name):
        if last.fingerprint not in report.revoked:
            raise InputError(f"there is a user {name} already; to give it a new key or role, revoke it first")
        account = replace(account, counter=last.counter + 1)
    welcome = author.connection.call(calls.CERTIFY, author.sign(account))
    if author.trust.holder_of(welcome.certificate).key != account.fingerprint:
        raise ProtocolError("the signer's answer has another's certificate")
    own = accounts[author.credentials.identity.name]
    if not own.counter:
        author.order(replace(own, counter=1), own.name)
    credentials = Credentials(
        author.credentials.authority, x509.load_der_x509_certificate(welcome.certificate), key
    )
    nodes = author.connection.call(calls.LIST_CONTACTS, Nothing()).addresses[:_NODES_IN_CONFIG]
    Config(nodes, credentials, welcome.doors).write(path)
    try:
        author.order(account, f"the user {name}")
    except FogorchError:
        path.unlink()
        raise
    return users(author, name)[0]


def change(author: Author, name: str, grants: Collection[Grant] | None, quota: Quota | None) -> User:
    last = account_of(author, name)
    new_grants = last.grants if grants is None else tuple(sorted(set(grants)))
    new = replace(last, grants=new_grants, quota=quota or last.quota)
    if new != last:
        author.order(replace(new, counter=last.counter + 1), f"the user {name}")
    return users(author, name)[0]


def account_of(author: Author, name: str) -> Account:
    _, accounts = _read(author)
    if name not in accounts:
        raise NotFoundError(f"there is no user {name[:80]!r}{suggestion(name, accounts)}")
    return accounts[name]


def _read(author: Author, name: str = "") -> tuple[AccountReport, dict[str, Account]]:
    """A cluster's first administrator has an account with the counter 0, until it adds a second user."""
    report, me = author.connection.call(calls.LIST_ACCOUNTS, UserQuery(name)), author.credentials.identity
    own = [Account(me.name, me.role, to_point(author.credentials.key.public_key()), 0)] * (
        name in ("", me.name)
    )
    entries = sorted((author.verified(Account, signed) for signed in report.accounts), key=lambda e: e.order)
    newest = {account.name: account for account in (*own, *(entry.record for entry in entries))}
    return report, dict(sorted(newest.items()))
