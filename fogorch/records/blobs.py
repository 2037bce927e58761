"""Bundles, secrets and registry credentials, as they travel and rest: encrypted, and named by their hash.

The hash covers who may read the blob, and its key is sealed together with its name. So a node that passes
one on cannot widen its readers, and a node that runs a service gets exactly what the request's author sent.
"""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.codec import wire
from fogorch.security.encryption import Cipher, seal, unseal
from fogorch.security.identity import Key, key_to_pem
from fogorch.security.signing import Signed
from fogorch.spec.stack import Constraint, Group, Pin

BLOB_COPIES = 3
_PURPOSE = "parcel"
"""It goes into the key that seals a blob's key, so it is part of the format."""


@dataclass(frozen=True, slots=True)
class Audience:
    """The nodes that one group of a stack may run on. `home` is the stack's."""

    stack: str
    home: str
    constraints: tuple[Constraint, ...] = ()


@dataclass(frozen=True)
class Blob:
    audience: Audience
    data: bytes = field(repr=False)

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(wire.encode(self)).hexdigest()


@dataclass(frozen=True, slots=True)
class BlobUpload:
    """For the nodes of `zone` that `keys` has a sealed key for.

    Without the blob, it asks who has it already.
    """

    name: str
    audience: Audience
    zone: str
    keys: Mapping[str, bytes]
    blob: Blob | None = None


@dataclass(frozen=True, slots=True)
class BlobRequest:
    """`reader` is the node record of the node which is to read it, or an administrator's order for a backup.

    With `size_only`, the answer has only its size.
    """

    name: str
    audience: Audience
    reader: Signed
    size_only: bool = False
    node_labels: Signed | None = None
    zone: str = ""


@dataclass(frozen=True, slots=True)
class BlobReply:
    size_bytes: int
    blob: Blob | None = None
    key: bytes = b""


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


def pack(content: bytes, audience: Audience, author: Key) -> tuple[Blob, bytes]:
    """Returns the blob and its key. The same content and user give the same blob, so nothing restarts."""
    key = hmac.digest(key_to_pem(author).encode(), wire.encode(Blob(audience, content)), "sha256")
    return Blob(audience, Cipher(key).encrypt(content)), key


def unpack(blob: Blob, key: bytes) -> bytes:
    return Cipher(key).decrypt(blob.data)


def seal_key(key: bytes, name: str, reader: ec.EllipticCurvePublicKey) -> bytes:
    return seal(key, reader, f"{_PURPOSE} {name}")


def unseal_key(sealed: bytes, name: str, own: Key) -> bytes:
    return unseal(sealed, own, f"{_PURPOSE} {name}")


def seal_login(credentials: bytes, image: str, reader: ec.EllipticCurvePublicKey) -> bytes:
    return seal(credentials, reader, f"login {image}") if credentials else b""


def unseal_login(query: ImageQuery, own: Key) -> bytes:
    return unseal(query.credentials, own, f"login {query.image}") if query.credentials else b""


def blobs_of(stack: str, home: str, groups: Iterable[Group]) -> dict[str, Audience]:
    return {name: Audience(stack, home, group.constraints) for group in groups for name in group.blobs}
