"""Leaves out the updates that harm a model on trusted data. This withstands a majority of liars."""

from collections.abc import Callable, Mapping

import numpy as np

from fogorch.learning.aggregation import Contribution, Merged, Steps
from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.reasons import DropReason

_TOLERANCE = 0.1


@np.errstate(all="ignore")
def merge(
    base: Arrays, contributions: Mapping[str, Contribution], loss_of: Callable[[Arrays], float]
) -> Merged:
    """Updates go into the mean from the best to the worst, each unless it raises the loss by a tenth.

    One is judged by what it adds to the others: alone, an honest update from unusual data looks bad. If even
    their mean raises the loss of the base that much, all are left out.
    """
    steps = Steps(base, contributions)

    def loss(weights: Arrays) -> float:
        return float(np.nan_to_num(loss_of(weights), nan=np.inf))

    def mean_of(is_kept: Floats) -> Merged:
        return steps.average(steps.modest_samples * is_kept)

    alone = [loss(contributions[name].weights) for name in steps.names]
    first, *others = np.argsort(alone, kind="stable")
    is_kept, least = np.arange(len(alone)) == first, alone[first]
    for index in others:
        is_kept[index] = True
        found = loss(mean_of(is_kept).weights)
        is_kept[index] = _is_tolerable(found, least)
        least = min(least, found)
    if not _is_tolerable(least, loss(base)):
        return Merged(
            base, 0, dict.fromkeys(steps.names, -0.5), dict.fromkeys(steps.names, DropReason.HARMFUL)
        )
    merged = mean_of(is_kept)
    return merged._replace(dropped=dict.fromkeys(merged.dropped, DropReason.HARMFUL))


def _is_tolerable(loss: float, before: float) -> bool:
    return loss <= before + _TOLERANCE * abs(before)
