"""What a provider has said about a service: its radar chart, its reservations and its limits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.stack import MAX_LEVEL, Service
from fogorch.spec.usage import to_resources, to_usage

LEVEL_0 = np.array([1 / 128, 16 * 2**20, 64 * 2**20, 8000, 8000])
STEP = 4
DEFAULT_LEVEL = 1
_BEYOND_THE_CHART = 1.1
CPU, MEMORY = AXES.index("cpu"), AXES.index("memory")
IS_AMOUNT = np.array([axis in ("memory", "disk") for axis in AXES])
"""Too little of these ends a program. Too little of the others only slows it down."""


class Chart(NamedTuple):
    """Each has the axes as its last dimension. A level that was left out is NaN, and no limit is infinite."""

    levels: Floats
    declared: Floats
    limits: Floats

    @classmethod
    def of(cls, service: Service) -> Chart:
        """On an axis with neither a level nor a reservation, a limit stands for the level."""
        chart = cls.as_written(service)
        is_only_limited = np.isnan(chart.levels) & (chart.declared == 0) & np.isfinite(chart.limits)
        by_limit = np.log(np.maximum(1, chart.limits / LEVEL_0)) / np.log(STEP)
        return chart._replace(levels=np.where(is_only_limited, by_limit, chart.levels))

    @classmethod
    def as_written(cls, service: Service) -> Chart:
        limits = amounts_of(service.limits)
        levels = np.array([service.radar.get(axis, np.nan) for axis in AXES], float)
        return cls(levels, amounts_of(service.reservations), np.where(limits > 0, limits, np.inf))

    @classmethod
    def of_levels(cls, levels: Floats) -> Chart:
        return cls(levels, np.zeros_like(levels), np.full_like(levels, np.inf))

    @property
    def asked(self) -> Floats:
        """What the provider asked for. A declared reservation replaces the guess for a missing level."""
        guess = LEVEL_0 * STEP ** np.where(np.isnan(self.levels), DEFAULT_LEVEL, self.levels)
        guess = np.where(np.isnan(self.levels) & (self.declared > 0), 0, guess)
        return np.maximum(self.declared, np.minimum(guess, self.limits))

    @property
    def utmost(self) -> Floats:
        """The most that it may mean. The chart ends at its top level, which so stands for that or more."""
        return np.minimum(self.asked * np.where(self.levels >= MAX_LEVEL, _BEYOND_THE_CHART, 1), self.limits)


def level_of(amounts: Floats) -> Floats:
    """The level that stands for each amount, as far as the chart reaches."""
    return np.asarray(np.log(np.clip(amounts / LEVEL_0, 1, STEP**MAX_LEVEL)) / np.log(STEP))


def amounts_of(resources: Resources) -> Floats:
    return np.array(list(to_usage(resources).values()), float)


def resources_of(amounts: Floats) -> Resources:
    return to_resources(dict(zip(AXES, amounts.tolist(), strict=True)))
