"""Makes a model from what `fogorch serve` was told to serve."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from fogorch.client.code import find_code
from fogorch.errors import InputError, ProtocolError
from fogorch.learning import models
from fogorch.serving.models.base import ANY_SIZE, DATATYPES, Model, Signature, Tensors
from fogorch.serving.models.onnx import OnnxModel
from fogorch.serving.models.python import PythonModel
from fogorch.serving.models.remote import InferenceClient, RemoteModel
from fogorch.serving.pictures import Preprocessor
from fogorch.spec.names import check_name

M = TypeVar("M", OnnxModel, PythonModel, RemoteModel)


@dataclass(frozen=True)
class ModelLoader:
    """`source` is an ONNX file, a Python class, a URL, or else the name of an ONNX model in the registry.

    `weights` name arrays in the registry, for a file or a class. `details` overrule those of its signature.
    """

    source: str
    weights: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)
    split: str = ""
    cut: str = ""
    offers_tails: bool = False

    def __post_init__(self) -> None:
        if self.weights and not self.takes_weights:
            raise InputError("--weights go with an ONNX file or a Python class")
        if (self.split or self.offers_tails) and (self.is_code or self.is_remote):
            raise InputError("only an ONNX model can be split")
        if self.reference:
            name, _, which = self.reference.partition(":")
            check_name("model", name)
            check_name("tag", which or "latest")

    @property
    def is_remote(self) -> bool:
        return "://" in self.source

    @property
    def is_code(self) -> bool:
        return self.source.partition(":")[0].endswith(".py") and not self.is_remote

    @property
    def is_file(self) -> bool:
        is_path = "/" in self.source or self.source.lower().endswith(".onnx")
        return is_path and not (self.is_remote or self.is_code)

    @property
    def takes_weights(self) -> bool:
        return self.is_file or self.is_code

    @property
    def reference(self) -> str:
        """What comes from the registry, if anything does."""
        return self.weights or ("" if self.is_remote or self.takes_weights else self.source)

    @property
    def name(self) -> str:
        if self.reference:
            return self.reference.partition(":")[0]
        if self.is_remote:
            return self.source.partition("/v2/models/")[2].partition("/")[0] or "model"
        return self.source.rpartition(":")[2].lower() if self.is_code else Path(self.source).stem

    @cached_property
    def content(self) -> Any:
        """The file's bytes, or the class."""
        try:
            if self.is_code:
                return find_code(self.source)
            return Path(self.source).read_bytes() if self.is_file else b""
        except OSError as error:
            raise InputError(f"cannot read {self.source}: {error.strerror}") from None

    def build(self, fetched: bytes = b"", version: str = "") -> Model:
        """`fetched` is that version of the `reference`."""
        try:
            weights = models.from_file(fetched) if self.weights else None
        except ProtocolError as error:
            raise InputError(f"it has {error}") from None
        if self.is_code:
            text = Path(self.source.rpartition(":")[0]).read_bytes()
            return self.with_details(PythonModel(self.content, weights, version or _digest(text)))
        data = self.content or fetched
        if weights is not None:
            from fogorch.serving.models.graphs import with_weights

            data = with_weights(data, weights)
        model = self.with_details(OnnxModel(data, version or _digest(data)))
        if not (self.split or self.offers_tails):
            return model
        from fogorch.serving.split import SplitModel, SplittableModel  # The ONNX library is large.

        splittable = SplittableModel(model, data, sample_for(model.signature))
        return SplitModel(splittable, InferenceClient(self.split), self.cut) if self.split else splittable

    def with_details(self, model: M) -> M:
        model.signature = replace(model.signature, **self.details)
        return model


def sample_for(signature: Signature) -> Tensors:
    """A black picture, or else zeros."""
    try:
        return Preprocessor.of(signature).inputs(Image.new("RGB", (640, 480)))
    except InputError:
        return {
            spec.name: np.full(
                [1 if size == ANY_SIZE else size for size in spec.shape],
                b"" if spec.datatype == "BYTES" else 0,
                DATATYPES[spec.datatype],
            )
            for spec in signature.inputs
        }


def _digest(data: bytes) -> str:
    return hashlib.sha512(data).hexdigest()[:12]
