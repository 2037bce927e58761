"""Holds the model in use. A request keeps the one that it began with, so a swap fails none."""

import logging
import threading
import time
from collections.abc import Callable, Container
from typing import Any

import numpy as np
from PIL import Image
from prometheus_client import CollectorRegistry, Counter, Histogram

from fogorch.errors import FogorchError, UnreachableError
from fogorch.serving.cache.model import CachedModel, Policy
from fogorch.serving.models.base import Answer, Model, Parameters, Spec, Tensors, are_scores, probabilities
from fogorch.serving.pictures import Preprocessor

_TOP = 5
_MOST_NUMBERS_WITH_LABELS = 32
_PICTURES_AT_ONCE = 2
"""A photograph can take hundreds of megabytes until it has the model's size."""

Item = Callable[[], Image.Image | Tensors]
log = logging.getLogger(__name__)


class ModelRunner:
    """With a `cache` policy, each model that is put to use gets a cache in front of it."""

    def __init__(self, name: str, cache: Policy | None) -> None:
        self.name = name
        self._cache = cache
        self.metrics = CollectorRegistry()
        self._model: Model | None = None
        self._outage = self._refusal = ""
        self._unpacking = threading.Semaphore(_PICTURES_AT_ONCE)
        self._outcomes = self.counter("inferences", "By how they were answered.", "outcome")
        self._swaps = self.counter("loads", "Of versions of the model.", "outcome")
        self._seconds = Histogram("fogorch_serve_inference_seconds", "Without HTTP.", registry=self.metrics)

    def counter(self, name: str, meaning: str, label: str) -> Counter:
        return Counter(f"fogorch_serve_{name}", meaning, [label], registry=self.metrics)

    @property
    def trouble(self) -> str:
        """Why the model that is wanted is not the one in use."""
        return self._outage or self._refusal

    @property
    def is_ready(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Model:
        if not self._model:
            raise UnreachableError(f"{self.name} is not ready: {self.trouble or 'it is being loaded'}")
        return self._model

    def use(self, model: Model) -> None:
        self._model = CachedModel(model, self._cache) if self._cache else model
        self._outage = self._refusal = ""
        self._swaps.labels("used").inc()
        log.info("serving version %s of %s", model.version, self.name)

    def report_outage(self, trouble: str) -> None:
        if trouble != self._outage:
            log.warning("%s", trouble or f"{self.name} is as it should be again")
        self._outage = trouble

    def refuse(self, trouble: str) -> None:
        self._swaps.labels("refused").inc()
        self._refusal = trouble
        log.warning("%s", trouble)

    def infer(self, model: Model, inputs: Tensors, parameters: Parameters) -> Answer:
        began_at = time.perf_counter()
        try:
            model.signature.check({name: Spec.of(name, array) for name, array in inputs.items()})
            answer = model.infer(inputs, parameters)
        except FogorchError:
            self._outcomes.labels("failed").inc()
            raise
        self._outcomes.labels(answer.notes.get("cache", "computed")).inc()
        self._seconds.observe(time.perf_counter() - began_at)
        return answer

    def predict(self, item: Item, parameters: Parameters, wanted: Container[str] = ()) -> dict[str, Any]:
        """A result for people and for other services. Labels stand in for many scores, unless `wanted`."""
        model = self.model
        inputs, is_picture = self._unpack(item, model)
        answer, labels = self.infer(model, inputs, parameters), model.signature.labels
        result = {"model": self.name, "version": answer.version, "timestamp": time.time(), **answer.notes}
        outputs = dict(answer.outputs)
        name, scores = next(iter(outputs.items()), ("", np.zeros(0)))
        if are_scores(scores) and (len(labels) == scores.size or is_picture):
            chances, labels = probabilities(scores), labels if len(labels) == scores.size else ()
            top = [
                {"label": labels[at] if labels else str(at), "confidence": float(chances[at])}
                for at in np.argsort(-chances)[:_TOP].tolist()
            ]
            result |= {**top[0], "top": top}
            if labels and scores.size > _MOST_NUMBERS_WITH_LABELS and name not in wanted:
                del outputs[name]
        return result | {"outputs": outputs}

    def _unpack(self, item: Item, model: Model) -> tuple[Tensors, bool]:
        with self._unpacking:
            if isinstance(given := item(), Image.Image):
                return Preprocessor.of(model.signature).inputs(given), True
            return given, False
