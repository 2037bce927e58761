"""Fetches blobs: from this zone if it has them, and otherwise through its gateway, which fetches for all.

A node copies from the gateway what that has so far, so the loss of either loses nothing. Each chunk is
checked and stored as it comes. A fetch has no deadline: it waits out a silent zone and a full disk, and gives
up only when all who could have the blob say that they do not.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from fogorch.blobs.keys import root_of
from fogorch.blobs.pacing import Pacer
from fogorch.errors import FogorchError, NotFoundError, ProtocolError, StoreError, UnreachableError
from fogorch.records.blobs import (
    Audience,
    BlobQuery,
    BlobStatus,
    ChunkPiece,
    ChunkQuery,
    ChunkRange,
    ChunkReply,
)
from fogorch.rpc import calls
from node_agent.blobs.holders import Holders
from node_agent.blobs.key_exchange import KeyExchange
from node_agent.blobs.store import BlobStore
from node_agent.blobs.uplink import Uplink
from node_agent.clock import Clock, sleep
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.transport.interface import Peer
from node_agent.transport.peers import Peers
from node_agent.zones.gateway import Gateway

_NEAR_SOURCES = 3
_FOLLOWERS_ASKED = 4
_TRIES = 4
_PROGRESS_EVERY_S = 10.0
_LONGEST_PAUSE, _UNWANTED_AFTER = 1, 30
"""These two are multiples of `Timing.retry_s`."""

Progress = Callable[[str], None]

log = logging.getLogger(__name__)


def queue_s(timing: Timing) -> float:
    """How long one piece may hold up a link. A probe that waits behind it has as long again to spare."""
    return timing.probe_timeout_s / 2


@dataclass(eq=False)
class _Source:
    """A node to read chunks from. One that `is_far` is of another zone."""

    read: Callable[[ChunkQuery], Awaitable[ChunkReply]]
    status: BlobStatus
    is_far: bool = False
    pacer: Pacer = field(default_factory=Pacer)


@dataclass(eq=False)
class _Transfer:
    """One try to get a blob, which all who want it share. It ends once none has asked for it for a while."""

    query: BlobQuery
    asked_at: float
    status: BlobStatus
    task: asyncio.Task[None] = field(init=False)
    gateway: str = ""
    failure: FogorchError | None = None


class _UnwantedError(NotFoundError):
    pass


class _NewGatewayError(Exception):
    """Another node fetches for the zone now, so the transfer has to look for its sources anew."""


class _ProgressMeter:
    """What it tells is gossiped, maybe over the very link that is slow, so it tells seldom."""

    def __init__(self, clock: Clock, tell: Progress) -> None:
        self._clock, self._tell = clock, tell
        self._status, self._due_at = BlobStatus(""), 0.0

    def note(self, status: BlobStatus) -> None:
        if status.done_bytes > self._status.done_bytes:
            self._status = status
            if self._clock.now() >= self._due_at:
                self._due_at = self._clock.now() + _PROGRESS_EVERY_S
                self._tell(status.progress)

    def note_obstacle(self, obstacle: str) -> None:
        self._due_at = 0.0
        self._tell(f"{self._status.progress}; {obstacle}" if self._status.done_bytes else obstacle)


@dataclass(eq=False, repr=False)
class BlobTransfers:
    _me: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _instances: Instances
    _membership: Membership
    _peers: Peers
    _gateway: Gateway
    _holders: Holders
    _uplink: Uplink
    _key_exchange: KeyExchange
    _blob_store: BlobStore

    def __post_init__(self) -> None:
        self._transfers: dict[tuple[str, str], _Transfer] = {}
        self._turns = {is_far: asyncio.Lock() for is_far in (False, True)}
        """All transfers together have one piece under way in the zone, and one on its uplink."""

    async def fetch(self, name: str, audience: Audience, progress: Progress = lambda _: None) -> None:
        """Returns once this node can open the blob, or the environment, of that name."""
        if root_of(name):
            await self.copy(name, audience, progress)
        await self._persist(partial(self._key_exchange.fetch, audience, [name]), progress)

    async def copy(self, name: str, audience: Audience, progress: Progress = lambda _: None) -> None:
        """Returns once this node has the blob's chunks."""
        instance = self._instances.get(audience.stack)
        others = (
            (*instance.request.blob_zones, *instance.assignment.followers[:_FOLLOWERS_ASKED])
            if instance
            else ()
        )
        zones = (zone for zone in dict.fromkeys([audience.home, *others]) if zone != self._instances.zone)
        query = BlobQuery(audience, name, sources=tuple(zones))

        meter = _ProgressMeter(self._clock, progress)

        async def attempt() -> None:
            while not self._blob_store.has(audience.stack, name):
                meter.note(await self._join(query, is_fetcher=False))

        await self._persist(attempt, meter.note_obstacle)

    async def on_fetch(self, caller: str, query: BlobQuery) -> BlobStatus:
        try:
            return replace(await self._join(query, is_fetcher=True), missing=())
        except UnreachableError:
            return replace(await self._blob_store.on_status(caller, query), is_stalled=True)

    async def _persist(self, attempt: Callable[[], Awaitable[None]], tell: Progress) -> None:
        tries = refusals = 0
        while True:
            try:
                return await attempt()
            except (UnreachableError, StoreError) as error:
                tell(f"paused: {error}")
            except FogorchError:
                if (refusals := refusals + 1) == _TRIES:
                    raise
            tries += 1
            await sleep(min(tries / 4, _LONGEST_PAUSE) * self._timing.retry_s)

    async def _join(self, query: BlobQuery, *, is_fetcher: bool) -> BlobStatus:
        """Begins a transfer unless one is under way, waits for it a moment, and raises if it has failed."""
        key = (query.audience.stack, query.name)
        if not (transfer := self._transfers.get(key)):
            transfer = self._transfers[key] = _Transfer(query, 0.0, BlobStatus(self._me))
            transfer.task = self._routines.spawn(self._run(transfer, is_fetcher=is_fetcher))
        transfer.asked_at = self._clock.now()
        await asyncio.wait([transfer.task], timeout=self._timing.call_timeout_s / 2)
        if transfer.task.done() and not transfer.status.is_complete:
            raise transfer.failure or UnreachableError("the transfer was broken off")
        return transfer.status

    async def _run(self, transfer: _Transfer, *, is_fetcher: bool) -> None:
        key = (transfer.query.audience.stack, transfer.query.name)
        try:
            while not transfer.status.is_complete:
                transfer.gateway = self._membership.gateways[0]
                with suppress(_NewGatewayError):
                    await self._get(transfer, is_fetcher=is_fetcher)
                is_fetcher = False
        except FogorchError as error:
            transfer.failure = error
        finally:
            del self._transfers[key]

    async def _get(self, transfer: _Transfer, *, is_fetcher: bool) -> None:
        query = transfer.query
        transfer.status = await self._blob_store.begin(query.audience, query.name)
        if transfer.status.is_complete:
            return
        await self._blob_store.put(query.audience.stack, (), transfer.status.total_bytes)  # Is there room?
        fetchers = [] if is_fetcher else self._membership.gateways[:2]
        fetchers = fetchers[: fetchers.index(self._me)] if self._me in fetchers else fetchers
        near = await self._near_sources(query, widely=not fetchers)
        if await self._pull(transfer, near):
            return
        for fetcher in fetchers:
            if await self._follow(transfer, fetcher):
                return
        if fetchers:
            near = await self._near_sources(query, widely=True)
        await self._pull_from_afar(transfer, near)

    async def _near_sources(self, query: BlobQuery, *, widely: bool) -> list[_Source]:
        """Nodes with other blobs of the stack count too, since a new version shares most chunks."""
        found = await self._holders.survey(replace(query, sources=()), widely=widely)
        useful = [
            status for status in found if status.node != self._me and (status.done_bytes or status.has_others)
        ]
        return [self._near_source(status) for status in useful[:_NEAR_SOURCES]]

    def _near_source(self, status: BlobStatus) -> _Source:
        return _Source(partial(self._peers.call, status.node, calls.READ_CHUNKS), status)

    async def _follow(self, transfer: _Transfer, fetcher: str) -> bool:
        """Has that node fetch the blob, and copies from it. Returns False if another has to."""
        source, failures = self._near_source(BlobStatus(fetcher)), 0
        while failures < _TRIES:
            self._check_wanted(transfer)
            try:
                source.status = replace(
                    await self._peers.call(fetcher, calls.FETCH_BLOB, transfer.query), node=fetcher
                )
            except NotFoundError:
                raise
            except FogorchError:
                failures += 1
                continue
            if await self._pull(transfer, [source]):
                return True
            if source.status.is_stalled:
                raise UnreachableError("the zone that has it does not answer")
            failures = failures + 1 if source.status.is_complete else 0
        return False

    async def _pull_from_afar(self, transfer: _Transfer, near: list[_Source]) -> None:
        if await self._pull(transfer, near):
            return
        failure: FogorchError = NotFoundError(
            "no node that answers has its files or secrets; if those are gone, deploy it again"
        )
        if any(source.status.is_complete for source in near):
            failure = UnreachableError("the nodes that have it do not send it")
        for zone in transfer.query.sources:
            try:
                if await self._pull_from_zone(transfer, near, zone):
                    return
            except UnreachableError:
                failure = UnreachableError(f"zone {zone} does not answer")
        raise failure

    async def _pull_from_zone(self, transfer: _Transfer, near: list[_Source], zone: str) -> bool:
        """Returns False if the zone lacks the blob. It turns to the next contact if one fails."""
        query, timeout_s = replace(transfer.query, zone=zone, sources=()), 2 * self._timing.call_timeout_s
        for contact in await self._gateway.contacts(zone):
            peer = Peer(contact.name, contact.address)
            try:
                status = await self._peers.call(peer, calls.LOCATE_BLOB, query, timeout_s)
            except FogorchError:
                continue
            if not status.is_complete:
                return False
            read = partial(self._peers.call, peer, calls.PULL_CHUNKS, timeout_s=timeout_s)
            if await self._pull(transfer, [*near, _Source(read, status, is_far=True)]):
                return True
        raise UnreachableError(f"zone {zone} does not answer")

    async def _pull(self, transfer: _Transfer, sources: Sequence[_Source]) -> bool:
        """Takes each missing chunk from the first source that has it. Returns whether that was all."""
        query, sources = transfer.query, list(sources)
        while not transfer.status.is_complete:
            for source in list(sources):
                try:
                    has_read = await self._read(transfer, source)
                except (StoreError, _UnwantedError):
                    raise
                except FogorchError as error:
                    level = logging.DEBUG if isinstance(error, UnreachableError) else logging.WARNING
                    log.log(level, "%s is not asked for more chunks: %s", source.status.node, error)
                    sources.remove(source)
                    has_read = True
                if has_read:
                    transfer.status = await self._blob_store.begin(query.audience, query.name)
                    break
            else:
                return False
        return True

    async def _read(self, transfer: _Transfer, source: _Source) -> bool:
        """Asks one source for what is missing now. Returns whether it had any of that."""
        stack, status, has_read = transfer.query.audience.stack, transfer.status, False
        sizes = {each.digest: each.offset + each.length for each in status.missing}
        if not status.root_bytes:
            sizes = dict.fromkeys(sizes, source.status.root_bytes)
        wanted = [
            ChunkRange(each.digest, each.offset, sizes[each.digest] - each.offset) for each in status.missing
        ]
        wanted = [each for each in wanted if each.length > 0]
        while wanted:
            self._check_wanted(transfer)
            ranges = source.pacer.take_piece(wanted)
            data = await self._ask(source, ChunkQuery(stack, ranges, source.status.node))
            if len(data) != len(ranges) or any(
                len(d) not in (0, r.length) for r, d in zip(ranges, data, strict=False)
            ):
                raise ProtocolError("it has not sent what it was asked for")
            pieces = [
                ChunkPiece(r.digest, r.offset, sizes[r.digest], d)
                for r, d in zip(ranges, data, strict=True)
                if d
            ]
            if not data[-1]:
                wanted = [each for each in wanted if each.digest != ranges[-1].digest]
            if pieces:
                await self._blob_store.put(stack, pieces, status.total_bytes)
                done_bytes = transfer.status.done_bytes + sum(map(len, data)) if status.root_bytes else 0
                transfer.status, has_read = replace(transfer.status, done_bytes=done_bytes), True
            elif not source.status.has_others:
                break  # It fetches in the same order, and has come no further.
        return has_read

    def _check_wanted(self, transfer: _Transfer) -> None:
        if self._clock.now() > transfer.asked_at + _UNWANTED_AFTER * self._timing.retry_s:
            raise _UnwantedError("nobody wants the blob any more")
        if self._membership.gateways[0] != transfer.gateway:
            raise _NewGatewayError

    async def _ask(self, source: _Source, query: ChunkQuery) -> tuple[bytes, ...]:
        async with self._turns[source.is_far]:
            if not source.pacer.is_timed:
                asked_at = self._clock.now()
                await source.read(replace(query, ranges=()))
                source.pacer.note_round_trip(self._clock.now() - asked_at)
            asked_at = self._clock.now()
            reply = await source.read(query)
        size_bytes, took_s = sum(map(len, reply.data)), self._clock.now() - asked_at
        pause_s = max(reply.pause_s, self._uplink.pause_s(size_bytes, asked_at)) if source.is_far else 0.0
        source.pacer.note_piece(size_bytes, max(took_s, pause_s), queue_s(self._timing))
        if pause_s > took_s:
            await sleep(min(pause_s - took_s, _UNWANTED_AFTER * self._timing.retry_s))
        return reply.data
