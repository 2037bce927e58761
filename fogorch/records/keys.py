"""How nodes and users ask for the keys of blobs, and hand them over."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.records.blobs import Audience
from fogorch.security.identity import Identity
from fogorch.security.signing import Signed, Trust, require_author


@dataclass(frozen=True, slots=True)
class BlobKeys:
    """By the names of their blobs. They travel and rest only sealed."""

    keys: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True, slots=True)
class SealedValues:
    """What a service's `Sealed` holds."""

    environment: Mapping[str, str] = field(repr=False)
    webhook: str = field(default="", repr=False)
    padding: bytes = b""


@tagged("KeyOrder")
@dataclass(frozen=True, slots=True)
class KeyOrder:
    """A user's signed order, for which nodes seal the stack's keys to that user."""

    stack: str

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.may_change(self.stack), f"an order for the keys of {self.stack[:63]}")


@dataclass(frozen=True, slots=True)
class KeyQuery:
    """`reader` is a node's record or a `KeyOrder`.

    `proofs` are for a node that is not up to date: the reader's labels, and the stack's own records.
    """

    stack: str
    names: tuple[str, ...]
    reader: Signed
    proofs: tuple[Signed, ...] = ()
    zone: str = ""


@dataclass(frozen=True, slots=True)
class KeyReply:
    """Each of `sealed` is one node's `BlobKeys`. Together they have the keys of `names`, and maybe halves.

    It `is_partial` if a node that may have more was silent.
    """

    sealed: tuple[bytes, ...] = ()
    names: tuple[str, ...] = ()
    is_partial: bool = False


@dataclass(frozen=True, slots=True)
class KeyUpload:
    """`sealed` has `BlobKeys` for some nodes of `zone`, by their names."""

    audience: Audience
    zone: str
    sealed: Mapping[str, bytes]
