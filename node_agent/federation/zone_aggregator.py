"""Stands in for the controller within a zone: models cross into the zone once, and its updates leave as one.

It acts only on a controller's tickets, and keeps nothing that matters. When it fails, users turn to the
controller themselves.
"""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial

from fogorch.errors import (
    DeniedError,
    FogorchError,
    InputError,
    NotFoundError,
    ProtocolError,
    UnreachableError,
)
from fogorch.learning import models
from fogorch.learning.federated import calls
from fogorch.learning.federated.federations import findings_of
from fogorch.learning.federated.messages import Batch, WorkRequest, WorkResult
from fogorch.learning.federated.transfers import (
    PIECE_BYTES,
    Inbox,
    Offset,
    Payload,
    Piece,
    Ticket,
    read_ticket,
)
from fogorch.learning.messages import Model
from fogorch.learning.rounds import Reply, Round
from fogorch.records.members import ControllerRecord, controller_key
from fogorch.rpc.calls import Call, Q, R
from fogorch.rpc.messages import Nothing
from fogorch.rpc.pipes import Chunk
from fogorch.security.identity import Identity
from fogorch.security.signing import Signed
from node_agent.clock import Wakeup
from node_agent.federation.cache import Cache
from node_agent.routines import Routines
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.transport.interface import Peer
from node_agent.transport.peers import Peers
from node_agent.worker import Worker

MAX_HELD_BYTES = 256 * 2**20
"""Of all updates that wait here."""

_REPORT_EVERY_S = 2.0


@dataclass(eq=False)
class _Batch:
    """The zone's results for one work item."""

    ticket: Ticket
    base: Piece
    """The request with which the base is fetched."""
    controller: Peer
    inboxes: dict[str, Inbox] = field(default_factory=dict)
    requests: dict[str, WorkRequest] = field(default_factory=dict)
    round: Round[Reply] = field(default_factory=lambda: Round(None))
    arrival: Wakeup = field(default_factory=Wakeup)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    failure: FogorchError | None = field(
        default_factory=lambda: UnreachableError("the zone aggregator has stopped")
    )


