"""Turns series into examples, and trains on them. A node does this in its worker."""

from __future__ import annotations  # Or they would load numpy.random, which only the worker needs.

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator import network
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.estimator.network import Examples
from fogorch.learning.estimator.quantiles import drawn
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.summaries import HOUR, WEEK, Indices, Stat, summarize, with_profile

LEAST_SAMPLES = 2 * HOUR

_BLOCK, _BLOCKS = 4, 5
"""Samples are split into blocks of `_BLOCK`, and the last of every `_BLOCKS` blocks is held back."""
_MOMENTS = 3000
_HELD_BACK = 2000
_STEPS, _RATE = 100, 0.3
_MODEL, LEAN, _ANCHOR = "model/", "lean/", "anchor/"


class UsageHistory(NamedTuple):
    """One container. `first` numbers its first sample, so that the same ones are held back in every round."""

    series: Floats
    chart: Chart
    first: int = 0


def examples_from(
    history: UsageHistory, count: int, rng: np.random.Generator, held_back: bool | None = None
) -> Examples:
    """From `count` moments. Some are told less than was known then, as the estimator will be for a new task.

    The samples to predict are those that are held back, or the others, or with None any.
    """
    series, length = history.series, len(history.series)
    is_held_back = (history.first + np.arange(length)) // _BLOCK % _BLOCKS == _BLOCKS - 1
    allowed = np.flatnonzero(
        np.isfinite(series).any(axis=1) & (held_back is None or is_held_back == held_back)
    )
    soon = rng.choice(allowed, count if len(allowed) else 0)
    at = np.maximum(0, soon - rng.integers(HOUR, size=len(soon)))
    later = allowed[rng.integers(np.searchsorted(allowed, at), np.searchsorted(allowed, at + WEEK))]

    kind = rng.random(len(at))
    short = np.exp(rng.uniform(0, np.log(WEEK), len(at))).astype(int)
    reach: Indices = np.select([kind < 0.25, kind < 0.45], [0, short], WEEK)
    summaries, whole = np.split(summarize(series, np.tile(at, 2), np.append(reach, 0 * at + WEEK)), 2)
    has_profile = (kind > 0.15) & (kind < 0.3)
    summaries[has_profile] = with_profile(summaries, whole[..., Stat.MEAN :])[has_profile]

    chart = Chart(*(np.broadcast_to(part, series.shape)[at] for part in history.chart))
    examples = network.examples_of(summaries, chart, np.stack([series[soon], series[later]], axis=-1))
    return examples.where(np.isfinite(examples.targets.sum(axis=-1)))


def joined(parts: Iterable[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def count_known(series: Floats) -> int:
    return int(np.isfinite(series).any(axis=1).sum())


def completed(examples: Examples, seen: float, anchor: Arrays, rng: np.random.Generator) -> Examples:
    """For a history that covers the share `seen` of a week, the `anchor` model stands in for the rest of it.

    Otherwise a few quiet hours would teach that the next week is like them, and held-back samples of the same
    hours would agree.
    """
    is_unseen = rng.random(len(examples.targets)) >= seen
    outputs = network.outputs_for(anchor, examples.features[is_unseen])[:, network.LATER]
    targets = examples.targets.copy()
    targets[is_unseen, network.LATER] = drawn(outputs, rng)
    return Examples(examples.features, targets)


def training_input(
    weights: Arrays, lean: Arrays, starting: StartingModel, histories: Sequence[UsageHistory], seed: int
) -> Arrays:
    """The argument of `train_locally`."""
    return {
        **{_MODEL + name: array for name, array in weights.items()},
        **{LEAN + name: array for name, array in lean.items()},
        **{_ANCHOR + name: array for name, array in starting.weights.items() if starting.is_trained},
        "series": np.concatenate([history.series for history in histories], dtype=np.float32),
        "ends": np.cumsum([len(history.series) for history in histories]),
        "charts": np.array([history.chart for history in histories]),
        "firsts": np.array([history.first for history in histories]),
        "seed": np.array(seed),
    }


def train_locally(given: Arrays) -> Arrays:
    """One node's part of a round. `outcome` takes the result apart."""
    rng = np.random.default_rng(int(given["seed"]))
    parts = zip(
        np.split(given["series"].astype(float), given["ends"]), given["charts"], given["firsts"], strict=False
    )
    histories = [UsageHistory(series, Chart(*chart), first) for series, chart, first in parts]
    shares = np.array([count_known(each.series) for each in histories]) / count_known(given["series"])

    def draw(moments: int, held_back: bool) -> Examples:
        counts = np.ceil(moments * shares).astype(int)
        parts = [examples_from(h, n, rng, held_back) for h, n in zip(histories, counts, strict=True)]
        if anchor := _under(_ANCHOR, given):
            seen = (count_known(history.series) / WEEK for history in histories)
            parts = [completed(part, share, anchor, rng) for part, share in zip(parts, seen, strict=True)]
        return joined(parts)

    weights, examples, held_back = _under(_MODEL, given), draw(_MOMENTS, False), draw(_HELD_BACK // 2, True)
    if len(examples.targets):
        weights = network.descend(weights, examples, _under(LEAN, given), _STEPS, _RATE, rng)
    held_back = held_back.where(rng.permutation(len(held_back.targets))[:_HELD_BACK])
    return {_MODEL + name: array for name, array in weights.items()} | held_back._asdict()


def outcome(result: Arrays) -> tuple[Arrays, Examples]:
    """The new weights, and the held-back examples by which the node judges models."""
    return _under(_MODEL, result), Examples(result["features"], result["targets"])


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
