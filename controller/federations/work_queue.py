"""Where members fetch work items and hand in their results. Nobody is ever called: they all dial out.

All of this is in memory. After a restart the round is simply asked for again, and members that have done it
send what they have.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from controller.context import Context, pause
from fogorch.errors import InputError, NotFoundError
from fogorch.learning.aggregation import Contribution
from fogorch.learning.federated.federations import Method, Trace
from fogorch.learning.federated.messages import SILENCE_S, WorkItem, WorkKind, WorkResult
from fogorch.learning.federated.transfers import BlobRef, Inbox, Offset, Payload, Piece
from fogorch.learning.reasons import MAX_MODEL_BYTES, DropReason, InvalidModelError
from fogorch.learning.rounds import Reply, Round

_HEADER_SLACK_BYTES = 2**16


@dataclass(frozen=True, slots=True, kw_only=True)
class MemberReply(Reply):
    """Adds what the lineage needs. A `node` has merged it with its zone, and reported `zone_traces`."""

    result: WorkResult
    base: BlobRef | None
    node: str = ""
    zone_traces: tuple[Trace, ...] = ()


@dataclass(slots=True, eq=False)
class Assignment:
    """One member's part in a round. `zone` is set if its blobs may go through a zone aggregator."""

    member: str
    item: WorkItem
    round: Round[MemberReply]
    payloads: dict[str, Payload]
    zone: str = ""
    is_batched: bool = False
    inboxes: dict[str, Inbox] = field(default_factory=dict)
    """One for the member, and one for each node that acts for it."""

    def receive(self, piece: Piece, sender: str = "") -> Offset:
        if reason := self._check_size(piece.blob):
            raise InputError(reason.value)
        if sender not in self.inboxes:
            self.inboxes = {name: box for name, box in self.inboxes.items() if not name} | {sender: Inbox()}
        return self.inboxes[sender].add(piece)

    def take(self, blob: BlobRef, sender: str = "") -> bytes:
        return self.inboxes.get(sender, Inbox()).take(blob)

    async def read(self, context: Context, blob: BlobRef, samples: int, sender: str = "") -> Contribution:
        """Raises `InvalidModelError`, or `NotFoundError` if pieces are missing."""
        if self.round.base is not None:
            if self.item.base and blob.sha512 == self.item.base.sha512:
                return self.round.validate(None, samples)
            if reason := self._check_size(blob):
                raise InvalidModelError(reason)
        return await context.compute(
            partial(self.round.validate, self.take(blob, sender), samples), blob.size
        )

    def _check_size(self, blob: BlobRef) -> DropReason | None:
        # A batch of split learning has a size of its own.
        base = self.item.base if self.item.method is not Method.SPLIT else None
        limit = base.size + _HEADER_SLACK_BYTES if base else MAX_MODEL_BYTES
        if blob.size <= limit:
            return None
        return DropReason.WRONG_SHAPES if limit < MAX_MODEL_BYTES else DropReason.TOO_LARGE


class WorkQueue:
    def __init__(self, context: Context) -> None:
        self.assignments: dict[str, Assignment] = {}
        self.now = asyncio.get_running_loop().time
        self._context = context
        self._heard_at: dict[str, float] = {}
        self._assigned: dict[str, asyncio.Event] = {}
        self._waiters: set[asyncio.Event] = set()

    def hear(self, member: str) -> None:
        was_present, self._heard_at[member] = self.is_present(member), self.now()
        if not was_present:
            self.wake()

    def expect(self, members: Iterable[str], *, anew: bool) -> None:
        """Counts members as present, so that they have time to call. With `anew`, also the silent ones."""
        self._heard_at |= {name: self.now() for name in members if anew or name not in self._heard_at}

    def is_present(self, member: str) -> bool:
        return self.now() - self._heard_at.get(member, -SILENCE_S) < SILENCE_S

    @property
    def is_deserted(self) -> bool:
        return self.now() - max(self._heard_at.values(), default=-SILENCE_S) > 4 * SILENCE_S

    def assign(self, assignment: Assignment) -> None:
        self.assignments[assignment.member] = assignment
        if assignment.member in self._assigned:
            self._assigned[assignment.member].set()

    def close(self, current: Round[MemberReply]) -> None:
        current.close()
        self.assignments = {name: a for name, a in self.assignments.items() if a.round is not current}

    def clear(self) -> None:
        """Ends all assignments, and answers every member that waits for one."""
        self.assignments = {}
        for assigned in self._assigned.values():
            assigned.set()

    def wake(self) -> None:
        for waiter in self._waiters:
            waiter.set()

    async def until(self, condition: Callable[[], object], deadline: float = math.inf) -> None:
        self._waiters.add(waiter := asyncio.Event())
        try:
            while not condition() and self.now() < deadline:
                await pause(waiter, min(1, deadline - self.now()))  # A member's silence wakes nobody.
        finally:
            self._waiters.remove(waiter)

    def find(self, member: str, item: int | None = None) -> Assignment | None:
        """The member's unfinished assignment. If an `item` is given, it must be that one."""
        found = self.assignments.get(member)
        return (
            None if not found or found.round.check(member, found.item.id if item is None else item) else found
        )

    def require(self, member: str, item: int | None = None) -> Assignment:
        if not (found := self.find(member, item)):
            raise NotFoundError("the round has moved on")
        return found

    async def wait_for(self, member: str, wait_s: float) -> Assignment | None:
        if not self.find(member):
            assigned = self._assigned.setdefault(member, asyncio.Event())
            assigned.clear()
            await pause(assigned, wait_s)
        return self.find(member)

    async def submit(self, member: str, result: WorkResult) -> DropReason | None:
        """Returns why its update was dropped, if it was. One that comes late, or again, is ignored."""
        if not (assignment := self.find(member, result.item)):
            return None
        reply = MemberReply(result=result.without_data(), base=assignment.item.base)
        # Only training has samples to count.
        samples = result.samples if assignment.item.kind is WorkKind.TRAIN else 1
        try:
            if result.update:
                reply = replace(reply, update=await assignment.read(self._context, result.update, samples))
        except NotFoundError:
            return None  # Pieces are missing, so the member is asked again.
        except InvalidModelError as error:
            reply = replace(reply, dropped=error.reason)
        self.finish(assignment, reply)
        return reply.dropped

    def finish(self, assignment: Assignment, reply: MemberReply) -> None:
        assignment.round.accept(assignment.member, reply)
        assignment.inboxes = {}
        self.wake()
