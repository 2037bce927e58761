"""Makes one model of many, while some of those who took part are broken or lie.

A leader does this for its zone and the controller for the zones. Each level withstands a minority. All rules
work on steps away from the base, a slice at a time, so they take little memory beside the models.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum, auto
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.messages import MAX_COUNT
from fogorch.learning.reasons import DropReason

_WEIGHT_CAP = 2
_FARTHEST = 2.5
_LONGEST = 1.5
_DEVIATIONS, _FEWEST_TO_AGREE = 3, 5
_NUMBERS_AT_ONCE = 2**16


class Rule(StrEnum):
    GUARDED = auto()
    MEAN = auto()
    MEDIAN = auto()
    TRIMMED_MEAN = auto()
    MULTI_KRUM = auto()
    VALIDATION = auto()
    OWN = auto()

    @property
    def is_built_in(self) -> bool:
        """The other rules need the data or the code of a federation's owner."""
        return self not in (Rule.VALIDATION, Rule.OWN)


class Contribution(NamedTuple):
    weights: Arrays
    samples: int


class Merged(NamedTuple):
    """`scores` are from 0 to 1 for the updates that went into it, and from -1 to 0 for those left out."""

    weights: Arrays
    samples: int
    scores: Mapping[str, float]
    dropped: Mapping[str, DropReason]


class Voices(NamedTuple):
    """For how many members a contribution speaks, and for how many all those of its zone do together."""

    own: int = 1
    in_zone: int = 1


