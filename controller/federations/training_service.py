"""Answers the calls of training.

A federation is in session here from its first such call until it is idle.
"""

import asyncio
import logging
import secrets
from dataclasses import replace
from functools import partial

from controller.context import Context, pause
from controller.federations.books import Book, member_for
from controller.federations.leadership import RENEW_S, Leadership
from controller.federations.run import Conductor
from controller.federations.work_queue import Assignment, MemberReply, WorkQueue
from fogorch.errors import DeniedError, FogorchError, InputError, NotFoundError, ProtocolError
from fogorch.learning import models
from fogorch.learning.aggregation import Rule
from fogorch.learning.federated import calls
from fogorch.learning.federated.federations import Federation, Method, Status
from fogorch.learning.federated.messages import (
    AGGREGATOR,
    LONGEST_WAIT_S,
    Batch,
    Chore,
    Shift,
    Tally,
    WorkItem,
)
from fogorch.learning.federated.transfers import BlobRef, Offset, Piece, Ticket, piece_of
from fogorch.rpc.pipes import Chunk
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Signed

_POOLING_SHARE = 0.8
"""Of a round's time. After it, a zone aggregator sends what it has."""

log = logging.getLogger(__name__)


class _Session:
    def __init__(self, context: Context, name: str, space_bytes: int) -> None:
        self.leadership = Leadership(context, name, secrets.randbits(63))
        self.queue = WorkQueue(context)
        self.conductor = Conductor(self.leadership, self.queue, space_bytes)
        self.changed = asyncio.Event()
        self.is_closed = False
        self.task: asyncio.Task[None] | None = None

    @property
    def federation(self) -> Federation:
        return self.leadership.federation

    async def run(self) -> None:
        queue = self.queue
        queue.expect([AGGREGATOR, *self.federation.active], anew=True)
        rounds = asyncio.create_task(self.conductor.run())
        rounds.add_done_callback(lambda _: self.changed.set())
        try:
            while not (rounds.done() or queue.is_deserted or self.federation.is_over):
                await pause(self.changed, RENEW_S)
                await self.leadership.renew()
                queue.expect(self.federation.active, anew=False)
                queue.wake()
            if rounds.done():
                rounds.result()
        except FogorchError as error:
            log.info("%s: %s", self.federation.name, error)
        finally:
            rounds.cancel()
            self.is_closed = True
            queue.clear()


