"""A model in ONNX Runtime."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as binding

from fogorch.errors import InputError
from fogorch.serving.models.base import ANY_SIZE, Answer, Parameters, Signature, Spec, Tensors

_DATATYPES = {"float": "FP32", "float16": "FP16", "double": "FP64", "string": "BYTES"}
_FAILURES: tuple[type[Exception], ...] = (
    *(kind for kind in vars(binding).values() if isinstance(kind, type) and issubclass(kind, Exception)),
    RuntimeError,
    ValueError,
)
_PROVIDERS = [name for name in onnxruntime.get_available_providers() if name != "AzureExecutionProvider"]

onnxruntime.disable_telemetry_events()


class OnnxModel:
    """`labels`, `mean` and `std` are read from its metadata, where it has them as JSON lists."""

    def __init__(self, data: bytes, version: str = "") -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised too.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # The cores are shared.
        with _reported("ONNX Runtime cannot load it"):
            self._session = onnxruntime.InferenceSession(data, options, _PROVIDERS)
        self.version = version
        metadata = self._session.get_modelmeta().custom_metadata_map
        kinds = {"labels": str, "mean": float, "std": float}
        try:
            more: dict[str, Any] = {
                key: tuple(map(kind, json.loads(metadata[key])))
                for key, kind in kinds.items()
                if key in metadata
            }
        except (ValueError, TypeError):
            raise InputError(f"in its metadata, each of {', '.join(kinds)} must be a JSON list") from None
        outputs = [each for each in self._session.get_outputs() if each.type.startswith("tensor")]
        self.signature = Signature(
            tuple(map(_spec, self._session.get_inputs())), tuple(map(_spec, outputs)), **more
        )
        self._names = [each.name for each in outputs]

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        with _reported("the model cannot take that input"):
            fed = {
                name: _decoded(array) if array.dtype == object else array for name, array in inputs.items()
            }
            return Answer(
                dict(zip(self._names, self._session.run(self._names, fed), strict=True)), self.version
            )


_decoded = np.vectorize(bytes.decode, [object])


def _spec(argument: Any) -> Spec:
    kind = argument.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else ANY_SIZE for size in argument.shape)
    return Spec(argument.name, _DATATYPES.get(kind, kind.upper()), shape)


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise InputError(f"{what}: {' '.join(str(error).split(' : ')[-1].split())[-300:]}") from None
