"""The names and keys of blobs, and the boxes in which a request carries keys to nodes.

A name is `ROOT.CHECK`: the digest of the root chunk, and a digest of the key, by which a node tells the right
key from a forged one. A sealed environment lies in the request itself, so its ROOT is empty. A name of
release 0.1.0 is a ROOT alone.
"""

import hashlib
import hmac
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product

from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.blobs.chunks import KEY_BYTES
from fogorch.codec import wire
from fogorch.errors import ProtocolError
from fogorch.records.keys import BlobKeys, KeyReply, SealedValues
from fogorch.security.encryption import Cipher, agree, seal, unseal
from fogorch.security.identity import CURVE, Key, fingerprint, to_point
from fogorch.spec.stack import Constraint, KeyBox, Service, Wrapped

PublicKey = ec.EllipticCurvePublicKey


def derive(secret: bytes, *words: str | bytes) -> bytes:
    for word in words:
        secret = hmac.digest(secret, word.encode() if isinstance(word, str) else word, "sha256")
    return secret


def name_of(root: bytes, key: bytes) -> str:
    return f"{root.hex()}.{hashlib.sha256(key).hexdigest()[:32]}"


def root_of(name: str) -> bytes:
    with suppress(ValueError):
        if len(root := bytes.fromhex(name.partition(".")[0])) in (0, KEY_BYTES):
            return root
    raise ProtocolError(f"{name[:80]!r} is not the name of a blob")


def is_checked(name: str) -> bool:
    """A name of release 0.1.0 is not, so a wrong key for it shows only when the blob is opened."""
    return "." in name


def fits(name: str, key: bytes) -> bool:
    return name == name_of(root_of(name), key) if is_checked(name) else len(key) == KEY_BYTES


def wrap(key: bytes, readers: list[PublicKey]) -> Wrapped:
    """The same key and readers give the same bytes, so that a command can be repeated."""
    once = ec.derive_private_key(1 + int.from_bytes(derive(key, "wrap")[1:]), CURVE)
    seals = {fingerprint(reader): agree(once, to_point(reader), "wrap").encrypt(key) for reader in readers}
    return Wrapped(to_point(once.public_key()), dict(sorted(seals.items())))


def unwrap(wrapped: Wrapped | None, own: Key) -> bytes:
    """Empty if it is not for this reader."""
    if wrapped and (sealed := wrapped.seals.get(fingerprint(own.public_key()))):
        with suppress(ProtocolError):
            return agree(own, wrapped.point, "wrap").decrypt(sealed)
    return b""


def box_key_of(secret: bytes, constraints: Iterable[Constraint], names: Iterable[str]) -> bytes:
    """So those who have the stack's secret can open its boxes."""
    return derive(secret, "box", *map(str, constraints), *names)


def open_box(box: KeyBox, box_key: bytes) -> Mapping[str, bytes]:
    """Empty if that is not the box's key."""
    with suppress(ProtocolError):
        return wire.decode(BlobKeys, Cipher(box_key).decrypt(box.keys)).keys
    return {}


def xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=False))


def keys_in(reply: KeyReply, boxes: Iterable[KeyBox], own: Key) -> dict[str, bytes]:
    """Returns the sound keys in a reply, and those in the boxes that it has both halves for."""
    parts, found = [], dict[str, bytes]()
    for sealed in reply.sealed:
        with suppress(ProtocolError):
            parts.append(unseal_keys(sealed, own))
    for part in parts:
        found |= {name: part[name] for name in reply.names if name in part and fits(name, part[name])}
    for box in boxes:
        halves = [{part.get(half.point.hex(), b"") for part in parts} for half in box.halves]
        for first, second in chain.from_iterable(map(product, halves[::2], halves[1::2])):
            found |= open_box(box, xor(first, second))
    return found


def seal_keys(keys: Mapping[str, bytes], reader: PublicKey) -> bytes:
    return seal(wire.encode(BlobKeys(keys)), reader, "blob keys")


def unseal_keys(sealed: bytes, own: Key) -> Mapping[str, bytes]:
    return wire.decode(BlobKeys, unseal(sealed, own, "blob keys")).keys


def unsealed(service: Service, key: bytes) -> Service:
    """The service as its file has it. It gets no webhook that the request does not admit to."""
    assert service.sealed
    values = wire.decode(SealedValues, Cipher(key).decrypt(service.sealed.data))
    webhook = values.webhook if service.webhook else ""
    return replace(service, environment=values.environment, webhook=webhook, sealed=None)