@dataclass(eq=False, repr=False)
class ZoneAggregator:
    _zone: str
    _keyring: Keyring
    _routines: Routines
    _records: RecordStore
    _peers: Peers
    _cache: Cache
    _worker: Worker

    def __post_init__(self) -> None:
        self._fetching: dict[str, asyncio.Lock] = {}
        self._batches: dict[int, _Batch] = {}

    async def on_download(self, caller: Identity, piece: Piece) -> Chunk:
        ticket, controller = self._read(caller, piece.ticket)
        ticket.check(piece)
        return Chunk(await self._fetch(controller, ticket, piece))

    async def _fetch(self, controller: Peer, ticket: Ticket, piece: Piece) -> bytes:
        """If many want a piece at once, only one of them fetches it."""
        name, size = f"{piece.blob.sha512}.{piece.offset // PIECE_BYTES}", piece.blob.piece_size(piece.offset)
        try:
            async with self._fetching.setdefault(name, asyncio.Lock()):
                data = await self._worker.wait_for(partial(self._cache.read, name))
                if len(data) != size:
                    call = calls.DOWNLOAD_IN_ROUND if ticket.member else calls.DOWNLOAD
                    data = (await self._call(controller, call, piece)).data
                    await self._worker.wait_for(partial(self._cache.write, name, data))
                return data
        finally:
            self._fetching.pop(name, None)

    async def on_upload(self, caller: Identity, piece: Piece) -> Offset:
        batch, member = self._join(caller, piece.ticket)
        if piece.blob.size != batch.base.blob.size:
            raise InputError("the update has another size than the model")
        return batch.inboxes[member].add(piece)

    async def on_submit(self, caller: Identity, request: WorkRequest) -> Nothing:
        batch, member = self._join(caller, request.ticket)
        if not (request.result and (update := request.result.update) and request.result.samples):
            raise ProtocolError("that takes an update")
        data = batch.inboxes[member].take(update)
        await self._fetch_base(batch)
        valid = await self._worker.wait_for(partial(batch.round.validate, data, request.result.samples))
        if batch.round.is_closed:
            raise NotFoundError("the zone's update has left")
        batch.round.invite(member, Reply(valid))
        result = request.result.without_data()
        batch.requests[member] = WorkRequest(batch.ticket.name, result=result, ticket=request.ticket)
        batch.arrival.set()
        await batch.ended.wait()
        if batch.failure:
            raise type(batch.failure)(str(batch.failure))
        return Nothing()

    def _join(self, caller: Identity, signed: Signed | None) -> tuple[_Batch, str]:
        ticket, controller = self._read(caller, signed)
        if not ticket.rule:
            raise DeniedError("the ticket is only for fetching")
        batch = self._batches.get(ticket.item)
        if not batch or ticket.member not in batch.inboxes:
            held = sum(len(each.inboxes) * each.base.blob.size for each in self._batches.values())
            if held + ticket.blobs[0].size > MAX_HELD_BYTES:
                raise InputError("this node holds as many updates as it can")
        if not batch:
            batch = self._batches[ticket.item] = _Batch(
                ticket, Piece(ticket.name, ticket.blobs[0], ticket=signed), controller
            )
            self._routines.spawn(self._gather(batch))
        batch.inboxes.setdefault(ticket.member, Inbox())
        return batch, ticket.member

    async def _gather(self, batch: _Batch) -> None:
        """The controller knows who else is still at work. It refuses once the round has moved on."""
        try:
            while True:
                await batch.arrival.wait_for(_REPORT_EVERY_S)
                tickets = [request.ticket for request in batch.requests.values()]
                arrived = (WorkRequest(batch.ticket.name, ticket=t) for t in tickets or [batch.base.ticket])
                status = await self._call(batch.controller, calls.REPORT_BATCH, Batch(tuple(arrived)))
                if tickets and not status.awaited:
                    break
            batch.round.close()
            await self._deliver(batch)
            batch.failure = None
        except FogorchError as error:
            batch.failure = error
        finally:
            batch.round.close()
            del self._batches[batch.ticket.item]
            batch.ended.set()

    async def _deliver(self, batch: _Batch) -> None:
        ticket, requests = batch.ticket, tuple(batch.requests.values())
        assert ticket.rule
        merged = await self._worker.wait_for(partial(batch.round.aggregate, ticket.rule, ticket.faulty))
        payload = await self._worker.wait_for(lambda: Payload.of(models.to_file(merged.weights)))
        blob = payload.blob(inline=True)
        for offset in () if blob.data else blob.offsets:
            piece = Piece(ticket.name, blob, offset, payload.piece(offset), ticket=requests[0].ticket)
            await self._call(batch.controller, calls.UPLOAD_IN_ROUND, piece)
        result = WorkResult(ticket.item, blob, merged.samples, traces=findings_of(merged))
        await self._call(batch.controller, calls.REPORT_BATCH, Batch(requests, result))

    async def _fetch_base(self, batch: _Batch) -> None:
        if batch.round.base is None:
            wanted = (replace(batch.base, offset=offset) for offset in batch.base.blob.offsets)
            data = b"".join([await self._fetch(batch.controller, batch.ticket, piece) for piece in wanted])
            model = Model(data, batch.base.blob.sha512)
            batch.round.base = await self._worker.wait_for(partial(models.unpack, model, None))

    def _read(self, caller: Identity, signed: Signed | None) -> tuple[Ticket, Peer]:
        ticket, author = read_ticket(self._keyring.trust, signed, self._zone)
        record = self._records.get(ControllerRecord, controller_key(author.name))
        if ticket.holder != caller.key or not record or author.key in self._records.revoked:
            raise DeniedError("the ticket is another's, or from a controller that this node does not know")
        return ticket, Peer(author.name, record.record.address)

    async def _call(self, controller: Peer, call: Call[Q, R], argument: Q) -> R:
        return await self._peers.call(controller, call, argument, self._peers.timeout_s(PIECE_BYTES))
