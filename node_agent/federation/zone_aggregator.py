"""Stands in for the controller within a zone: models cross into the zone once, and its updates leave as one.

It acts only on a controller's tickets, and keeps nothing that matters. When it fails, users turn to the
controller themselves.
"""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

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
from fogorch.learning.federated.messages import Batch, Outcome, Shift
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
from fogorch.rpc.calls import Call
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

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(eq=False)
class _Pool:
    """The zone's answers to one work item."""

    ticket: Ticket
    request: Piece
    """For the base."""
    controller: Peer
    inboxes: dict[str, Inbox] = field(default_factory=dict)
    shifts: dict[str, Shift] = field(default_factory=dict)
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
        self._pools: dict[int, _Pool] = {}

    async def on_borrow(self, caller: Identity, piece: Piece) -> Chunk:
        ticket, controller = self._read(caller, piece.ticket)
        ticket.check(piece)
        return Chunk(await self._fetch(controller, ticket, piece))

    async def _fetch(self, controller: Peer, ticket: Ticket, piece: Piece) -> bytes:
        """Of many who want a piece at once, one fetches it."""
        name, size = f"{piece.blob.sha512}.{piece.offset // PIECE_BYTES}", piece.blob.piece_size(piece.offset)
        try:
            async with self._fetching.setdefault(name, asyncio.Lock()):
                data = await self._worker.wait_for(partial(self._cache.read, name))
                if len(data) != size:
                    data = (
                        await self._call(controller, calls.TAKE if ticket.member else calls.DOWNLOAD, piece)
                    ).data
                    await self._worker.wait_for(partial(self._cache.write, name, data))
                return data
        finally:
            self._fetching.pop(name, None)

    async def on_bring(self, caller: Identity, piece: Piece) -> Offset:
        pool, member = self._join(caller, piece.ticket)
        if piece.blob.size != pool.request.blob.size:
            raise InputError("the update has another size than the model")
        return pool.inboxes[member].add(piece)

    async def on_pool(self, caller: Identity, shift: Shift) -> Nothing:
        pool, member = self._join(caller, shift.ticket)
        if not (shift.outcome and (update := shift.outcome.update) and shift.outcome.samples):
            raise ProtocolError("that takes an update")
        data = pool.inboxes[member].take(update)
        await self._fetch_base(pool)
        valid = await self._worker.wait_for(partial(pool.round.validate, data, shift.outcome.samples))
        if pool.round.is_closed:
            raise NotFoundError("the zone's update has left")
        pool.round.invite(member, Reply(valid))
        pool.shifts[member] = Shift(
            pool.ticket.name, outcome=shift.outcome.without_data(), ticket=shift.ticket
        )
        pool.arrival.set()
        await pool.ended.wait()
        if pool.failure:
            raise type(pool.failure)(str(pool.failure))
        return Nothing()

    def _join(self, caller: Identity, signed: Signed | None) -> tuple[_Pool, str]:
        ticket, controller = self._read(caller, signed)
        if not ticket.rule:
            raise DeniedError("the ticket is only for fetching")
        pool = self._pools.get(ticket.item)
        if not pool or ticket.member not in pool.inboxes:
            held = sum(len(each.inboxes) * each.request.blob.size for each in self._pools.values())
            if held + ticket.blobs[0].size > MAX_HELD_BYTES:
                raise InputError("this node holds as many updates as it can")
        if not pool:
            pool = self._pools[ticket.item] = _Pool(
                ticket, Piece(ticket.name, ticket.blobs[0], ticket=signed), controller
            )
            self._routines.spawn(self._gather(pool))
        pool.inboxes.setdefault(ticket.member, Inbox())
        return pool, ticket.member

    async def _gather(self, pool: _Pool) -> None:
        """The controller knows who else is still at work. It refuses once the round has moved on."""
        try:
            while True:
                await pool.arrival.wait_for(_REPORT_EVERY_S)
                tickets = [shift.ticket for shift in pool.shifts.values()]
                roll = tuple(
                    Shift(pool.ticket.name, ticket=each) for each in tickets or [pool.request.ticket]
                )
                if (
                    not (await self._call(pool.controller, calls.REPORT_BATCH, Batch(roll))).awaited
                    and tickets
                ):
                    break
            pool.round.close()
            await self._deliver(pool)
            pool.failure = None
        except FogorchError as error:
            pool.failure = error
        finally:
            pool.round.close()
            del self._pools[pool.ticket.item]
            pool.ended.set()

    async def _deliver(self, pool: _Pool) -> None:
        ticket, shifts = pool.ticket, tuple(pool.shifts.values())
        assert ticket.rule
        merged = await self._worker.wait_for(partial(pool.round.aggregate, ticket.rule, ticket.faulty))
        payload = await self._worker.wait_for(lambda: Payload.of(models.to_file(merged.weights)))
        blob = payload.blob(inline=True)
        for offset in () if blob.data else blob.offsets:
            data = payload.data[offset : offset + PIECE_BYTES]
            await self._call(
                pool.controller, calls.HAND, Piece(ticket.name, blob, offset, data, ticket=shifts[0].ticket)
            )
        outcome = Outcome(ticket.item, blob, merged.samples, traces=findings_of(merged))
        await self._call(pool.controller, calls.REPORT_BATCH, Batch(shifts, outcome))

    async def _fetch_base(self, pool: _Pool) -> None:
        if pool.round.base is None:
            blob = pool.request.blob
            pieces = [
                await self._fetch(pool.controller, pool.ticket, replace(pool.request, offset=at))
                for at in blob.offsets
            ]
            pool.round.base = await self._worker.wait_for(
                partial(models.unpack, Model(b"".join(pieces), blob.sha512), None)
            )

    def _read(self, caller: Identity, signed: Signed | None) -> tuple[Ticket, Peer]:
        ticket, author = read_ticket(self._keyring.trust, signed, self._zone)
        record = self._records.get(ControllerRecord, controller_key(author.name))
        if ticket.holder != caller.key or not record or author.key in self._records.revoked:
            raise DeniedError("the ticket is another's, or from a controller that this node does not know")
        return ticket, Peer(author.name, record.record.address)

    async def _call(self, controller: Peer, call: Call[Q, R], argument: Q) -> R:
        return await self._peers.call(controller, call, argument, self._peers.timeout_s(PIECE_BYTES))
