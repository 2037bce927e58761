"""Answers the calls that manage federations. Each is one transaction, so any controller can take it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from controller.context import Context
from controller.database import Records
from controller.federations import mail
from controller.federations.leadership import LeaderLease
from controller.federations.store import StoredFederation, as_seen, is_shown, member_for, name_of
from controller.registry.store import StoredModel
from fogorch.codec import wire
from fogorch.errors import DeniedError, InputError, NotFoundError
from fogorch.learning.federated import calls
from fogorch.learning.federated.federations import (
    Definition,
    Federation,
    Participation,
    RoundReport,
    Status,
)
from fogorch.learning.federated.messages import (
    Annotation,
    Cursor,
    FederationList,
    FederationRef,
    Lineage,
    MailList,
    StartRequest,
)
from fogorch.learning.federated.registry import MAX_USERS
from fogorch.learning.reasons import MAX_MODEL_BYTES
from fogorch.rpc.messages import Nothing
from fogorch.security.identity import Identity, Role
from fogorch.spec.names import check_name, suggestion
from fogorch.spec.resources import format_size

MAX_FEDERATIONS = 100
"""The most that one user can own."""

_PAGE_ROUNDS, _PAGE_BYTES = 200, 2**21


class FederationService:
    """`on_change` is told the name of a federation after each change."""

    def __init__(self, context: Context, on_change: Callable[[str], None]) -> None:
        self._context = context
        context.answer(calls.LIST_FEDERATIONS, _list)
        context.answer(calls.CREATE, _create, on_change)
        context.answer(calls.UPDATE, _update, on_change)
        context.answer(calls.START, _start, on_change)
        context.answer(calls.CANCEL, _cancel, on_change)
        context.answer(calls.DELETE, _delete, on_change)
        context.answer(calls.JOIN, _join, on_change)
        context.answer(calls.LEAVE, _leave, on_change)
        context.answer(calls.EXPEL, _expel, on_change)
        context.answer(calls.ANNOTATE, self._annotate, on_change)
        context.answer(calls.POST, mail.post, lambda name: context.announce(f"mail/{name}"))
        context.router.add_identified(calls.READ_MAIL, self._read_mail)
        context.router.add_identified(calls.READ_LINEAGE, self._read_lineage)

    def _annotate(self, records: Records, caller: Identity, annotation: Annotation) -> Federation:
        stored = StoredFederation.for_owner(records, annotation.federation, caller)
        for member in _named(stored, annotation.member) if annotation.member else ():
            score = member.score if annotation.score is None else annotation.score
            reward = member.reward if annotation.reward is None else annotation.reward
            stored.put_members(replace(member, score=score, reward=reward))
        return stored.note(self._context.wall(), annotation.text) if annotation.text else stored.federation

    async def _read_mail(self, caller: Identity, cursor: Cursor) -> MailList:
        look = partial(mail.read, caller=caller, cursor=cursor)
        topic = f"mail/{cursor.federation}"
        return await self._context.await_news(
            topic, cursor.wait_s, caller, look, lambda found: found.messages
        )

    async def _read_lineage(self, caller: Identity, cursor: Cursor) -> Lineage:
        first: list[Federation] = []
        look = partial(_lineage, caller=caller, cursor=cursor)

        def is_news(found: Lineage) -> object:
            first.append(found.federation)
            return found.rounds or found.federation.is_over or found.federation.notices != first[0].notices

        topic = f"federation/{cursor.federation}"
        return await self._context.await_news(topic, cursor.wait_s, caller, look, is_news)


def _lineage(records: Records, caller: Identity, cursor: Cursor) -> Lineage:
    stored = StoredFederation.open(records, cursor.federation, caller)
    seen, is_owner = as_seen(stored.federation, caller.name), caller.name == stored.federation.owner
    own = {member.name for member in seen.members}
    if not (own or is_owner):
        raise DeniedError(f"only those who take part in {seen.name} see its rounds")
    reports: list[RoundReport] = []
    size = 0
    for number in range(cursor.after + 1, min(seen.round, cursor.after + _PAGE_ROUNDS) + 1):
        report = stored.report(number)
        if not report or size > _PAGE_BYTES:
            break
        if cursor.wait_s and number == seen.round and not (report.verdict or seen.is_over):
            break
        reports.append(replace(report, traces=tuple(t for t in report.traces if t.member in own)))
        size += len(wire.encode(reports[-1]))
    return Lineage(seen, tuple(reports))


def _list(records: Records, caller: Identity, wanted: FederationRef) -> FederationList:
    if wanted.federation:
        named = StoredFederation.open(records, wanted.federation, caller).federation
        return FederationList((as_seen(named, caller.name),))
    found = []
    for each in records.all(Federation).values():
        if is_shown(each, caller.name):
            found.append(replace(as_seen(each, caller.name), notices=()))
        elif caller.role is Role.ADMIN:  # An administrator sees enough to delete it.
            found.append(_outline(each))
    return FederationList(tuple(found))


def _outline(federation: Federation) -> Federation:
    terms = Definition(federation.name, rounds=federation.definition.rounds)
    return Federation(
        terms, federation.owner, federation.status, federation.round, participants=federation.participants
    )


def _create(records: Records, caller: Identity, terms: Definition) -> Federation:
    if found := records.get(Federation, terms.name):
        if (found.owner, found.definition, found.status) == (caller.name, terms, Status.CREATED):
            return found
        raise InputError(f"there is a federation {terms.name} already")
    if sum(each.owner == caller.name for each in records.all(Federation).values()) >= MAX_FEDERATIONS:
        raise InputError(f"{caller.name} has {MAX_FEDERATIONS} federations, which is the limit; remove one")
    model = StoredModel.claim(records, terms.model, caller.name)
    if model.info.owner != caller.name:
        raise DeniedError(
            f"participants would read {terms.model}, so only {model.info.owner} may have it trained"
        )
    model.change(federations=(*model.info.federations, terms.name))
    return StoredFederation(records, Federation(terms, caller.name)).change()


def _update(records: Records, caller: Identity, terms: Definition) -> Federation:
    stored = StoredFederation.for_owner(records, terms.name, caller)
    old = stored.federation
    if terms.model != old.definition.model:
        raise InputError(
            f"{terms.name} trains {old.definition.model}; for another model, create another federation"
        )
    if terms.rounds < old.round:
        raise InputError(f"{terms.name} has done {old.round} rounds already")
    return stored.change(definition=terms)


def _start(records: Records, caller: Identity, request: StartRequest) -> Federation:
    """A federation that is over goes on from where it was, if it has rounds left."""
    stored = StoredFederation.for_owner(records, request.federation, caller)
    old = stored.federation
    model = StoredModel.for_reader(records, old.definition.model, caller.name)
    if old.name not in model.info.federations:
        raise InputError(f"the model that {old.name} trained has been deleted")
    if old.status is Status.FINISHED and old.round >= old.definition.rounds:
        raise InputError(f"{old.name} has done its {old.round} rounds; give it more, and start it again")
    which = request.which or old.version or model.info.current
    version = model.info.version(which) if which else None
    if old.status is Status.RUNNING:
        if request.which and version and version.number != old.version:
            raise InputError(f"{old.name} is running; cancel it to begin from another version")
        return old
    if version and version.size > MAX_MODEL_BYTES:
        raise InputError(
            f"a federation trains at most {format_size(MAX_MODEL_BYTES)}, not {format_size(version.size)}"
        )
    records.delete(LeaderLease, old.name)
    return stored.change(status=Status.RUNNING, version=version.number if version else 0)


def _cancel(records: Records, caller: Identity, ref: FederationRef) -> Federation:
    stored = StoredFederation.for_owner(records, ref.federation, caller, admin_may=True)
    found = stored.federation if stored.federation.is_over else stored.change(status=Status.CANCELLED)
    return found if found.owner == caller.name else _outline(found)


def _delete(records: Records, caller: Identity, ref: FederationRef) -> Nothing:
    stored = StoredFederation.for_owner(records, ref.federation, caller, admin_may=True)
    name = stored.federation.name
    if stored.federation.status is Status.RUNNING:
        raise InputError(f"{name} is running; cancel it first")
    if model := StoredModel.find(records, stored.federation.definition.model):
        model.change(federations=tuple(other for other in model.info.federations if other != name))
    mail.discard(stored)
    for number in range(1, stored.federation.round + 1):
        records.delete(RoundReport, f"{name}/{number}")
    for kind in (Federation, LeaderLease, mail.MailCounter):
        records.delete(kind, name)
    return Nothing()


def _join(records: Records, caller: Identity, ref: FederationRef) -> Federation:
    stored, user = StoredFederation.open(records, ref.federation, caller), caller.name
    found, name = stored.federation, name_of(user, ref.seat)
    terms, members = found.definition, {member.name: member for member in found.members}
    if name not in found.active:
        if found.is_over:
            raise InputError(f"{found.name} is {found.status}")
        if any(m.is_expelled and m.name in (name, user) for m in members.values()):
            raise DeniedError(f"{name} has been expelled from {found.name}")
        if not (terms.is_open or user in (found.owner, *terms.invited, *terms.fleets)):
            raise DeniedError(f"{user} is no longer invited to {found.name}")
        if ref.seat and user not in terms.fleets:
            raise DeniedError(f"only the fleets that {found.owner} names may take seats in {found.name}")
        if name not in members and len(members) >= MAX_USERS:
            raise InputError(f"{found.name} has had {MAX_USERS:,} participants, which is the limit")
    known = members.get(name, Participation(name))
    zone = check_name("zone", ref.zone) if ref.zone else known.zone
    return as_seen(stored.put_members(replace(known, zone=zone, has_left=False)), user)


def _leave(records: Records, caller: Identity, ref: FederationRef) -> Nothing:
    stored = StoredFederation.open(records, ref.federation, caller)
    name = name_of(caller.name, ref.seat)
    if not any(member.name == name and member.has_left for member in stored.federation.members):
        member_for(stored.federation, caller.name, ref.seat)  # Raises unless it takes part.
        stored.put_members(replace(stored.federation.active[name], has_left=True))
        mail.discard(stored, name)
    return Nothing()


def _expel(records: Records, caller: Identity, ref: FederationRef) -> Federation:
    """Expelling a user ends all its seats and its invitation, and it cannot come back."""
    stored = StoredFederation.for_owner(records, ref.federation, caller)
    members, terms = _named(stored, ref.seat), stored.federation.definition
    if all(member.name != ref.seat for member in members):
        members.append(Participation(ref.seat))
    for member in members:
        mail.discard(stored, member.name)
    invited, fleets = (
        tuple(user for user in each if user != ref.seat) for each in (terms.invited, terms.fleets)
    )
    stored.change(definition=replace(terms, invited=invited, fleets=fleets))
    return stored.put_members(*(replace(member, is_expelled=True) for member in members))


def _named(stored: StoredFederation, name: str) -> list[Participation]:
    members = stored.federation.members
    if found := [member for member in members if name in (member.name, member.user)]:
        return found
    raise NotFoundError(
        f"{name[:130]!r} has not joined{suggestion(name, [member.name for member in members])}"
    )
