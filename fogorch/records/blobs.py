"""How the chunks of blobs travel, and how a user asks a node about an image."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.security.encryption import seal, unseal
from fogorch.security.identity import Key
from fogorch.spec.resources import format_size
from fogorch.spec.stack import Constraint, Pin

BLOB_COPIES = 3


@dataclass(frozen=True, slots=True)
class Audience:
    """The nodes that one group of a stack may run on. `home` is the stack's.

    In a search for such nodes, `zones` are those beside the home that have been given the group.
    """

    stack: str
    home: str
    constraints: tuple[Constraint, ...] = ()
    zones: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Blob:
    """As release 0.1.0 made them. Encoded, it is its own root chunk."""

    audience: Audience
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class ChunkRef:
    """`tree_bytes` counts the chunk and all below it."""

    digest: bytes
    size_bytes: int
    tree_bytes: int

    @property
    def is_leaf(self) -> bool:
        return self.tree_bytes == self.size_bytes


@dataclass(frozen=True, slots=True)
class ChunkIndex:
    children: tuple[ChunkRef, ...]
    keys: bytes


@dataclass(frozen=True, slots=True)
class ChunkRange:
    digest: bytes
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class ChunkPiece:
    """`data` is from `offset` on, in a chunk of `size_bytes`."""

    digest: bytes
    offset: int
    size_bytes: int
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class BlobQuery:
    """`zone` is the one that is asked. `sources` are those that may have the blob, for a node to fetch it."""

    audience: Audience
    name: str
    zone: str = ""
    sources: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class BlobStatus:
    """How much of a blob `node` has. It knows no sizes until it has the root.

    A node that `has_others` of the same stack may have most of this one's chunks. It `is_stalled` if a node
    or a zone that may have the blob is silent. `queue_s` is how long a piece may hold up a link. In the
    answer to an upload, `missing` is what to send next, after `pause_s`. `copies` counts the nodes that have
    all of the blob, and `copying` has the bytes of each that is still fetching it.
    """

    node: str
    root_bytes: int = 0
    done_bytes: int = 0
    total_bytes: int = 0
    is_complete: bool = False
    has_others: bool = False
    is_stalled: bool = False
    queue_s: float = 0.0
    missing: tuple[ChunkRange, ...] = ()
    pause_s: float = 0.0
    copies: int = 0
    copying: tuple[int, ...] = ()

    def missing_with(self, root_bytes: int) -> Iterator[ChunkRange]:
        """Yields what is `missing`, given the size of the root."""
        if self.root_bytes:
            yield from self.missing
        elif root_bytes:
            for root in self.missing:
                offset = root.offset if root.offset < root_bytes else 0
                yield ChunkRange(root.digest, offset, root_bytes - offset)

    @property
    def progress(self) -> str:
        return f"{format_size(self.done_bytes)} of {format_size(self.total_bytes)}"


@dataclass(frozen=True, slots=True)
class ChunkQuery:
    """A zone that is asked passes it to `node`."""

    stack: str
    ranges: tuple[ChunkRange, ...]
    node: str = ""
    zone: str = ""


@dataclass(frozen=True, slots=True)
class ChunkReply:
    """It has data for each range, which is empty if the node lacks the chunk. The caller waits `pause_s`."""

    data: tuple[bytes, ...] = field(repr=False)
    pause_s: float = 0.0


@dataclass(frozen=True, slots=True)
class ChunkUpload:
    """It goes to `node` in the stack's home, which chooses one that has not `failed` if that is empty.

    The answer says what is missing only if the upload `is_last` of what was missing before.
    """

    audience: Audience
    name: str
    pieces: tuple[ChunkPiece, ...] = ()
    is_last: bool = True
    node: str = ""
    failed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class BlobNames:
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ImageQuery:
    """`credentials` are sealed for `node`, with the image's name as the purpose.

    One that `is_unpinned` asks only for the volumes. One that `is_local` goes to no registry.
    """

    node: str
    zone: str
    image: str
    credentials: bytes = b""
    is_unpinned: bool = False
    is_local: bool = False


@dataclass(frozen=True, slots=True)
class ImageVolumes:
    paths: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ImageAnswer:
    """With no `pin` and no `failure`, the image is the node's own. Its `volumes` are None if not known."""

    pin: Pin | None = None
    failure: str = ""
    volumes: ImageVolumes | None = None


def seal_login(credentials: bytes, image: str, reader: ec.EllipticCurvePublicKey) -> bytes:
    return seal(credentials, reader, f"login {image}") if credentials else b""


def unseal_login(query: ImageQuery, own: Key) -> bytes:
    return unseal(query.credentials, own, f"login {query.image}") if query.credentials else b""