@np.errstate(all="ignore")
def merge(
    base: Arrays,
    contributions: Mapping[str, Contribution],
    rule: Rule = Rule.GUARDED,
    faulty: float = 0.2,
    voices: Mapping[str, Voices] | None = None,
) -> Merged:
    """By a built-in rule. The trimmed mean and Multi-Krum withstand the share `faulty`."""
    steps = Steps(base, contributions, voices)
    count = int(steps.votes.sum())
    feared = min(int(faulty * count + 1e-9), (count - 1) // 2)
    match rule:
        case Rule.GUARDED:
            return _guarded(steps)
        case Rule.MEDIAN:
            return steps.trim((count - 1) // 2)
        case Rule.TRIMMED_MEAN:
            return steps.trim(feared)
        case Rule.MULTI_KRUM:
            return steps.average(_krum(steps, feared))
    assert rule is Rule.MEAN, rule
    return steps.average(steps.samples)


class Steps:
    """What each contribution adds to the base, in the order of their names.

    Arrays of whole numbers, such as counters, are no part of a step. Their median is taken.
    """

    def __init__(
        self,
        base: Arrays,
        contributions: Mapping[str, Contribution],
        voices: Mapping[str, Voices] | None = None,
    ) -> None:
        self.names = sorted(contributions)
        self.samples = np.array([contributions[name].samples for name in self.names], float)
        self.voices, in_zone = np.array([voices[name] if voices else Voices() for name in self.names]).T
        self.votes = np.clip((self.voices.sum() - in_zone) * self.voices // in_zone, 1, self.voices)
        """No zone outvotes all others, or a large one would make an outlier of each small one."""
        self._base = base
        self._models = [contributions[name].weights for name in self.names]

    def __iter__(self) -> Iterator[Floats]:
        """Some columns at a time, with a row for each contribution."""
        return (block for _, _, block in self._blocks())

    @property
    def modest_samples(self) -> Floats:
        """The sample counts, capped so that no member counts for more than twice the median."""
        usual = _median(np.repeat(self.samples / self.voices, self.voices))
        return np.asarray(np.minimum(self.samples, _WEIGHT_CAP * usual * self.voices))

    def by_vote(self, rows: Floats) -> Floats:
        """Each contribution's row, once for each of its votes."""
        return rows if self.votes.max() == 1 else np.repeat(rows, self.votes, axis=0)

    def average(self, shares: Floats, scales: Floats | float = 1) -> Merged:
        """One whose share is 0 is left out."""
        is_kept, factors = shares > 0, np.where(shares > 0, shares * scales / shares.sum(), 0)
        rows = slice(None) if is_kept.all() else is_kept  # Zero times infinity would spoil the sum.
        merged = self._combine(lambda block: factors[rows] @ block[rows], is_kept, factors)
        return merged._replace(samples=int(min(shares.sum(), MAX_COUNT)))

    def trim(self, count: int) -> Merged:
        """For each number, the mean without the `count` highest and lowest."""
        everyone, middle = np.ones(len(self.names), bool), slice(count, self.votes.sum() - count)
        return self._combine(
            lambda block: np.sort(self.by_vote(block), axis=0)[middle].mean(axis=0), everyone, 0 * everyone
        )

    def _combine(
        self, step_of: Callable[[Floats], Floats], is_kept: NDArray[np.bool_], factors: Floats
    ) -> Merged:
        weights = {
            name: array.copy() if _is_real(array) else _median([model[name] for model in self._models])
            for name, array in self._base.items()
        }
        (along, own), whole = np.zeros((2, len(self.names))), 0.0
        for name, part, block in self._blocks():
            step = step_of(block)
            weights[name].reshape(-1)[part] += step
            along += block @ step
            own += _squares(block)
            whole += float(step @ step)
        # The cosine of each step with what all the others made.
        of_others = whole - 2 * factors * along + factors**2 * own
        cosines = (along - factors * own) / np.sqrt(
            own * np.where(of_others > 1e-9 * whole, of_others, np.inf)
        )
        scores = (np.clip(np.nan_to_num(cosines), -1, 1) + np.where(is_kept, 1, -1)) / 2
        dropped = dict.fromkeys(compress(self.names, ~is_kept), DropReason.OUTLIER)
        samples = int(min(self.samples.sum(), MAX_COUNT))
        return Merged(weights, samples, dict(zip(self.names, scores.tolist(), strict=True)), dropped)

    def _blocks(self) -> Iterator[tuple[str, slice, Floats]]:
        width = max(256, _NUMBERS_AT_ONCE // len(self.names))
        for name, array in self._base.items():
            start, rows = array.reshape(-1), [model[name].reshape(-1) for model in self._models]
            for at in range(0, array.size if _is_real(array) else 0, width):
                part = slice(at, at + width)
                block = np.array([row[part] for row in rows], float)
                block -= start[part].astype(float)
                yield name, part, block


def _guarded(steps: Steps) -> Merged:
    """The mean by samples, without the steps that are far from the median step or point away from it.

    A long one is shortened. Of an even number the lower median is taken, so one of two cannot set it.
    """
    sums = np.zeros((3, len(steps.names)))
    for block in steps:
        centre = _centre(steps.by_vote(block))
        sums += [_squares(block), _squares(block - centre), block @ centre]
    lengths, distances = np.sqrt(sums[:2])
    usual = _median(np.repeat(lengths, steps.voices))
    is_kept = (distances <= _FARTHEST * _median(steps.by_vote(distances))) | (distances <= usual)
    if len(steps.names) >= _FEWEST_TO_AGREE:
        is_kept[is_kept] = ~_dissent(np.nan_to_num(sums[2] / lengths)[is_kept], steps.votes[is_kept])
    scales = np.where(lengths > _LONGEST * usual, _LONGEST * usual / lengths, 1)
    return steps.average(steps.modest_samples * is_kept, scales)


def _dissent(agreement: Floats, votes: NDArray[np.int_]) -> NDArray[np.bool_]:
    """Marks the steps that agree less than half as well as usual, beyond what the spread explains.

    The steps of a large model are mostly noise. One that is aimed wrongly is therefore hardly farther away.
    """
    usual = _median(voted := np.repeat(agreement, votes))
    return np.asarray(usual - agreement > max(abs(usual) / 2, _DEVIATIONS * _median(abs(voted - usual))))


def _krum(steps: Steps, feared: int) -> Floats:
    """Equal shares for all but the `feared` that are farthest from their nearest neighbours."""
    count = len(steps.names)
    products = sum((block @ block.T for block in steps), np.zeros((count, count)))
    apart = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products
    nearest = np.sort(steps.by_vote(apart.T), axis=0)[: max(2, steps.votes.sum() - feared - 1)]
    loneliest = np.argsort(nearest.sum(axis=0), kind="stable")[::-1]
    is_kept = np.isin(np.arange(count), loneliest[np.cumsum(steps.votes[loneliest]) > feared])
    return np.asarray(is_kept * steps.voices * (steps.samples / steps.voices)[is_kept].mean())


def _is_real(array: Floats) -> bool:
    return array.dtype.kind == "f"


def _squares(block: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", block, block))


def _centre(block: Floats) -> Floats:
    """As `np.median` down the rows, in a third of the time."""
    ordered = np.sort(block, axis=0)
    return np.asarray((ordered[(len(block) - 1) // 2] + ordered[len(block) // 2]) / 2)


def _median(rows: Floats | Sequence[Floats]) -> Floats:
    """Of an even number of rows, the lower of the two in the middle is taken."""
    return np.asarray(np.sort(rows, axis=0)[(len(rows) - 1) // 2])
