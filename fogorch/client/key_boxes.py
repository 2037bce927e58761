"""Packs a group's keys for the request, so that they reach its nodes whenever the request does."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from fogorch.blobs.keys import box_key_of, derive, wrap, xor
from fogorch.blobs.readers import Reader, Readers
from fogorch.codec import wire
from fogorch.errors import FogorchError
from fogorch.records.blobs import BLOB_COPIES
from fogorch.records.keys import BlobKeys
from fogorch.records.requests import Request
from fogorch.security.encryption import Cipher
from fogorch.spec.stack import Constraint, KeyBox, Stack

_HOLDERS_OF_HALF = 4

Holders = list[list[Reader]]
"""The nodes that get a box's key, and then those that get each half of it, if any do."""


def holders_among(readers: Readers) -> Holders:
    """One half goes to signers alone.

    They could certify an eligible node at any time. So this opens nothing to a thief that was closed before,
    and the disk of neither side tells anything by itself.
    """
    signers, others = readers.signers, [each for each in readers.others if not each.identity.signer]
    if not others:
        signers, others = signers[:1], signers[1:]
    if len(readers.eligible) < BLOB_COPIES and signers and others:
        return [readers.eligible, signers[:_HOLDERS_OF_HALF], others[:_HOLDERS_OF_HALF]]
    return [readers.eligible]


def last_resort(
    readers: Readers, constraints: tuple[Constraint, ...], warn: Callable[[str], None]
) -> Holders:
    """For a box that would otherwise have no holder."""
    wanted = " and ".join(map(str, constraints))
    if not readers.signers:
        raise FogorchError(
            f"no known node meets {wanted}, and no signer answers that could keep the stack's keys"
        )
    warn(
        f"no node meets {wanted} yet, so the signer {readers.signers[0].identity.name} can read the "
        "environment, files and secrets, and keeps their keys until one does"
    )
    return [readers.signers]


def box_of(
    secret: bytes, constraints: tuple[Constraint, ...], keys: Mapping[str, bytes], holders: Holders
) -> KeyBox:
    names, sides = tuple(sorted(keys)), holders[1:]
    key = box_key_of(secret, constraints, names)
    # A node that changes sides must not come by the other half of the same split.
    first = derive(key, "half", *(" ".join(each.identity.key for each in side) for side in sides))
    parts = zip((key, first, xor(key, first)), holders, strict=False)
    wrapped, *halves = (wrap(part, [each.key for each in nodes]) for part, nodes in parts)
    zones = tuple(dict.fromkeys(each.identity.zone for nodes in holders for each in nodes))
    return KeyBox(
        constraints, names, Cipher(key).encrypt(wire.encode(BlobKeys(keys))), wrapped, tuple(halves), zones
    )


def with_boxes_of(last: Request, stack: Stack) -> Stack:
    """Keeps the keys of the specs that an update may go back to."""
    lacking = {(group.constraints, name) for group in last.specs for name in group.key_names}
    boxes = list(stack.key_boxes)
    lacking -= {(box.constraints, name) for box in boxes for name in box.names}
    for box in last.stack.key_boxes:
        if found := lacking & {(box.constraints, name) for name in box.names}:
            boxes.append(box)
            lacking -= found
    return replace(stack, key_boxes=tuple(boxes), secret=stack.secret or last.stack.secret)
