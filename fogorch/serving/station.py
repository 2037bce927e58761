"""Holds the model in use. A request keeps the one that it began with, so a swap fails none."""

import logging
import time
from typing import Any

import numpy as np
from PIL import Image
from prometheus_client import CollectorRegistry, Counter, Histogram

from fogorch.core.errors import FogorchError, UnreachableError
from fogorch.serving.models.base import Answer, Model, Parameters, Spec, Tensors, are_scores, probabilities
from fogorch.serving.pictures import Lens

_TOP = 5
_MOST_NUMBERS_WITH_LABELS = 32

log = logging.getLogger(__name__)


class Station:
    def __init__(self, name: str) -> None:
        self.name = name
        self.trouble = ""
        """Why the model that is wanted is not the one in use."""
        self.metrics = CollectorRegistry()
        self._model: Model | None = None
        self._outcomes = self.counter("inferences", "By how they were answered.", "outcome")
        self._swaps = self.counter("loads", "Of versions of the model.", "outcome")
        self._seconds = Histogram("fogorch_serve_inference_seconds", "Without HTTP.", registry=self.metrics)

    def counter(self, name: str, meaning: str, label: str) -> Counter:
        return Counter(f"fogorch_serve_{name}", meaning, [label], registry=self.metrics)

    @property
    def is_ready(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Model:
        if not self._model:
            raise UnreachableError(f"{self.name} is not ready: {self.trouble or 'it is being loaded'}")
        return self._model

    def use(self, model: Model) -> None:
        self._model, self.trouble = model, ""
        self._swaps.labels("used").inc()
        log.info("serving version %s of %s", model.version, self.name)

    def complain(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("%s", trouble or f"{self.name} is as it should be again")
        self.trouble = trouble

    def refuse(self, trouble: str) -> None:
        self._swaps.labels("refused").inc()
        self.complain(trouble)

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

    def predict(self, given: Image.Image | Tensors, parameters: Parameters) -> dict[str, Any]:
        """A result for people and for other services. A classifier's has its best classes."""
        model = self.model
        inputs = Lens.of(model.signature).inputs(given) if isinstance(given, Image.Image) else given
        answer, labels = self.infer(model, inputs, parameters), model.signature.labels
        result = {"model": self.name, "version": answer.version, "timestamp": time.time(), **answer.notes}
        outputs = dict(answer.outputs)
        name, scores = next(iter(outputs.items()), ("", np.zeros(0)))
        if are_scores(scores) and (len(labels) == scores.size or isinstance(given, Image.Image)):
            chances = probabilities(scores)
            top = [
                {"label": labels[at] if at < len(labels) else str(at), "confidence": float(chances[at])}
                for at in np.argsort(-chances)[:_TOP].tolist()
            ]
            result |= {**top[0], "top": top}
            if labels and scores.size > _MOST_NUMBERS_WITH_LABELS:
                del outputs[name]
        return result | {"outputs": outputs}
