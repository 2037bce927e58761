"""Answers the calls of training.

A federation is in session here from its first such call until it is idle.
"""

import asyncio
import logging
import secrets
from dataclasses import replace

from controller.context import Context, pause
from controller.federations.books import Book, member_for
from controller.federations.conductor import Conductor
from controller.federations.leadership import RENEW_S, Leadership
from controller.federations.work_queue import Answer, Question, WorkQueue, bare
from fogorch.errors import DeniedError, FogorchError, InputError, NotFoundError, ProtocolError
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
                queue.stir()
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
        if shift.outcome and (refusal := await queue.accept(member, shift.outcome)):
            return WorkItem(Chore.WAIT, refusal=refusal)
        question = None
        if shift.wait_s > 0 and not session.is_closed:
            question = await queue.await_question(member, min(shift.wait_s, LONGEST_WAIT_S))
            self._context.router.check(calls.WORK, caller)
            member_for(session.federation, caller.name, shift.seat)
        if session.federation.is_over:
            return WorkItem(
                Chore.END, refusal="it was cancelled" * (session.federation.status is Status.CANCELLED)
            )
        if not question:
            return WorkItem(Chore.WAIT)
        item = replace(question.item, remaining_s=question.due_at - queue.now())
        if not question.zone:
            return item
        return replace(_bare(item), ticket=self._ticket(caller, member, session.federation, question))

    def _ticket(self, caller: Identity, member: str, federation: Federation, question: Question) -> Signed:
        terms, blobs = federation.definition, tuple(payload.blob() for payload in question.payloads.values())
        rule = (terms.rule if terms.rule.is_built_in else Rule.GUARDED) if question.is_pooled else None
        names = (caller.name, caller.key, question.zone, federation.name)
        return self._context.sign(Ticket(*names, blobs, member, question.item.id, rule, terms.faulty))

    async def _consult(self, caller: Identity, shift: Shift) -> WorkItem:
        session, member = await self._enter(caller, shift.federation, shift.seat)
        question = session.queue.require_question(member)
        if (question.item.chore, question.item.method) != (Chore.TRAIN, Method.SPLIT):
            raise InputError("only in split learning is there a server to consult")
        if not shift.outcome or not shift.outcome.update:
            raise ProtocolError("that takes a batch")
        try:
            batch = await question.unpack(self._context, shift.outcome.update, None)
        except ProtocolError as error:
            raise InputError(f"the batch was refused: {error}") from None
        reply = await session.conductor.serve(member, batch, question.due_at)
        item = question.item
        needed = {blob.sha512 for blob in (item.base, item.candidate, item.incumbent) if blob}
        question.payloads = {key: question.payloads[key] for key in needed} | {reply.sha512: reply}
        return WorkItem(Chore.SERVE, base=reply.blob(inline=True))

    async def _take(self, caller: Identity, piece: Piece) -> Chunk:
        if caller.role is Role.NODE:
            self._context.behind(caller, piece.ticket)[1].check(piece)
        return Chunk(piece_of((await self._question(caller, piece)).payloads, piece))

    async def _hand(self, caller: Identity, piece: Piece) -> Offset:
        question = await self._question(caller, piece)
        return question.receive(piece, caller.name if caller.role is Role.NODE else "")

    async def _question(self, caller: Identity, piece: Piece) -> Question:
        if caller.role is Role.NODE:
            return (await self._on_behalf(caller, piece.name, piece.ticket))[2]
        session, member = await self._enter(caller, piece.name, piece.seat)
        return session.queue.require_question(member)

    async def _report_batch(self, node: Identity, batch: Batch) -> Tally:
        found = [await self._on_behalf(node, shift.federation, shift.ticket) for shift in batch.shifts]
        if not found or any(not q.is_pooled or q.item.id != found[0][2].item.id for _, _, q in found):
            raise ProtocolError("a batch holds answers to one work item of a hierarchy")
        session, _, first = found[0]
        queue, have = session.queue, {member for _, member, _ in found}
        if not batch.merged or not batch.merged.update:
            is_late = (
                first.due_at - queue.now() < (1 - _POOLING_SHARE) * session.federation.definition.deadline_s
            )
            awaited = (m for m, q in queue.questions.items() if q.zone == node.zone and not q.answer)
            return Tally(0 if is_late else sum(m not in have and queue.is_present(m) for m in awaited))
        outcomes = [shift.outcome for shift in batch.shifts if shift.outcome and shift.outcome.update]
        if len(outcomes) != len(have) or not batch.merged.samples:
            raise ProtocolError("a batch holds one update of each of its members")
        weights = await first.unpack(self._context, batch.merged.update, first.like, node.name)
        if any(question.answer for _, _, question in found):
            raise NotFoundError("a member of the batch has answered by itself")
        pool = Answer(bare(batch.merged), weights, node=node.name)
        for (_, _, question), outcome in zip(found, outcomes, strict=True):
            queue.settle(question, Answer(bare(outcome), pool=pool, node=node.name))
        return Tally(0)

    async def _on_behalf(
        self, node: Identity, federation: str, signed: Signed | None
    ) -> tuple[_Session, str, Question]:
        user, ticket = self._context.behind(node, signed)
        if ticket.name != federation or not ticket.member:
            raise DeniedError("the ticket is for something else")
        session, member = await self._enter(user, federation, ticket.member.partition("/")[2])
        if not (question := session.queue.open_question(member, ticket.item)):
            raise NotFoundError("the round has moved on")
        return session, member, question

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


def _bare(item: WorkItem) -> WorkItem:
    """With no bytes of a model in it, since those are to cross into the zone once."""

    def named(blob: BlobRef | None) -> BlobRef | None:
        return blob and replace(blob, data=b"")

    return replace(
        item, base=named(item.base), candidate=named(item.candidate), incumbent=named(item.incumbent)
    )