class TrainingService:
    def __init__(self, context: Context, space_bytes: int) -> None:
        self._context = context
        self._space_bytes = space_bytes
        self._sessions: dict[str, _Session] = {}
        self._opening = asyncio.Lock()
        context.router.add_identified(calls.WORK, self._work)
        context.router.add_identified(calls.CONSULT, self._consult)
        context.router.add_identified(calls.TAKE, self._take)
        context.router.add_identified(calls.HAND, self._hand)
        context.router.add_identified(calls.REPORT_BATCH, self._report_batch)

    def notice(self, federation: str) -> None:
        """Of a change that was made through this controller."""
        self._context.announce(f"federation/{federation}")
        if session := self._sessions.get(federation):
            session.changed.set()

    def close(self) -> None:
        for session in self._sessions.values():
            assert session.task
            session.task.cancel()

    async def _work(self, caller: Identity, shift: Shift) -> WorkItem:
        session, member = await self._enter(caller, shift.federation, shift.seat)
        queue = session.queue
        if shift.outcome and (reason := await queue.submit(member, shift.outcome)):
            return WorkItem(Chore.WAIT, refusal=reason.value)
        assignment = None
        if shift.wait_s > 0 and not session.is_closed:
            assignment = await queue.wait_for(member, min(shift.wait_s, LONGEST_WAIT_S))
            self._context.router.check(calls.WORK, caller)
            member_for(session.federation, caller.name, shift.seat)
        if session.federation.is_over:
            is_cancelled = session.federation.status is Status.CANCELLED
            return WorkItem(Chore.END, refusal="it was cancelled" if is_cancelled else "")
        if not assignment:
            return WorkItem(Chore.WAIT)
        item = replace(assignment.item, remaining_s=assignment.round.deadline - queue.now())
        if not assignment.zone:
            return item
        return replace(_without_data(item), ticket=self._ticket(caller, session.federation, assignment))

    def _ticket(self, caller: Identity, federation: Federation, assignment: Assignment) -> Signed:
        terms, blobs = (
            federation.definition,
            tuple(payload.blob() for payload in assignment.payloads.values()),
        )
        rule = (
            (terms.rule if terms.rule.is_built_in else Rule.GUARDED) if assignment.is_merged_in_zone else None
        )
        names = (caller.name, caller.key, assignment.zone, federation.name)
        return self._context.sign(
            Ticket(*names, blobs, assignment.member, assignment.item.id, rule, terms.faulty)
        )

    async def _consult(self, caller: Identity, shift: Shift) -> WorkItem:
        session, member = await self._enter(caller, shift.federation, shift.seat)
        assignment = session.queue.require(member)
        if (assignment.item.chore, assignment.item.method) != (Chore.TRAIN, Method.SPLIT):
            raise InputError("only in split learning is there a server to consult")
        if not shift.outcome or not shift.outcome.update:
            raise ProtocolError("that takes a batch")
        try:
            data = assignment.take(shift.outcome.update)
            batch = await self._context.compute(partial(models.from_file, data), len(data))
        except ProtocolError as error:
            raise InputError(f"the batch was refused: {error}") from None
        reply = await session.conductor.serve(member, batch, assignment.round.deadline)
        item = assignment.item
        needed = {blob.sha512 for blob in (item.base, item.candidate, item.incumbent) if blob}
        assignment.payloads = {key: assignment.payloads[key] for key in needed} | {reply.sha512: reply}
        return WorkItem(Chore.SERVE, base=reply.blob(inline=True))

    async def _take(self, caller: Identity, piece: Piece) -> Chunk:
        if caller.role is Role.NODE:
            self._context.behind(caller, piece.ticket)[1].check(piece)
        return Chunk(piece_of((await self._assignment(caller, piece)).payloads, piece))

    async def _hand(self, caller: Identity, piece: Piece) -> Offset:
        assignment = await self._assignment(caller, piece)
        return assignment.receive(piece, caller.name if caller.role is Role.NODE else "")

    async def _assignment(self, caller: Identity, piece: Piece) -> Assignment:
        if caller.role is Role.NODE:
            return (await self._on_behalf(caller, piece.name, piece.ticket))[1]
        session, member = await self._enter(caller, piece.name, piece.seat)
        return session.queue.require(member)

    async def _report_batch(self, node: Identity, batch: Batch) -> Tally:
        found = [await self._on_behalf(node, shift.federation, shift.ticket) for shift in batch.shifts]
        assignments = [assignment for _, assignment in found]
        if not found or any(
            not a.is_merged_in_zone or a.round is not assignments[0].round for a in assignments
        ):
            raise ProtocolError("a batch holds answers to one work item of a hierarchy")
        session, first = found[0]
        queue, have = session.queue, {assignment.member for assignment in assignments}
        if not batch.merged or not batch.merged.update:
            remaining_s = first.round.deadline - queue.now()
            if remaining_s < (1 - _POOLING_SHARE) * session.federation.definition.deadline_s:
                return Tally(0)
            awaited = {m for m, a in queue.assignments.items() if a.zone == node.zone and queue.find(m)}
            return Tally(sum(map(queue.is_present, awaited - have)))
        outcomes = [shift.outcome for shift in batch.shifts if shift.outcome and shift.outcome.update]
        if len(outcomes) != len(have) or not batch.merged.samples:
            raise ProtocolError("a batch holds one update of each of its members")
        update = await first.read(self._context, batch.merged.update, batch.merged.samples, node.name)
        if have - first.round.pending:
            raise NotFoundError("a member of the batch has answered by itself")
        shared = partial(MemberReply, update, group=f"zone {node.zone} by {node.name}", node=node.name)
        for assignment, outcome in zip(assignments, outcomes, strict=True):
            reply = shared(
                result=outcome.without_data(), base=first.item.base, zone_traces=batch.merged.traces
            )
            queue.finish(assignment, reply)
        return Tally(0)

    async def _on_behalf(
        self, node: Identity, federation: str, signed: Signed | None
    ) -> tuple[_Session, Assignment]:
        user, ticket = self._context.behind(node, signed)
        if ticket.name != federation or not ticket.member:
            raise DeniedError("the ticket is for something else")
        session, member = await self._enter(user, federation, ticket.member.partition("/")[2])
        return session, session.queue.require(member, ticket.item)

    async def _enter(self, caller: Identity, name: str, seat: str) -> tuple[_Session, str]:
        session = self._sessions.get(name)
        if not session or session.is_closed or not _is_member(session.federation, caller.name, seat):
            # The database decides, since the caller may have joined a moment ago.
            found = await self._context.transact(
                lambda records: Book.open(records, name, None).federation, caller
            )
            member_for(found, caller.name, seat)
            async with self._opening:
                session = await self._open(found)
        member = member_for(session.federation, caller.name, seat)
        session.queue.hear(member)
        return session, member

    async def _open(self, found: Federation) -> _Session:
        session = self._sessions.get(found.name)
        if session and not session.is_closed:
            await session.leadership.renew()
            return session
        self._sessions = {name: other for name, other in self._sessions.items() if not other.is_closed}
        session = _Session(self._context, found.name, self._space_bytes)
        if found.is_over:
            session.leadership.federation, session.is_closed = found, True
        else:
            await session.leadership.take()
            self._sessions[found.name], session.task = session, asyncio.create_task(session.run())
        return session


def _is_member(federation: Federation, user: str, seat: str) -> bool:
    try:
        return bool(member_for(federation, user, seat))
    except (DeniedError, NotFoundError):
        return False


def _without_data(item: WorkItem) -> WorkItem:
    """With no bytes of a model in it, since those are to cross into the zone once."""

    def named(blob: BlobRef | None) -> BlobRef | None:
        return blob and replace(blob, data=b"")

    return replace(
        item, base=named(item.base), candidate=named(item.candidate), incumbent=named(item.incumbent)
    )
