"""Users' accounts, and how much of a quota a stack takes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.security.grants import Grant
from fogorch.security.identity import USERS, Credentials, Identity, Role, fingerprint, from_point, to_point
from fogorch.security.signing import Signed, Trust, require_author
from fogorch.spec.names import check_name
from fogorch.spec.resources import format_size
from fogorch.spec.stack import Group, Stack


@dataclass(frozen=True, slots=True)
class Quota:
    """As a limit, 0 is none. It also counts what is used."""

    stacks: int = 0
    containers: int = 0
    cpu_millis: int = 0
    memory_bytes: int = 0

    def __str__(self) -> str:
        return ", ".join(text for text, amount in zip(self.in_words(), astuple(self), strict=True) if amount)

    def in_words(self) -> tuple[str, ...]:
        """Returns a phrase for each field."""
        counts = ((self.stacks, "stack"), (self.containers, "container"), (self.cpu_millis / 1000, "core"))
        return (
            *(f"{n:g} {noun}{'' if n == 1 else 's'}" for n, noun in counts),
            format_size(self.memory_bytes),
        )

    def __add__(self, other: Quota) -> Quota:
        return Quota(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: int) -> Quota:
        return Quota(*(times * amount for amount in astuple(self)))


@tagged("Account", is_fleet_wide=True)
@dataclass(frozen=True, slots=True)
class Account:
    """One user, as signed by an administrator, or by a signer when the user has changed its key."""

    name: str
    role: Role
    public_key: bytes
    counter: int = 1
    grants: tuple[Grant, ...] = ()
    quota: Quota = Quota()

    def __post_init__(self) -> None:
        if self.role not in USERS:
            raise InputError(f"a user is an admin, a provider, a viewer or a participant, and no {self.role}")
        check_name("provider" if self.role is Role.PROVIDER else "user", self.name)
        if self.role is not Role.PROVIDER and (self.grants or self.quota != Quota()):
            raise InputError("only a provider has grants and a quota")
        from_point(self.public_key)

    @property
    def key(self) -> str:
        return account_key(self.name)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter,)

    @property
    def fingerprint(self) -> str:
        return fingerprint(from_point(self.public_key))

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN or author.signer, "an account")


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a stack takes: `per_node` on each node of the fleet, for its global services, and `fixed`."""

    stack: str
    fixed: Quota
    per_node: Quota

    @classmethod
    def of(cls, stack: Stack, earlier: Sequence[Group] = ()) -> Footprint:
        """A group that may yet be rolled back counts with the larger of its two specs."""
        fixed, per_node = Quota(bool(stack.groups)), Quota()
        for group in stack.groups:
            specs = [group, *(each for each in earlier if each.name == group.name)]
            fixed += _largest(_share(each) * each.replicas for each in specs if not each.everywhere)
            per_node += _largest(_share(each) for each in specs if each.everywhere)
        return cls(stack.name, fixed, per_node)


@dataclass(frozen=True, slots=True)
class UserQuery:
    name: str = ""


@dataclass(frozen=True, slots=True)
class AccountReport:
    """`footprints` are those of the providers' stacks. `nodes` has a count for each zone."""

    accounts: tuple[Signed, ...] = ()
    revoked: tuple[str, ...] = ()
    footprints: tuple[Footprint, ...] = ()
    nodes: tuple[int, ...] = ()
    unreachable: tuple[str, ...] = ()


def total(footprints: Iterable[Footprint], nodes: int) -> Quota:
    return sum((each.fixed + each.per_node * nodes for each in footprints), Quota())


def account_key(name: str) -> str:
    return f"account/{name}"


def _share(group: Group) -> Quota:
    cpu_millis = sum(max(_enforced(s.limits.cpu_millis), s.reservations.cpu_millis) for s in group.services)
    memory_bytes = sum(max(s.limits.memory_bytes, s.reservations.memory_bytes) for s in group.services)
    return Quota(containers=len(group.services), cpu_millis=cpu_millis, memory_bytes=memory_bytes)


def _largest(shares: Iterable[Quota]) -> Quota:
    return Quota(*map(max, zip(*map(astuple, shares), strict=True)))


def _enforced(cpu_millis: int) -> int:
    """The kernel knows no smaller limit."""
    return max(cpu_millis, 10) if cpu_millis else 0


def founding_account(admin: Credentials) -> Signed:
    """With it, the first administrator is listed and can be revoked like any other."""
    account = Account(admin.identity.name, Role.ADMIN, to_point(admin.key.public_key()))
    return Trust(admin.authority).sign(account, admin)
