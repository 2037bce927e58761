"""Named arrays on their way through the network or onto a disk, as safetensors with a SHA-512."""

import hashlib

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fogorch.errors import InputError
from fogorch.learning.arrays import Arrays
from fogorch.learning.messages import Model
from fogorch.learning.reasons import DropReason, InvalidModelError


def pack(weights: Arrays) -> Model:
    data = to_file(weights)
    return Model(data, hashlib.sha512(data).hexdigest())


def unpack(model: Model, like: Arrays | None) -> Arrays:
    """Raises `InvalidModelError` unless it is whole, finite and shaped as `like`."""
    return from_file(verified(model), like)


def verified(model: Model) -> bytes:
    if model.checksum != hashlib.sha512(model.data).hexdigest():
        raise InvalidModelError(DropReason.WRONG_CHECKSUM)
    return model.data


def to_file(weights: Arrays) -> bytes:
    try:
        return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in weights.items()})
    except (SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"a model is a dict of names and arrays of numbers: {error}") from None


def from_file(data: bytes, like: Arrays | None = None) -> Arrays:
    """As `unpack`, for bytes whose checksum is known to be right. The arrays are in their names' order."""
    try:
        weights = dict(sorted(safetensors.numpy.load(data).items()))
    except (SafetensorError, KeyError, ValueError):
        raise InvalidModelError(DropReason.UNREADABLE) from None
    if like is not None and not is_like(weights, like):
        raise InvalidModelError(DropReason.WRONG_SHAPES)
    if not is_finite(weights):
        raise InvalidModelError(DropReason.NOT_FINITE)
    return weights


def is_like(weights: Arrays, other: Arrays) -> bool:
    forms = [{name: (a.shape, a.dtype) for name, a in each.items()} for each in (weights, other)]
    return forms[0] == forms[1]


def is_finite(weights: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in weights.values())
