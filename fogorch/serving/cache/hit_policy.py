"""Decides which guesses are given as answers, so that the wanted share of them agrees with the model.

A logistic regression gives each guess its risk of being wrong. It learns from every guess that the model
gets to answer too: the misses, and a sample of the would-be hits. Hits that were safer than they had to be
leave slack, which riskier ones use up.
"""

import math
import random
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FARTHEST = 400
"""Colours that differ by about a tenth of their range. From there on, a neighbour says nothing."""

_PRIOR = np.array([-2.2, 1.3, -1.0, -0.9, 1.6])  # Fitted to ResNet-50 on eight short clips.
_PRIOR_SPREAD = np.array([0.5, 0.2, 0.2, 0.2, 0.2])
_WIDEST_MARGIN = 5.0
_EXAMPLES_KEPT, _HITS_KEPT = 500, 5000
_SLACK_SHARE, _FIRST_RISK, _MOST_RISK = 0.003, 3, 5
_CHECKS, _CHECKS_PER_RISK = 0.015, 0.25
_FAILURES_BY_CHANCE = 1


class Verdict(StrEnum):
    HIT = auto()
    CHECK = auto()
    MISS = auto()


class Evidence(NamedTuple):
    """`best` and `second` are chances of classes. `surprise` is how surprising the neighbours were."""

    distance: int
    best: float
    second: float
    surprise: float

    @property
    def features(self) -> list[float]:
        margin = math.log(self.best / max(self.second, self.best * math.exp(-_WIDEST_MARGIN)))
        return [1, self.distance / 100 - 2.5, math.log(margin + 0.1), math.log(self.best) + 1, self.surprise]


class _RingBuffer:
    def __init__(self, count: int, width: int) -> None:
        self._rows, self._added = np.zeros((count, width)), 0

    @property
    def rows(self) -> NDArray[np.float64]:
        return self._rows[: self._added]

    def add(self, row: list[float]) -> None:
        self._rows[self._added % len(self._rows)] = row
        self._added += 1


class HitPolicy:
    def __init__(self, agreement: float, rng: random.Random) -> None:
        self._allowed = 1 - agreement
        self._rng = rng
        self._weights = _PRIOR
        self._examples = _RingBuffer(_EXAMPLES_KEPT, len(_PRIOR) + 1)
        self._hits = _RingBuffer(_HITS_KEPT, len(_PRIOR))
        self._until_check = 0.0
        self._doubt = 0.0
        """The share of guesses that seemed safe and were wrong, beyond what the regression explains."""

    def decide(self, evidence: Evidence) -> Verdict:
        """The risks of past hits are estimated anew each time, so a failed check makes later hits rarer."""
        risk = self._doubt + float(self._risks(np.array(features := evidence.features)))
        slack = float((self._allowed - self._doubt - self._risks(self._hits.rows)).sum())
        bearable = np.clip(
            _FIRST_RISK * self._allowed + _SLACK_SHARE * slack, self._allowed / 2, _MOST_RISK * self._allowed
        )
        if risk >= bearable or evidence.distance > FARTHEST:
            return Verdict.MISS
        self._until_check -= _CHECKS + _CHECKS_PER_RISK * risk
        if self._until_check < 0:
            self._until_check = self._rng.uniform(0.5, 1.5)  # A fixed gap could keep step with the scene.
            return Verdict.CHECK
        self._hits.add(features)
        return Verdict.HIT

    def learn(self, evidence: Evidence, *, was_wrong: bool) -> None:
        """One damped step of Newton's method, towards the likeliest weights."""
        if evidence.distance > FARTHEST:
            return
        self._examples.add([*evidence.features, was_wrong])
        features, wrong = self._examples.rows[:, :-1], self._examples.rows[:, -1]
        risks, pull = self._risks(features), _PRIOR_SPREAD**-2
        slope = features.T @ (risks - wrong) + pull * (self._weights - _PRIOR)
        step = np.linalg.solve(features.T * (risks * (1 - risks)) @ features + np.diag(pull), slope)
        self._weights = self._weights - step / max(1, float(np.abs(step).max()))
        unexplained = (wrong - risks)[risks < self._allowed]
        self._doubt = max(0, (unexplained.sum() - _FAILURES_BY_CHANCE) / (len(unexplained) + 1))

    def _risks(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray((1 + np.tanh(features @ self._weights / 2)) / 2)
