"""Messages between a federation's members. Each stays in the database until its recipient has read it."""

from dataclasses import dataclass, replace

from controller.database import Records
from controller.federations.store import StoredFederation, member_for
from fogorch.codec.tags import tagged
from fogorch.errors import InputError, NotFoundError
from fogorch.learning.federated.messages import AGGREGATOR, NEXT, Cursor, Mail, MailList
from fogorch.rpc.messages import Nothing
from fogorch.security.identity import Identity
from fogorch.spec.names import suggestion

MAX_MESSAGES, MAX_BYTES = 200, 16 * 2**20
"""The most unread mail that one sender can have with one recipient."""

_NONCES_KEPT = 256


@tagged("Postmark")
@dataclass(frozen=True, slots=True)
class MailCounter:
    last: int = 0
    nonces: tuple[int, ...] = ()


def post(records: Records, caller: Identity, message: Mail) -> Nothing:
    stored = StoredFederation.open(records, message.federation, caller)
    federation = stored.federation
    sender = _member_of(stored, caller, message.sender)
    counter = records.get(MailCounter, federation.name) or MailCounter()
    if message.nonce in counter.nonces:
        return Nothing()
    recipients, shown_as = _route(stored, sender, message.to)
    sent = replace(message, to="", sender=shown_as, round=federation.round + 1, number=counter.last + 1)
    for recipient in recipients:
        folder = f"{_box(stored, recipient)}{sender} "
        waiting = records.sizes(Mail, folder)
        if len(waiting) >= MAX_MESSAGES or sum(waiting.values()) + len(message.arrays) > MAX_BYTES:
            who = recipient if sender == AGGREGATOR else "the recipient"
            hint = "; write to the others one by one, or expel it" if len(recipients) > 1 else ""
            raise InputError(
                f"{who} has not read your last {len(waiting)} messages, so this one was not sent{hint}"
            )
        records.put(sent, f"{folder}{sent.number}")
    records.put(MailCounter(sent.number, (*counter.nonces, message.nonce)[-_NONCES_KEPT:]), federation.name)
    return Nothing()


def read(records: Records, caller: Identity, cursor: Cursor) -> MailList:
    stored = StoredFederation.open(records, cursor.federation, caller)
    box = _box(stored, _member_of(stored, caller, cursor.seat))
    keys = {int(key.rpartition(" ")[2]): key for key in records.sizes(Mail, box)}
    for number in sorted(keys):
        if number > cursor.after:
            return MailList(tuple(filter(None, [records.get(Mail, keys[number])])))
        records.delete(Mail, keys[number])
    return MailList()


def discard(stored: StoredFederation, member: str | None = None) -> None:
    """Deletes the unread mail of one member, or of all."""
    for key in stored.records.sizes(Mail, _box(stored, member) if member else f"{stored.federation.name} "):
        stored.records.delete(Mail, key)


def _member_of(stored: StoredFederation, caller: Identity, seat: str) -> str:
    is_owner = caller.name == stored.federation.owner and not seat
    return member_for(stored.federation, caller.name, AGGREGATOR if is_owner else seat)


def _route(stored: StoredFederation, sender: str, to: str) -> tuple[list[str], str]:
    """The recipients, and what they are told of the sender."""
    ring = stored.federation.ring
    if sender == AGGREGATOR:
        if to and to not in ring:
            raise NotFoundError(f"{to[:130]!r} does not take part{suggestion(to, ring)}")
        return [to] if to else ring, "aggregator"
    if to == NEXT:
        return [ring[(ring.index(sender) + 1) % len(ring)]], "previous"
    if to:
        raise InputError(f"a participant writes to the aggregator, or to {NEXT!r}")
    return [AGGREGATOR], sender


def _box(stored: StoredFederation, member: str) -> str:
    return f"{stored.federation.name} {member} "
