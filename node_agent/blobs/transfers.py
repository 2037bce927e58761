"""Fetches blobs: from this zone if it has them, and otherwise through its gateway, which fetches for all.

A node copies from the gateway what that has so far, so the loss of either loses nothing. Each chunk is
checked and stored as it comes. A fetch has no deadline: it waits out a silent node and a full disk, and gives
up only when all who could have the blob say that they do not.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from fogorch.blobs.keys import root_of
from fogorch.errors import FogorchError, NotFoundError, StoreError, UnreachableError
from fogorch.records.blobs import Audience, BlobQuery, BlobStatus
from fogorch.rpc import calls
from node_agent.blobs.holders import Holders
from node_agent.blobs.key_exchange import KeyExchange
from node_agent.blobs.puller import Pull, Puller, Source
from node_agent.blobs.store import BlobStore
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
_LONGEST_PAUSE, _LONGEST_PAUSE_FOR_KEY, _UNWANTED_AFTER = 1, 10, 30
"""These are multiples of `Timing.retry_s`. A question about a key goes to many nodes, and may be large."""
_SILENT_NODES = "nodes that may have it do not answer; if those are gone, deploy it again"

Progress = Callable[[str], None]


@dataclass(eq=False)
class _Transfer:
    """One try to get a blob, which all who want it share. It ends once none has asked for it for a while."""

    pull: Pull = field(init=False)
    task: asyncio.Task[None] = field(init=False)
    asked_at: float = 0.0
    gateway: str = ""
    failure: FogorchError | None = None


class _UnwantedError(Exception):
    """Nobody has asked for the blob for a while."""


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
    _puller: Puller
    _key_exchange: KeyExchange
    _blob_store: BlobStore

    def __post_init__(self) -> None:
        self._transfers: dict[tuple[str, str], _Transfer] = {}

    async def fetch(self, name: str, audience: Audience, progress: Progress = lambda _: None) -> None:
        """Returns once this node can open the blob, or the environment, of that name."""
        if root_of(name):
            await self.copy(name, audience, progress)
        fetch_key = partial(self._key_exchange.fetch, audience, [name])
        await self._persist(fetch_key, progress, _LONGEST_PAUSE_FOR_KEY)

    async def copy(self, name: str, audience: Audience, progress: Progress = lambda _: None) -> None:
        """Returns once this node has the blob's chunks."""
        meter = _ProgressMeter(self._clock, progress)
        attempt = partial(self.try_copy, name, audience, meter.note)
        await self._persist(attempt, meter.note_obstacle, _LONGEST_PAUSE)

    async def try_copy(
        self, name: str, audience: Audience, note: Callable[[BlobStatus], None] = lambda _: None
    ) -> None:
        """Like `copy`, but it raises at the first obstacle."""
        zones = [audience.home]
        if instance := self._instances.get(audience.stack):
            zones += (*instance.request.blob_zones, *instance.assignment.followers[:_FOLLOWERS_ASKED])
        sources = tuple(zone for zone in dict.fromkeys(zones) if zone != self._instances.zone)
        query = BlobQuery(audience, name, sources=sources)
        while not self._blob_store.has(audience.stack, name):
            note(await self._join(query, is_fetcher=False))

    async def on_fetch(self, caller: str, query: BlobQuery) -> BlobStatus:
        try:
            return replace(await self._join(query, is_fetcher=True), missing=())
        except UnreachableError:
            return replace(await self._blob_store.on_status(caller, query), is_stalled=True)

    async def _persist(self, attempt: Callable[[], Awaitable[None]], tell: Progress, longest: int) -> None:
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
            await sleep(min(tries / 4, longest) * self._timing.retry_s)

    async def _join(self, query: BlobQuery, *, is_fetcher: bool) -> BlobStatus:
        """Begins a transfer unless one is under way, waits for it a moment, and raises if it has failed."""
        key = (query.audience.stack, query.name)
        if not (transfer := self._transfers.get(key)):
            transfer = self._transfers[key] = _Transfer()
            transfer.pull = Pull(query, BlobStatus(self._me), partial(self._check, transfer))
            transfer.task = self._routines.spawn(self._run(transfer, is_fetcher=is_fetcher))
            transfer.task.add_done_callback(lambda _: self._transfers.pop(key))
        transfer.asked_at = self._clock.now()
        await asyncio.wait([transfer.task], timeout=self._timing.call_timeout_s / 2)
        if transfer.task.done() and not transfer.pull.status.is_complete:
            raise transfer.failure or UnreachableError("the transfer was broken off")
        return transfer.pull.status

    def _check(self, transfer: _Transfer) -> None:
        if self._clock.now() > transfer.asked_at + _UNWANTED_AFTER * self._timing.retry_s:
            raise _UnwantedError
        if self._membership.gateways[0] != transfer.gateway:
            raise _NewGatewayError

    async def _run(self, transfer: _Transfer, *, is_fetcher: bool) -> None:
        try:
            while not transfer.pull.status.is_complete:
                transfer.gateway = self._membership.gateways[0]
                with suppress(_NewGatewayError):
                    await self._get(transfer.pull, is_fetcher=is_fetcher)
                is_fetcher = False
        except FogorchError as error:
            transfer.failure = error
        except _UnwantedError:
            pass

    async def _get(self, pull: Pull, *, is_fetcher: bool) -> None:
        query = pull.query
        pull.status = await self._blob_store.begin(query.audience, query.name)
        if pull.status.is_complete:
            return
        await self._blob_store.put(query.audience.stack, (), pull.status.total_bytes)  # Is there room?
        fetchers = [] if is_fetcher else self._membership.gateways[:2]
        fetchers = fetchers[: fetchers.index(self._me)] if self._me in fetchers else fetchers
        survey = partial(self._holders.survey, replace(query, sources=()))
        if fetchers and await self._puller.pull(pull, self._near_sources(await survey(widely=False))):
            return
        for fetcher in fetchers:
            if await self._follow(pull, fetcher):
                return
        found = await survey(widely=True)
        if not await self._puller.pull(pull, self._near_sources(found)):
            await self._pull_from_afar(pull, found)

    def _near_sources(self, found: list[BlobStatus]) -> list[Source]:
        """Nodes with other blobs of the stack count too, since a new version shares most chunks."""
        useful = [each for each in found if each.node != self._me and (each.done_bytes or each.has_others)]
        return [self._near_source(status) for status in useful[:_NEAR_SOURCES]]

    def _near_source(self, status: BlobStatus) -> Source:
        return Source(partial(self._peers.call, status.node, calls.READ_CHUNKS), status)

    async def _follow(self, pull: Pull, fetcher: str) -> bool:
        """Has that node fetch the blob, and copies from it. Returns False if another has to."""
        source, failures = self._near_source(BlobStatus(fetcher)), 0
        while failures < _TRIES:
            pull.check()
            try:
                status = await self._peers.call(fetcher, calls.FETCH_BLOB, pull.query)
            except NotFoundError:
                raise
            except FogorchError:
                failures += 1
                continue
            source.status = replace(status, node=fetcher)
            if await self._puller.pull(pull, [source]):
                return True
            if status.is_stalled:
                raise UnreachableError(_SILENT_NODES)
            failures = failures + 1 if status.is_complete else 0
        return False

    async def _pull_from_afar(self, pull: Pull, found: list[BlobStatus]) -> None:
        """`found` is what this zone's nodes have."""
        failure: FogorchError = NotFoundError("no node has its files or secrets; deploy it again")
        if any(status.is_stalled for status in found):
            failure = UnreachableError(_SILENT_NODES)
        if any(status.is_complete for status in found):
            failure = UnreachableError("the nodes that have it do not send it")
        for zone in pull.query.sources:
            try:
                if await self._pull_from_zone(pull, self._near_sources(found), zone):
                    return
            except UnreachableError as error:
                failure = error
        raise failure

    async def _pull_from_zone(self, pull: Pull, near: list[Source], zone: str) -> bool:
        """Returns False if the zone lacks the blob. It turns to the next contact if one fails."""
        query, timeout_s = replace(pull.query, zone=zone, sources=()), 2 * self._timing.call_timeout_s
        for contact in await self._gateway.contacts(zone):
            peer = Peer(contact.name, contact.address)
            try:
                status = await self._peers.call(peer, calls.LOCATE_BLOB, query, timeout_s)
            except FogorchError:
                continue
            if not status.is_complete:
                if status.is_stalled:
                    raise UnreachableError(_SILENT_NODES)
                return False
            read = partial(self._peers.call, peer, calls.PULL_CHUNKS, timeout_s=timeout_s)
            if await self._puller.pull(pull, [*near, Source(read, status, is_far=True)]):
                return True
        raise UnreachableError(f"zone {zone} does not answer")
