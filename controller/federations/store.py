"""A federation in the database: who belongs to it, and what each of them may see of it."""

from dataclasses import replace
from typing import Self

from controller.database import Records
from fogorch.errors import DeniedError, NotFoundError
from fogorch.learning.federated.federations import Federation, Notice, Participation, RoundReport
from fogorch.learning.federated.messages import AGGREGATOR
from fogorch.security.identity import Identity, Role
from fogorch.spec.names import check_name

_NOTICES_KEPT = 50


class StoredFederation:
    """One federation, for one transaction."""

    def __init__(self, records: Records, federation: Federation) -> None:
        self.federation = federation
        self.records = records

    @classmethod
    def open(cls, records: Records, name: str, caller: Identity | None) -> Self:
        """A `caller` finds only the federations that are shown to it."""
        found = records.get(Federation, check_name("federation", name))
        if not found or (caller and not is_shown(found, caller.name)):
            raise missing(name)
        return cls(records, found)

    @classmethod
    def for_owner(cls, records: Records, name: str, caller: Identity, *, admin_may: bool = False) -> Self:
        """With `admin_may`, an administrator can act as the owner. Otherwise it counts as any user."""
        if admin_may and caller.role is Role.ADMIN:
            return cls.open(records, name, None)
        stored = cls.open(records, name, caller)
        if caller.name != stored.federation.owner:
            raise DeniedError(f"only {stored.federation.owner}, who created {name}, may do that")
        return stored

    def change(self, **changes: object) -> Federation:
        changed = replace(self.federation, **changes)  # type: ignore[arg-type]
        self.federation = replace(changed, participants=len(changed.active))
        self.records.put(self.federation, changed.name)
        return self.federation

    def put_members(self, *changed: Participation) -> Federation:
        members = {member.name: member for member in (*self.federation.members, *changed)}
        return self.change(members=tuple(members[name] for name in sorted(members)))

    def note(self, wall: float, text: str) -> Federation:
        notices = self.federation.notices
        if notices and notices[-1].text == text:
            return self.federation
        return self.change(notices=(*notices, Notice(wall, text))[-_NOTICES_KEPT:])

    def report(self, number: int) -> RoundReport | None:
        return self.records.get(RoundReport, f"{self.federation.name}/{number}")

    def put_report(self, report: RoundReport) -> None:
        self.records.put(report, f"{self.federation.name}/{report.number}")


def missing(name: str) -> NotFoundError:
    return NotFoundError(
        f"you have no federation {name!r}; `fogorch federation list` shows those open to you"
    )


def is_shown(federation: Federation, user: str) -> bool:
    terms = federation.definition
    named = (
        federation.owner,
        *terms.invited,
        *terms.fleets,
        *(m.user for m in federation.members if not m.is_expelled),
    )
    return terms.is_open or user in named


def as_seen(federation: Federation, user: str) -> Federation:
    """Nobody but the owner learns who else takes part."""
    if user == federation.owner:
        return federation
    own = tuple(member for member in federation.members if member.user == user)
    return replace(
        federation,
        definition=replace(federation.definition, invited=(), fleets=()),
        members=own,
        notices=federation.notices if any(member.is_active for member in own) else (),
    )


def name_of(user: str, seat: str) -> str:
    return f"{user}/{check_name('seat', seat)}" if seat else user


def member_for(federation: Federation, user: str, seat: str) -> str:
    """The name under which the user takes part."""
    if seat == AGGREGATOR and user == federation.owner:
        return AGGREGATOR
    if seat != AGGREGATOR and (name := name_of(user, seat)) in federation.active:
        return name
    if any(member.user == user and member.is_expelled for member in federation.members):
        raise DeniedError(f"{user} has been expelled from {federation.name}")
    if not is_shown(federation, user):
        raise missing(federation.name)
    if seat == AGGREGATOR:
        raise DeniedError(f"only {federation.owner}, who created {federation.name}, may aggregate")
    raise DeniedError(f"{name} has not joined {federation.name}")
