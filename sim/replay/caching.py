"""Plays videos through the semantic cache, and asks the model about every frame to see whether it was
right.
"""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fogorch.errors import InputError
from fogorch.serving import urls, video
from fogorch.serving.cache.hit_policy import Verdict
from fogorch.serving.cache.model import CachedModel, Policy
from fogorch.serving.cache.neighbours import Entry
from fogorch.serving.models.base import Answer, Model, Parameters, Tensors
from fogorch.serving.pictures import Preprocessor


class Frame(NamedTuple):
    """`edge_s` is all that the cache has taken, and `encoding_s` a part of it."""

    verdict: Verdict
    agrees: bool
    encoding_s: float
    edge_s: float


class _Oracle:
    """Knows its answer already, so that the cache's own time can be measured."""

    def __init__(self, model: Model) -> None:
        self.version, self.signature = model.version, model.signature
        self.answer = Answer({}, "")

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        return self.answer


def check_readable(path: Path) -> None:
    with video.opened(urls.parse(str(path), ["file"])) as source:
        if not next(source.frames, None):
            raise InputError(f"{path} has no frames")


def inputs_of(path: Path, model: Model) -> Iterator[Tensors]:
    preprocessor = Preprocessor.of(model.signature)
    with video.opened(urls.parse(str(path), ["file"])) as source:
        yield from (preprocessor.inputs(frame.picture()) for frame in source.frames)


def replay(frames: Iterable[Tensors], model: Model, policy: Policy) -> Iterator[Frame]:
    """The cache begins empty."""
    cache = CachedModel(oracle := _Oracle(model), policy)
    for inputs in frames:
        oracle.answer = model.infer(inputs, {})
        if (label := Entry.of(oracle.answer.outputs).label) is None:
            raise InputError("the model's first output must be a row of scores, with one for each class")
        began_at = time.perf_counter()
        answer = cache.infer(inputs, {})
        answered_at = time.perf_counter()
        cache.encode(inputs)
        times_s = (time.perf_counter() - answered_at, answered_at - began_at)
        yield Frame(
            answer.notes.get("cache", Verdict.MISS), Entry.of(answer.outputs).label == label, *times_s
        )


def figures_of(frames: Sequence[Frame], cloud_s: float) -> dict[str, float | None]:
    """A check counts as a miss. With no hits, there is no agreement."""
    hits = [frame.agrees for frame in frames if frame.verdict is Verdict.HIT]
    delays_s = [frame.edge_s + (0 if frame.verdict is Verdict.HIT else cloud_s) for frame in frames]
    return {
        "frames": len(frames),
        "hit_rate": len(hits) / len(frames),
        "agreement": statistics.fmean(hits) if hits else None,
        "checks": sum(frame.verdict is Verdict.CHECK for frame in frames),
        "encoding_ms": 1000 * statistics.median(frame.encoding_s for frame in frames),
        "mean_delay_s": statistics.fmean(delays_s),
        "median_delay_s": statistics.median(delays_s),
    }
