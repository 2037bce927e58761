"""Merges models by the median of each weight."""

import numpy as np


def aggregate(base, contributions):
    return {name: np.median([each.weights[name] for each in contributions.values()], axis=0) for name in base}
