"""Moves the chunks of blobs between this machine and the cluster, in pieces that suit the link.

A transfer that makes progress has no deadline. The cluster keeps what it has been sent, so an upload that is
broken off continues where it stopped, even in another run of the command.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from fogorch.blobs.chunks import Read, check_depth, children_of, digest_of
from fogorch.blobs.keys import root_of
from fogorch.blobs.pacing import Pacer
from fogorch.client.connection import Connection
from fogorch.errors import FogorchError, NotFoundError, ProtocolError, StoreError, UnreachableError
from fogorch.records.blobs import (
    Audience,
    BlobQuery,
    BlobStatus,
    ChunkPiece,
    ChunkQuery,
    ChunkRange,
    ChunkUpload,
)
from fogorch.rpc import calls

_PATIENCE_S = 600.0
"""How long a transfer that has begun waits for a link that has gone."""
_SAME_NODE_S = 60.0
_RENEW_EVERY_S = 600.0
_RETRY_S = 0.5
_SOURCES = 3


class Uploads:
    """The blobs of one change. Nodes collect what no request names, so it keeps those that are done alive."""

    def __init__(self, connection: Connection) -> None:
        self.copies: dict[str, int] = {}
        """How many nodes have each blob."""
        self._connection = connection
        self._done: list[tuple[Audience, str, Read]] = []
        self._renewed_at = connection.wall()  # Unlike the monotonic clock, it runs while a laptop sleeps.

    def add(
        self, audience: Audience, name: str, read: Read, on_progress: Callable[[int], None] = lambda _: None
    ) -> None:
        def tell(done_bytes: int) -> None:
            on_progress(done_bytes)
            if abs(self._connection.wall() - self._renewed_at) > _RENEW_EVERY_S:
                self._renew()

        self.copies[name] = upload(self._connection, audience, name, read, tell)
        self._done.append((audience, name, read))

    def _renew(self) -> None:
        for audience, name, read in self._done:
            self.copies[name] = upload(self._connection, audience, name, read, lambda _: None)
        self._renewed_at = self._connection.wall()


def upload(
    connection: Connection, audience: Audience, name: str, read: Read, on_progress: Callable[[int], None]
) -> int:
    """Sends the stack's home what it lacks, and returns the number of copies. Progress is in bytes.

    It waits for a second copy, for as long as one is coming along.
    """
    read, pacer = lru_cache(maxsize=1)(read), Pacer()
    root = ChunkRange(root_of(name), 0, len(read(root_of(name))))
    is_small = root.length <= pacer.piece_bytes and not children_of(read(root.digest))
    wanted, node, done_bytes, answered_at = [root] if is_small else [], "", 0, None
    failures, copied_bytes, copied_at = dict[str, StoreError](), -1, 0.0
    while True:
        ranges, asked_at = pacer.take_piece(wanted), connection.now()
        pieces = tuple(_piece(read(each.digest), each) for each in ranges)
        try:
            status = connection.call(
                calls.UPLOAD_CHUNKS, ChunkUpload(audience, name, pieces, not wanted, node, tuple(failures))
            )
        except StoreError as error:
            if not node:
                causes = (f"{each}: {failure}" for each, failure in failures.items())
                raise StoreError("; ".join([str(error), *causes])) from None
            failures[node], wanted, node = error, [], ""
            continue
        except UnreachableError:
            if answered_at is None or connection.now() > answered_at + _PATIENCE_S:
                raise
            wanted, node = [], node if connection.now() < answered_at + _SAME_NODE_S else ""
            pacer.note_silence()
            connection.sleep(_RETRY_S)
            continue
        node, answered_at, size_bytes = status.node, connection.now(), sum(each.length for each in ranges)
        done_bytes = done_bytes + size_bytes if wanted else status.done_bytes
        _pace(connection, pacer, size_bytes, asked_at, status.pause_s, status.queue_s)
        on_progress(done_bytes)
        if status.is_complete:
            if status.copying and max(status.copying) > copied_bytes:
                copied_bytes, copied_at = max(status.copying), answered_at
            if status.copies > 1 or not status.copying or answered_at > copied_at + _SAME_NODE_S:
                return status.copies
            wanted = []
        elif not wanted:
            wanted = list(status.missing_with(root.length))


def find(
    connection: Connection, audience: Audience, name: str, zones: Iterable[str]
) -> tuple[str, BlobStatus] | None:
    """Returns the first zone that has all of the blob, and the status of a node there that does."""
    for zone in dict.fromkeys(zones):
        with suppress(UnreachableError, NotFoundError):
            if (status := connection.call(calls.FIND_BLOB, BlobQuery(audience, name, zone))).is_complete:
                return zone, status
    return None


class Download:
    """Fetches each chunk once, however many of its blobs have it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pacer = Pacer()
        self._leaves: set[bytes] = set()

    def chunks(self, audience: Audience, name: str, zones: Iterable[str]) -> Iterator[bytes]:
        """Raises if they cannot all be had. An index may come twice."""
        connection, failures, moved_at = self._connection, 0, None
        while True:
            if found := find(connection, audience, name, zones):
                zone, status = found
                try:
                    for chunk in self._under(
                        {root_of(name): status.root_bytes}, audience.stack, zone, status
                    ):
                        moved_at = connection.now()
                        yield chunk
                    return
                except FogorchError as error:
                    failures += not isinstance(error, UnreachableError)
            if failures == _SOURCES or moved_at is None or connection.now() > moved_at + _PATIENCE_S:
                raise NotFoundError(f"no node that answers has all the files and secrets of {audience.stack}")
            self._pacer.note_silence()
            connection.sleep(_RETRY_S)

    def _under(
        self, sizes: dict[bytes, int], stack: str, zone: str, status: BlobStatus, depth: int = 0
    ) -> Iterator[bytes]:
        check_depth(depth)
        wanted = [ChunkRange(digest, 0, size) for digest, size in sizes.items() if digest not in self._leaves]
        start = bytearray()
        while wanted:
            ranges, asked_at = self._pacer.take_piece(wanted), self._connection.now()
            reply = self._connection.call(calls.DOWNLOAD_CHUNKS, ChunkQuery(stack, ranges, status.node, zone))
            if list(map(len, reply.data)) != [each.length for each in ranges]:
                raise NotFoundError(f"{status.node} lacks a chunk")
            _pace(
                self._connection,
                self._pacer,
                sum(map(len, reply.data)),
                asked_at,
                reply.pause_s,
                status.queue_s,
            )
            for each, data in zip(ranges, reply.data, strict=True):
                start += data
                if len(start) == sizes[each.digest]:
                    chunk, start = bytes(start), bytearray()
                    if digest_of(chunk) != each.digest:
                        raise ProtocolError(f"{status.node} has sent a damaged chunk")
                    yield chunk
                    if children := {child.digest: child.size_bytes for child in children_of(chunk)}:
                        yield from self._under(children, stack, zone, status, depth + 1)
                    else:
                        self._leaves.add(each.digest)


def _piece(chunk: bytes, wanted: ChunkRange) -> ChunkPiece:
    return ChunkPiece(wanted.digest, wanted.offset, len(chunk), chunk[wanted.offset :][: wanted.length])


def _pace(
    connection: Connection, pacer: Pacer, size_bytes: int, asked_at: float, pause_s: float, queue_s: float
) -> None:
    took_s = connection.now() - asked_at
    pacer.note_piece(size_bytes, max(took_s, pause_s), queue_s)
    if pause_s > took_s:
        connection.sleep(min(pause_s - took_s, _SAME_NODE_S))
