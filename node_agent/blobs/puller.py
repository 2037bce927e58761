"""Reads the missing chunks of a blob from given nodes, at the pace that their links allow."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from fogorch.blobs.pacing import Pacer
from fogorch.errors import FogorchError, ProtocolError, StoreError, UnreachableError
from fogorch.records.blobs import BlobQuery, BlobStatus, ChunkPiece, ChunkQuery, ChunkReply
from node_agent.blobs.store import BlobStore
from node_agent.blobs.uplink import Uplink
from node_agent.clock import Clock, sleep
from node_agent.settings import Timing

_LONGEST_PAUSE_S = 30.0

log = logging.getLogger(__name__)


def queue_s(timing: Timing) -> float:
    """How long one piece may hold up a link. A probe that waits behind it still has time to spare."""
    return 0.6 * timing.probe_timeout_s


@dataclass(eq=False)
class Source:
    """A node to read chunks from. One that `is_far` is of another zone."""

    read: Callable[[ChunkQuery], Awaitable[ChunkReply]]
    status: BlobStatus
    is_far: bool = False
    pacer: Pacer = field(default_factory=Pacer)


@dataclass(eq=False)
class Pull:
    """`status` is this node's. `check` is called before each piece, and raises to end the pull."""

    query: BlobQuery
    status: BlobStatus
    check: Callable[[], None]


@dataclass(eq=False, repr=False)
class Puller:
    _timing: Timing
    _clock: Clock
    _uplink: Uplink
    _blob_store: BlobStore

    def __post_init__(self) -> None:
        self._turns = {is_far: asyncio.Lock() for is_far in (False, True)}
        """All pulls together have one piece under way in the zone, and one on its uplink."""

    async def pull(self, pull: Pull, sources: Sequence[Source]) -> bool:
        """Takes each missing chunk from the first source that has it. Returns whether that was all."""
        sources = list(sources)
        while not pull.status.is_complete:
            for source in list(sources):
                try:
                    if await self._read(pull, source):
                        break
                except StoreError:
                    raise
                except FogorchError as error:
                    level = logging.DEBUG if isinstance(error, UnreachableError) else logging.WARNING
                    log.log(level, "%s is not asked for more chunks: %s", source.status.node, error)
                    sources.remove(source)
                    break
            else:
                return False
            pull.status = await self._blob_store.begin(pull.query.audience, pull.query.name)
        return True

    async def _read(self, pull: Pull, source: Source) -> bool:
        """Asks one source for what is missing now. Returns whether it had any of that."""
        stack, status, has_read = pull.query.audience.stack, pull.status, False
        wanted = list(status.missing_with(source.status.root_bytes))
        sizes = {each.digest: each.offset + each.length for each in wanted}
        while wanted:
            pull.check()
            ranges = source.pacer.take_piece(wanted)
            data = await self._ask(source, ChunkQuery(stack, ranges, source.status.node))
            answers = [(each, part) for each, part in zip(ranges, data, strict=False) if part]
            if len(data) != len(ranges) or any(len(part) != each.length for each, part in answers):
                raise ProtocolError("it has not sent what it was asked for")
            if not data[-1]:
                wanted = [each for each in wanted if each.digest != ranges[-1].digest]
            if answers:
                pieces = [ChunkPiece(r.digest, r.offset, sizes[r.digest], part) for r, part in answers]
                await self._blob_store.put(stack, pieces, status.total_bytes)
                done_bytes = pull.status.done_bytes + sum(map(len, data)) if status.root_bytes else 0
                pull.status, has_read = replace(pull.status, done_bytes=done_bytes), True
            elif not source.status.has_others:
                break  # It fetches in the same order, and has come no further.
        return has_read

    async def _ask(self, source: Source, query: ChunkQuery) -> tuple[bytes, ...]:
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
            await sleep(min(pause_s - took_s, _LONGEST_PAUSE_S))
        return reply.data
