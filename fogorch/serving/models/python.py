"""A user's own class as a model."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fogorch.errors import FogorchError, InputError
from fogorch.learning.arrays import Arrays
from fogorch.serving.models.base import Answer, ModelError, Parameters, Signature, Spec, Tensors

log = logging.getLogger(__name__)


class PythonModel:
    """Calls take turns, so the class need not be safe for threads."""

    def __init__(self, make: Callable[..., Any], weights: Arrays | None, version: str) -> None:
        self.version = version
        self._turn = threading.Lock()
        with _reported():
            code = self._code = make() if weights is None else make(weights)
        try:
            inputs, outputs = (
                tuple(Spec(name, kind.upper(), tuple(shape)) for name, (kind, shape) in specs.items())
                for specs in (code.inputs, getattr(code, "outputs", {}))
            )
            more = {key: tuple(getattr(code, key)) for key in ("labels", "mean", "std") if hasattr(code, key)}
            self._predict = code.predict
        except (AttributeError, TypeError, ValueError):
            raise InputError(
                'a model needs a method `predict`, and `inputs` such as {"image": ("UINT8", [-1, -1, 3])}'
            ) from None
        self.signature = Signature(inputs, outputs, **more)

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        with self._turn, _reported():
            found = self._predict(
                {name: np.require(array, requirements="W") for name, array in inputs.items()}
            )
            outputs = {name: np.array(value) for name, value in found.items()}
        return Answer(
            {n: a.astype(object) if a.dtype.kind in "SU" else a for n, a in outputs.items()}, self.version
        )


@contextmanager
def _reported() -> Iterator[None]:
    """The class may refuse an input with an `InputError`."""
    try:
        yield
    except FogorchError:
        raise
    except Exception as error:
        log.exception("the model's code has failed")
        raise ModelError(f"the model's code has failed with {type(error).__name__}: {error}") from None
