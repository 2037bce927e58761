"""Letters between a federation's members. Each stays in the database until its recipient has had it."""

from dataclasses import dataclass, replace

from controller.federations.books import Book, member_for
from fogorch.codec.tags import tagged
from fogorch.errors import InputError, NotFoundError
from fogorch.learning.federated.messages import AGGREGATOR, NEXT, Cursor, Letter, Letters
from fogorch.security.identity import Identity
from fogorch.spec.names import suggestion

MAX_LETTERS, MAX_BYTES = 200, 16 * 2**20
"""What may wait from one sender for one recipient."""

_NONCES_KEPT = 256


@tagged("Postmark")
@dataclass(frozen=True, slots=True)
class MailCounter:
    last: int = 0
    nonces: tuple[int, ...] = ()


def post(book: Book, caller: Identity, letter: Letter) -> None:
    federation, records = book.federation, book.records
    sender = _correspondent(book, caller, letter.sender)
    mark = records.get(MailCounter, federation.name) or MailCounter()
    if letter.nonce in mark.nonces:
        return
    recipients, shown_as = _route(book, sender, letter.to)
    sent = replace(letter, to="", sender=shown_as, round=federation.round + 1, number=mark.last + 1)
    for recipient in recipients:
        folder = f"{_box(book, recipient)}{sender} "
        waiting = records.sizes(Letter, folder)
        if len(waiting) >= MAX_LETTERS or sum(waiting.values()) + len(letter.arrays) > MAX_BYTES:
            who = recipient if sender == AGGREGATOR else "the recipient"
            hint = "; write to the others one by one, or expel it" * (len(recipients) > 1)
            raise InputError(
                f"{who} has not read your last {len(waiting)} messages, so this one was not sent{hint}"
            )
        records.put(sent, f"{folder}{sent.number}")
    records.put(MailCounter(sent.number, (*mark.nonces, letter.nonce)[-_NONCES_KEPT:]), federation.name)


def read(book: Book, caller: Identity, cursor: Cursor) -> Letters:
    box = _box(book, _correspondent(book, caller, cursor.seat))
    keys = {int(key.rpartition(" ")[2]): key for key in book.records.sizes(Letter, box)}
    for number in sorted(keys):
        if number > cursor.after:
            return Letters(tuple(filter(None, [book.records.get(Letter, keys[number])])))
        book.records.delete(Letter, keys[number])
    return Letters()


def discard(book: Book, member: str | None = None) -> None:
    """What waits for one member, or for all."""
    for key in book.records.sizes(Letter, _box(book, member) if member else f"{book.federation.name} "):
        book.records.delete(Letter, key)


def _correspondent(book: Book, caller: Identity, seat: str) -> str:
    is_owner = caller.name == book.federation.owner and not seat
    return member_for(book.federation, caller.name, AGGREGATOR if is_owner else seat)


def _route(book: Book, sender: str, to: str) -> tuple[list[str], str]:
    """The recipients, and what they are told of the sender."""
    ring = book.federation.ring
    if sender == AGGREGATOR:
        if to and to not in ring:
            raise NotFoundError(f"{to[:130]!r} does not take part{suggestion(to, ring)}")
        return [to] if to else ring, "aggregator"
    if to == NEXT:
        return [ring[(ring.index(sender) + 1) % len(ring)]], "previous"
    if to:
        raise InputError(f"a participant writes to the aggregator, or to {NEXT!r}")
    return [AGGREGATOR], sender


def _box(book: Book, member: str) -> str:
    return f"{book.federation.name} {member} "
