"""Named arrays on their way through the network or onto a disk."""

import hashlib

import numpy as np

from fogorch.core import wire
from fogorch.core.errors import ProtocolError
from fogorch.learning.arrays import Arrays
from fogorch.learning.messages import Model, Tensor

_DTYPE = np.dtype("<f4")


def pack(weights: Arrays) -> Model:
    tensors = tuple(Tensor(name, a.shape, a.astype(_DTYPE).tobytes()) for name, a in sorted(weights.items()))
    return Model(tensors, _checksum(tensors))


def unpack(model: Model, like: Arrays) -> Arrays:
    """Raises `ProtocolError`, with one of a few reasons, unless it is whole, finite and shaped as `like`."""
    if model.checksum != _checksum(model.tensors):
        raise ProtocolError("a wrong checksum")
    found = sorted((tensor.name, tensor.shape, len(tensor.data)) for tensor in model.tensors)
    if found != sorted((name, a.shape, a.size * _DTYPE.itemsize) for name, a in like.items()):
        raise ProtocolError("wrong shapes")
    weights = {t.name: np.frombuffer(t.data, _DTYPE).reshape(t.shape) for t in model.tensors}
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise ProtocolError("numbers that are not finite")
    return weights


def _checksum(tensors: tuple[Tensor, ...]) -> str:
    return hashlib.sha256(wire.encode(Model(tensors, ""))).hexdigest()
