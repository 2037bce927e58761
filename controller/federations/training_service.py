"""Answers the calls of training. A federation has a session here from its first call until it is idle."""

import asyncio
import logging
import secrets
from dataclasses import replace
from functools import partial

from controller.context import Context, pause
from controller.federations.leadership import RENEW_S, Leadership
from controller.federations.run import FederationRun
from controller.federations.store import StoredFederation, member_for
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
    BatchStatus,
    WorkItem,
    WorkKind,
    WorkRequest,
)
from fogorch.learning.federated.transfers import Offset, Piece, Ticket
from fogorch.rpc.pipes import Chunk
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Signed

_BATCH_SHARE = 0.8
"""After this share of a round's time, a zone aggregator sends the updates that it has."""

log = logging.getLogger(__name__)


class _Session:
    def __init__(self, context: Context, name: str, space_bytes: int) -> None:
        self.leadership = Leadership(context, name, secrets.randbits(63))
        self.queue = WorkQueue(context)
        self.rounds = FederationRun(self.leadership, self.queue, space_bytes)
        self.changed = asyncio.Event()
        self.is_closed = False
        self.task: asyncio.Task[None] | None = None

    @property
    def federation(self) -> Federation:
        return self.leadership.federation

    async def run(self) -> None:
        queue = self.queue
        queue.expect([AGGREGATOR, *self.federation.active], anew=True)
        rounds = asyncio.create_task(self.rounds.run())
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
        context.router.add_identified(calls.DOWNLOAD_IN_ROUND, self._send_piece)
        context.router.add_identified(calls.UPLOAD_IN_ROUND, self._receive_piece)
        context.router.add_identified(calls.REPORT_BATCH, self._report_batch)

    def on_change(self, federation: str) -> None:
        """Called when a federation was changed through this controller."""
        self._context.announce(f"federation/{federation}")
        if session := self._sessions.get(federation):
            session.changed.set()

    def close(self) -> None:
        for session in self._sessions.values():
            assert session.task
            session.task.cancel()

    async def _work(self, caller: Identity, request: WorkRequest) -> WorkItem:
        session, member = await self._enter(caller, request.federation, request.seat)
        queue = session.queue
        if request.result and (reason := await queue.submit(member, request.result)):
            return WorkItem(WorkKind.WAIT, refusal=reason.value)
        assignment = None
        if request.wait_s > 0 and not session.is_closed:
            assignment = await queue.wait_for(member, min(request.wait_s, LONGEST_WAIT_S))
            self._context.router.check(calls.WORK, caller)
            member_for(session.federation, caller.name, request.seat)
        if session.federation.is_over:
            is_cancelled = session.federation.status is Status.CANCELLED
            return WorkItem(WorkKind.END, refusal="it was cancelled" if is_cancelled else "")
        if not assignment:
            return WorkItem(WorkKind.WAIT)
        item = replace(assignment.item, remaining_s=assignment.round.deadline - queue.now())
        if not assignment.zone:
            return item
        # Models are to cross into the zone only once, so none travels inside the work item.
        return replace(item.without_data(), ticket=self._ticket(caller, session.federation, assignment))

    def _ticket(self, caller: Identity, federation: Federation, assignment: Assignment) -> Signed:
        terms = federation.definition
        blobs = tuple(payload.blob() for payload in assignment.payloads.values())
        rule = (terms.rule if terms.rule.is_built_in else Rule.GUARDED) if assignment.is_batched else None
        holder = (caller.name, caller.key, assignment.zone)
        ticket = Ticket(*holder, terms.name, blobs, assignment.member, assignment.item.id, rule, terms.faulty)
        return self._context.sign(ticket)

    async def _consult(self, caller: Identity, request: WorkRequest) -> WorkItem:
        session, member = await self._enter(caller, request.federation, request.seat)
        assignment = session.queue.require(member)
        if (assignment.item.kind, assignment.item.method) != (WorkKind.TRAIN, Method.SPLIT):
            raise InputError("only in split learning is there a server to consult")
        if not request.result or not request.result.update:
            raise ProtocolError("that takes a batch")
        try:
            data = assignment.take(request.result.update)
            batch = await self._context.compute(partial(models.from_file, data), len(data))
        except ProtocolError as error:
            raise InputError(f"the batch was refused: {error}") from None
        reply = await session.rounds.serve(member, batch, assignment.round.deadline)
        item = assignment.item
        needed = {blob.sha512 for blob in (item.base, item.candidate, item.incumbent) if blob}
        assignment.payloads = {key: assignment.payloads[key] for key in needed} | {reply.sha512: reply}
        return WorkItem(WorkKind.SERVE, base=reply.blob(inline=True))

    async def _send_piece(self, caller: Identity, piece: Piece) -> Chunk:
        if caller.role is Role.NODE:
            self._context.user_behind(caller, piece.ticket)[1].check(piece)
        payloads = (await self._assignment(caller, piece)).payloads
        if piece.blob.sha512 not in payloads:
            raise NotFoundError("that model is no longer part of the round")
        return Chunk(payloads[piece.blob.sha512].piece(piece.offset))

    async def _receive_piece(self, caller: Identity, piece: Piece) -> Offset:
        assignment = await self._assignment(caller, piece)
        return assignment.receive(piece, caller.name if caller.role is Role.NODE else "")

    async def _assignment(self, caller: Identity, piece: Piece) -> Assignment:
        if caller.role is Role.NODE:
            return (await self._on_behalf(caller, piece.name, piece.ticket))[1]
        session, member = await self._enter(caller, piece.name, piece.seat)
        return session.queue.require(member)

    async def _report_batch(self, node: Identity, batch: Batch) -> BatchStatus:
        found = [await self._on_behalf(node, each.federation, each.ticket) for each in batch.requests]
        assignments = [assignment for _, assignment in found]
        if not found or any(not a.is_batched or a.round is not assignments[0].round for a in assignments):
            raise ProtocolError("a batch holds answers to one work item of a hierarchy")
        session, first = found[0]
        queue, have = session.queue, {assignment.member for assignment in assignments}
        if not batch.merged or not batch.merged.update:
            remaining_s = first.round.deadline - queue.now()
            if remaining_s < (1 - _BATCH_SHARE) * session.federation.definition.deadline_s:
                return BatchStatus(0)
            awaited = {m for m, a in queue.assignments.items() if a.zone == node.zone and queue.find(m)}
            return BatchStatus(sum(map(queue.is_present, awaited - have)))
        results = [request.result for request in batch.requests if request.result and request.result.update]
        if len(results) != len(have) or not batch.merged.samples:
            raise ProtocolError("a batch holds one update of each of its members")
        update = await first.read(self._context, batch.merged.update, batch.merged.samples, node.name)
        if have - first.round.pending:
            raise NotFoundError("a member of the batch has answered by itself")
        group, zone, traces = f"zone {node.zone} by {node.name}", node.zone, batch.merged.traces
        if group in first.round.updates:  # Members that were late for its first batch make another.
            group += f", from {min(have)} on"
        shared = partial(
            MemberReply,
            update,
            group=group,
            zone=zone,
            base=first.item.base,
            node=node.name,
            zone_traces=traces,
        )
        for assignment, result in zip(assignments, results, strict=True):
            queue.finish(assignment, shared(result=result.without_data()))
        return BatchStatus(0)

    async def _on_behalf(
        self, node: Identity, federation: str, signed: Signed | None
    ) -> tuple[_Session, Assignment]:
        user, ticket = self._context.user_behind(node, signed)
        if ticket.name != federation or not ticket.member:
            raise DeniedError("the ticket is for something else")
        session, member = await self._enter(user, federation, ticket.member.partition("/")[2])
        return session, session.queue.require(member, ticket.item)

    async def _enter(self, caller: Identity, name: str, seat: str) -> tuple[_Session, str]:
        session = self._sessions.get(name)
        if not session or session.is_closed or not _is_member(session.federation, caller.name, seat):
            # The database decides, since the caller may have joined a moment ago.
            found = await self._context.transact(
                lambda records: StoredFederation.open(records, name, None).federation, caller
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
