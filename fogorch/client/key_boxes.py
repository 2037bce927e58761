"""Packs a group's keys for the request, so that they reach its nodes whenever the request does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fogorch.blobs.keys import box_key_of, derive, wrap, xor
from fogorch.blobs.readers import Reader, Readers
from fogorch.codec import wire
from fogorch.errors import FogorchError
from fogorch.records.blobs import BLOB_COPIES
from fogorch.records.keys import BlobKeys
from fogorch.records.requests import Request
from fogorch.security.encryption import Cipher
from fogorch.spec.stack import Constraint, KeyBox, Stack

_MOST_READERS = 8


class Recipients(NamedTuple):
    """The nodes that get a box's `whole` key, and for each of its `splits`, those that get either half."""

    whole: list[Reader]
    splits: Sequence[tuple[list[Reader], list[Reader]]] = ()


def recipients_among(readers: Readers, home: str) -> Recipients:
    """No split opens to a thief what was closed before, and the disk of neither side tells anything.

    A signer could certify an eligible node anyway, and a node of the home could give a candidate the work.
    """
    if len(readers.eligible) >= BLOB_COPIES:
        return Recipients(_some(readers.eligible))
    signers = readers.signers
    others = [each for each in (*readers.others, *readers.candidates) if not each.identity.signer]
    if not others:
        signers, others = signers[:1], signers[1:]
    splits = [(signers, others)]
    at_home = [each for each in readers.others if each.identity.zone == home]
    if (at_home, readers.candidates) not in splits:  # So that no signer has to be up.
        splits.append((at_home, readers.candidates))
    return Recipients(
        readers.eligible, [(_some(one), _some(other)) for one, other in splits if one and other]
    )


def last_resort(
    readers: Readers, constraints: tuple[Constraint, ...], warn: Callable[[str], None]
) -> Recipients:
    """For a box that would otherwise go to nobody."""
    wanted = " and ".join(map(str, constraints))
    if not readers.signers:
        raise FogorchError(
            f"no known node meets {wanted}, and no signer answers that could keep the stack's keys"
        )
    warn(
        f"no node meets {wanted} yet, so the signer {readers.signers[0].identity.name} can read the "
        "environment, files and secrets, and keeps their keys until one does"
    )
    return Recipients(readers.signers)


def box_of(
    secret: bytes, constraints: tuple[Constraint, ...], keys: Mapping[str, bytes], recipients: Recipients
) -> KeyBox:
    names = tuple(sorted(keys))
    key = box_key_of(secret, constraints, names)
    parts = [(key, recipients.whole)]
    for sides in recipients.splits:
        # A node that changes sides must not come by the other half of the same split.
        first = derive(key, "half", *(" ".join(each.identity.key for each in side) for side in sides))
        parts += zip((first, xor(key, first)), sides, strict=True)
    wrapped, *halves = (wrap(part, [each.key for each in nodes]) for part, nodes in parts)
    zones = tuple(dict.fromkeys(each.identity.zone for _, nodes in parts for each in nodes))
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


def _some(readers: list[Reader]) -> list[Reader]:
    """Takes one from each zone in turn, so that no single link or site holds them all."""
    zones = [each.identity.zone for each in readers]
    turns = sorted(range(len(readers)), key=lambda index: zones[:index].count(zones[index]))
    return [readers[index] for index in turns[:_MOST_READERS]]
