"""Keeps a provider to its own stacks: in what it may ask about, and in what it is told."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from fogorch.errors import DeniedError, NotFoundError
from fogorch.learning.federated.messages import WorkRequest
from fogorch.learning.federated.transfers import Piece
from fogorch.records.bindings import Binding
from fogorch.records.blobs import Audience, BlobQuery, ChunkUpload, ImageQuery
from fogorch.records.keys import KeyQuery, KeyUpload
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion
from fogorch.records.users import UserQuery
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import BidQuery, EventQuery, News, Nothing, Query, UsageQuery, Wanted
from fogorch.rpc.reports import AuditReport, EventReport, MoveReport, TaskReport, UsageReport
from fogorch.security.identity import Identity
from fogorch.security.signing import Signed
from fogorch.spec.names import HINT, NO_STACK, not_owned

_ROWS = {
    TaskReport: "tasks",
    EventReport: "events",
    UsageReport: "rows",
    AuditReport: "deeds",
    MoveReport: "moves",
}


async def filter_for_provider(
    call: Call[Any, Any], provider: Identity, argument: Any, handler: Callable[[Any], Awaitable[Any]]
) -> Any:
    for stack in _stacks_in(argument):
        if not provider.may_change(stack):
            raise DeniedError(not_owned(provider.name, stack))
    try:
        reply = await handler(UserQuery(provider.name) if isinstance(argument, UserQuery) else argument)
    except NotFoundError as error:
        # A hint must not name another's stack. An error crosses zones as text, so only its text can tell.
        plain, _, hint = str(error).partition(HINT)
        is_foreign = plain.startswith(NO_STACK) and not provider.may_change(hint.strip("'?"))
        raise NotFoundError(plain) if is_foreign else error from None
    if rows := _ROWS.get(type(reply)):
        own = tuple(row for row in getattr(reply, rows) if provider.may_change(row.stack))
        return replace(reply, **{rows: own})
    return reply


def _stacks_in(argument: object) -> Iterator[str]:
    """Yields the stacks that an argument names, and refuses any kind of argument that is not listed."""
    match argument:
        case Query(stack) | EventQuery(stack) | UsageQuery(stack):
            yield from filter(None, [stack])
        case Audience(stack) | KeyQuery(stack):
            yield stack
        case Request():
            yield argument.stack.name
        case BidQuery():
            yield argument.bid_request.stack
        case BlobQuery(audience) | ChunkUpload(audience) | KeyUpload(audience):
            yield audience.stack
        case Wanted(keys) if all(key.startswith("bygone/") for key in keys):
            yield from (key.split("/")[1] for key in keys)
        case Wanted(keys) if all(key.startswith("allotment/") for key in keys):
            yield from (key.rpartition("/")[2] for key in keys)
        case News(records) if all(signed.is_a(Request, PastVersion, Binding) for signed in records):
            pass  # What is signed is checked against its author.
        case Piece() | WorkRequest():
            pass  # These carry a controller's ticket.
        case Signed() | Nothing() | ImageQuery() | UserQuery():
            pass
        case _:
            raise DeniedError("that takes an administrator")
