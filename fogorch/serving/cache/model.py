"""A model with a cache in front of it."""

import random
import threading
import time
from dataclasses import dataclass

import numpy as np

from fogorch.errors import BusyError, InputError, UnreachableError
from fogorch.serving.cache import encoder
from fogorch.serving.cache.encoder import BITS, Code
from fogorch.serving.cache.hit_policy import HitPolicy, Verdict
from fogorch.serving.cache.index import Index
from fogorch.serving.cache.neighbours import NEIGHBOURS, Entry, Guess, guess_from
from fogorch.serving.models.base import Answer, Model, Parameters, Tensors
from fogorch.serving.pictures import Preprocessor

MAX_ENTRIES = 1_000_000

_UNCHECKED_S = 30.0


@dataclass(frozen=True, slots=True)
class Policy:
    """`agreement` is the share of hits whose best class is to be the model's."""

    agreement: float = 0.95
    entries: int = 10_000
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0.5 <= self.agreement <= 1:
            raise InputError(
                f"--agreement is a share from 0.5 to 1, such as 0.95, and not {self.agreement:g}"
            )
        if not 1 <= self.entries <= MAX_ENTRIES:
            raise InputError(f"--entries is from 1 to {MAX_ENTRIES:,}")


class _Cache:
    """The answers of one version of the model."""

    def __init__(self, version: str, policy: Policy) -> None:
        self.version = version
        self._index = Index[Entry](policy.entries)
        self._hit_policy = HitPolicy(policy.agreement, random.Random(policy.seed))
        self._lock = threading.Lock()

    def look_up(self, code: Code, radius: int | None) -> tuple[Verdict, Guess | None]:
        with self._lock:
            near = [
                n for n in self._index.nearest(code, NEIGHBOURS) if radius is None or n.distance <= radius
            ]
            if not near:
                return Verdict.MISS, None
            guess = guess_from(near)
            if radius is not None or not guess.distance:
                return Verdict.HIT, guess
            return self._hit_policy.decide(guess.evidence) if guess.evidence else Verdict.MISS, guess

    def learn(self, code: Code, outputs: Tensors, guess: Guess | None) -> None:
        entry = Entry.of({name: array.copy() for name, array in outputs.items()})
        entry = entry._replace(surprise=guess.surprise_at(entry)) if guess else entry
        with self._lock:
            self._index.add(code, entry, sum(array.nbytes for array in outputs.values()))
            if guess and guess.evidence:
                self._hit_policy.learn(guess.evidence, was_wrong=guess.entry.label != entry.label)


class CachedModel:
    """With the parameter `distance`, whatever is within that many bits is a hit, and none is checked."""

    def __init__(self, model: Model, policy: Policy) -> None:
        self.signature = model.signature
        self._model = model
        self._policy = policy
        self._preprocessor = Preprocessor.of(model.signature)
        self._cache = _Cache(model.version, policy)
        self._check_from = 0.0

    @property
    def version(self) -> str:
        return self._cache.version

    def encode(self, inputs: Tensors) -> Code | None:
        """None for a batch, or for numbers that are not finite."""
        if (planes := self._preprocessor.planes(inputs)) is None:
            return None
        with np.errstate(all="ignore"):
            colours = self._preprocessor.colours(encoder.thumbnail(planes))
        return encoder.encode(colours) if np.isfinite(colours).all() else None

    def infer(self, inputs: Tensors, parameters: Parameters) -> Answer:
        radius, cache = _radius(parameters), self._cache
        if (code := self.encode(inputs)) is None:
            return self._model.infer(inputs, parameters)
        verdict, guess = cache.look_up(code, radius)
        hit = None
        if guess and verdict is not Verdict.MISS:
            hit = Answer(
                guess.entry.outputs, cache.version, {"cache": Verdict.HIT, "distance": guess.distance}
            )
            if verdict is Verdict.HIT or time.monotonic() < self._check_from:
                return hit
        try:
            answer = self._model.infer(inputs, parameters)
        except (UnreachableError, BusyError):
            self._check_from = time.monotonic() + _UNCHECKED_S
            if hit:
                return hit
            raise
        self._check_from = 0
        if answer.version == cache.version:
            cache.learn(code, answer.outputs, guess)
        elif cache is self._cache:  # Otherwise a slow answer of the old version could empty it again.
            self._cache = _Cache(answer.version, self._policy)
        return answer._replace(notes={**answer.notes, "cache": verdict})


def _radius(parameters: Parameters) -> int | None:
    given = parameters.get("distance")
    if given is not None and (type(given) is not int or not 0 <= given <= BITS):
        raise InputError(f"`distance` is a number of bits, from 0 to {BITS}")
    return given
