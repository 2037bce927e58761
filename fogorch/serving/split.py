"""Runs the first part of a model here, and the rest at a server that has the same model.

Both ends time the segments between the cuts, and the link is timed with real requests. Whenever the cloud is
away or has another version, the rest is run here, so no request fails for that.
"""

import hashlib
import logging
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

from pydantic import BaseModel

from fogorch.errors import FogorchError, InputError, NotFoundError, ProtocolError
from fogorch.serving import protocol
from fogorch.serving.models.base import Answer, Model, Parameters, Tensors
from fogorch.serving.models.graphs import Graph
from fogorch.serving.models.onnx import OnnxModel
from fogorch.serving.models.remote import InferenceClient
from fogorch.spec.names import suggestion

HERE = "none"
"""The cut that stands for running all of the model here."""

_TIMINGS = 3
_PARTS_KEPT = 3
_REPLAN_S, _RETRY_S = 300.0, 5.0
_FIRST_PROBE, _LAST_PROBE, _LONG_ENOUGH_S = 2**15, 2**21, 0.1

log = logging.getLogger(__name__)


class Segment(BaseModel):
    """From a cut, whose tensor has that size, to the next."""

    cut: str
    size_bytes: int
    compute_s: float


class Profile(BaseModel):
    digest: str
    stretches: list[Segment]
    """Servers of different releases exchange this name as a JSON key, so it stays."""


class Link(NamedTuple):
    round_trip_s: float
    bytes_per_s: float


def delays(edge: Sequence[Segment], cloud: Sequence[Segment], link: Link) -> dict[str, float]:
    """What an inference would take with each cut."""
    heads = [0.0, *accumulate(segment.compute_s for segment in edge)]
    tails = [*accumulate(segment.compute_s for segment in reversed(cloud))][::-1]
    return {HERE: heads[-1]} | {
        segment.cut: head + link.round_trip_s + segment.size_bytes / link.bytes_per_s + tail
        for segment, head, tail in zip(edge, heads, tails, strict=False)
    }


class SplittableModel:
    """A whole model that can also run its parts."""

    def __init__(self, whole: Model, data: bytes, sample: Tensors) -> None:
        self.version, self.signature, self.infer = whole.version, whole.signature, whole.infer
        self.digest = hashlib.sha512(data).hexdigest()[:32]
        self.graph = graph = Graph(data)
        self.part = lru_cache(_PARTS_KEPT)(
            lambda start, end=None: OnnxModel(graph.part(start, end), whole.version)
        )
        self._sample = sample
        self._timing = threading.Lock()

    def tail(self, parameters: Parameters) -> Model:
        if parameters.get("digest") != self.digest or parameters.get("cut") not in self.graph.cuts:
            raise NotFoundError("this server has another version of the model")
        return self.part(parameters["cut"])

    def profile(self) -> Profile:
        with self._timing:
            return self._profile

    @cached_property
    def _profile(self) -> Profile:
        """Apart, the segments are optimised less. So they are scaled to add up to the whole."""
        segments, inputs = [], self._sample
        for start, end in zip_longest(self.graph.cuts, self.graph.cuts[1:]):
            part = OnnxModel(self.graph.part(start, end))
            took_s = _median_s(part.infer, inputs, {})
            segments.append(Segment(cut=start, size_bytes=inputs[start].nbytes, compute_s=took_s))
            inputs = part.infer(inputs, {}).outputs
        scale = _median_s(self.infer, self._sample, {}) / sum(segment.compute_s for segment in segments)
        for segment in segments:
            segment.compute_s *= scale
        return Profile(digest=self.digest, stretches=segments)


class SplitModel:
    """With no `fixed_cut`, it chooses one, and does so again every few minutes."""

    def __init__(self, splittable: SplittableModel, cloud: InferenceClient, fixed_cut: str) -> None:
        cuts = splittable.graph.cuts
        if fixed_cut and fixed_cut not in cuts:
            hint = suggestion(fixed_cut, cuts) or f"; it can be at {', '.join(cuts)[:500]}"
            raise InputError(f"the model cannot be cut at {fixed_cut!r}{hint}")
        self.version, self.signature = splittable.version, splittable.signature
        self.cut = HERE
        self._input = cuts[0]
        self._splittable = splittable
        self._cloud = cloud
        self._fixed_cut = fixed_cut
        self._plan_at = 0.0
        self._planning = threading.Lock()

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        splittable, cut = self._splittable, self.cut
        if time.monotonic() >= self._plan_at and not self._planning.locked():
            threading.Thread(target=self.plan, daemon=True).start()
        if cut != HERE:
            middle = inputs if cut in inputs else splittable.part(self._input, cut).infer(inputs, {}).outputs
            try:
                answer = self._cloud.infer(middle, {"digest": splittable.digest, "cut": cut}, "tail")
                return Answer(answer.outputs, self.version, {"cut": cut})
            except FogorchError as error:
                self._give_up(error)
        return splittable.infer(inputs, {})._replace(notes={"cut": HERE})

    def plan(self) -> None:
        with self._planning:
            if time.monotonic() >= self._plan_at:
                try:
                    self._plan()
                except FogorchError as error:
                    self._give_up(error)

    def _plan(self) -> None:
        splittable, cloud = self._splittable, self._cloud
        cloud.describe()
        theirs = protocol.parse(Profile, cloud.call("GET", f"{cloud.url}/cuts").data, ProtocolError)
        if theirs.digest != splittable.digest:
            raise NotFoundError("the cloud has another version of the model")
        delays_s = delays(splittable.profile().stretches, theirs.stretches, self._time_link())
        cut = self._fixed_cut or min(delays_s, key=delays_s.__getitem__)
        if cut not in (HERE, self._input):
            splittable.part(self._input, cut)
        if cut != self.cut or not self._plan_at:
            times_ms = (1000 * delays_s[each] for each in (cut, HERE, self._input))
            log.info(
                "the cut is %s: about %.1f ms, against %.1f all here and %.1f all in the cloud",
                cut,
                *times_ms,
            )
        self.cut, self._plan_at = cut, time.monotonic() + _REPLAN_S

    def _time_link(self) -> Link:
        def send_s(size: int) -> float:
            return _median_s(self._cloud.call, "POST", f"{self._cloud.url}/link", bytes(size))

        round_trip_s, size = send_s(0), _FIRST_PROBE
        while (took_s := send_s(size) - round_trip_s) < _LONG_ENOUGH_S and size < _LAST_PROBE:
            size *= 4
        return Link(round_trip_s, size / max(took_s, 1e-6))

    def _give_up(self, error: FogorchError) -> None:
        if self.cut != HERE or not self._plan_at:
            log.warning("all of the model runs here for now: %s", error)
        self.cut, self._plan_at = HERE, time.monotonic() + _RETRY_S


def _median_s(act: Callable[..., object], *arguments: object) -> float:
    """The first time warms it up."""
    marks = []
    for _ in range(_TIMINGS + 1):
        act(*arguments)
        marks.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in pairwise(marks))
