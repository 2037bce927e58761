"""What all models have in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fogorch.errors import FogorchError, InputError
from fogorch.spec.names import suggestion
from fogorch.text import counted

Tensors = Mapping[str, NDArray[Any]]
Parameters = Mapping[str, Any]

DATATYPES = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{
        f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}")
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
"""By their names in the Open Inference Protocol."""
ANY_SIZE = -1
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_NAMES = {dtype: name for name, dtype in DATATYPES.items()}


class ModelError(FogorchError):
    """The model's own code has failed."""


@dataclass(frozen=True, slots=True)
class Spec:
    name: str
    datatype: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.datatype not in DATATYPES:
            raise InputError(
                f"{self.name} has the type {self.datatype[:40]!r}; there are {', '.join(DATATYPES)}"
            )

    def __str__(self) -> str:
        return f"{self.datatype}{list(self.shape)}"

    @classmethod
    def of(cls, name: str, array: NDArray[Any]) -> "Spec":
        return cls(name, _NAMES.get(array.dtype, str(array.dtype)), array.shape)

    def covers(self, other: "Spec") -> bool:
        return (self.datatype, len(self.shape)) == (other.datatype, len(other.shape)) and all(
            own in (ANY_SIZE, size) for own, size in zip(self.shape, other.shape, strict=True)
        )


@dataclass(frozen=True, slots=True)
class Signature:
    """`labels` name the classes of the first output. `mean` and `std` apply to colours from 0 to 1."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    labels: tuple[str, ...] = ()
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    def __post_init__(self) -> None:
        if {len(self.mean), len(self.std)} - {1, 3} or not all(0 < each < math.inf for each in self.std):
            raise InputError("a mean and a deviation are one number or three, and a deviation is above 0")
        if self.labels and (classes := self._classes) > 1 and classes != len(self.labels):
            labels = counted(len(self.labels), "label")
            raise InputError(f"the list has {labels}, but the model has {classes} classes")

    @property
    def _classes(self) -> int:
        """Known if the first output is rows of scores of a fixed length."""
        match self.outputs:
            case (Spec(_, "FP16" | "FP32" | "FP64", (count,) | (_, count)), *_):
                return count
        return ANY_SIZE

    def check(self, given: Mapping[str, Spec]) -> None:
        own = {spec.name: spec for spec in self.inputs}
        for name in sorted(given.keys() - own.keys()):
            hint = suggestion(name, own) or f"; it has {', '.join(own)}"
            raise InputError(f"the model has no input {name[:80]!r}{hint}")
        for name, spec in own.items():
            if name not in given or not spec.covers(given[name]):
                raise InputError(f"the input {name} must be {spec}, and is {given.get(name, 'missing')}")

    def check_can_replace(self, old: "Signature") -> None:
        """Every request that was right for the old model must be right for this one."""
        self.check({spec.name: spec for spec in old.inputs})
        for name in sorted({spec.name for spec in old.outputs} - {spec.name for spec in self.outputs}):
            raise InputError(f"it lacks the output {name}")


class Answer(NamedTuple):
    """`notes` say how it came about, such as from the cache."""

    outputs: Tensors
    version: str
    notes: Parameters = MappingProxyType({})


class Model(Protocol):
    @property
    def version(self) -> str: ...

    @property
    def signature(self) -> Signature: ...

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        """The inputs fit the signature. Many threads may call at once."""


def probabilities(scores: NDArray[Any]) -> NDArray[np.float64]:
    """Applies softmax to one row of a classifier's output, unless that holds probabilities already."""
    row = np.asarray(scores, float).ravel()
    if row.min() < 0 or abs(row.sum() - 1) > 0.01:
        row = np.exp(row - row.max())
    return np.asarray(row / row.sum())


def are_scores(array: NDArray[Any]) -> bool:
    """Whether it is one row of finite numbers, with one for each of several classes."""
    return (
        array.dtype.kind == "f"
        and array.size == max(array.shape, default=0) > 1
        and bool(np.isfinite(array).all())
    )
