"""From what is known of a service, by way of the network's quantiles, to what is set aside for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fogorch.learning.arrays import Arrays, Floats, Mask
from fogorch.learning.estimator import cycles
from fogorch.learning.estimator.charts import IS_AMOUNT, LEVEL_0, Chart
from fogorch.learning.estimator.evidence import Evidence, Samples
from fogorch.learning.estimator.network import LATER, QUANTILES, SOON, predict
from fogorch.learning.estimator.quantiles import CHANCES, index_of, mixture, quantiles_of
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.summaries import DAY, FIRST_LOOK, Stat, with_profile

_BEYOND_PEAK = np.where(IS_AMOUNT, 1.15, 1.05)
_MOST_DISAGREEMENT = 16
_TRUSTED, _BUSY = index_of(0.85), index_of(0.92)
_BELIEVED_BYTES, _BELIEVED_SHARE = 2 * 2**30, 0.4
"""Until a day has been seen, this much of a chart is kept free for the hours that have not."""
_DOUBT = np.where(IS_AMOUNT, 0.2, 1)
"""Amounts need less of it, since they are held to their charts for a day."""
_MISSES = np.where(IS_AMOUNT, 1, 7.5)
"""The most that a reservation may be exceeded, in multiples of the risk."""
_PRICE = np.where(IS_AMOUNT, 0.03, 0.0006)
"""Divided by the risk, the share of a node worth paying for a reservation that is never exceeded."""


@dataclass(frozen=True, slots=True, eq=False)
class Forecast:
    """For one service, by axis. A sum is for services that are taken to peak together, such as replicas."""

    reserved: Floats
    """What to set aside for the next hour."""
    firm: Floats
    """What counts in full against its node: what it has declared or is sure to use, or at first its chart."""
    quantiles: Floats
    """Of its use over the next week."""
    hours: Floats
    """Its use on each day and hour of the week. Either dimension is 1 if it makes no difference."""

    def __add__(self, other: Forecast) -> Forecast:
        return Forecast(
            self.reserved + other.reserved,
            self.firm + other.firm,
            self.quantiles + other.quantiles,
            self.hours + other.hours,
        )


def exactly(amounts: Floats) -> Forecast:
    return Forecast(amounts, amounts, amounts[:, None].repeat(len(QUANTILES), axis=1), amounts[:, None, None])


def as_seen(samples: Samples, least: Floats) -> Forecast:
    """For a load that has no chart: next week will be like the last."""
    quantiles = np.maximum(quantiles_of(samples.series), least[:, None])
    return Forecast(least, least, quantiles, np.maximum(samples.seen_week, least[:, None, None]))


@dataclass(frozen=True, eq=False)
class Forecaster:
    """For one node. `trust` is how much the `learned` weights count, against the first ones, on a chart."""

    starting: StartingModel
    capacity: Floats
    risk: float
    learned: Arrays | None = None
    trust: float = 1

    def forecast(self, cases: Sequence[Evidence]) -> list[Forecast]:
        """Many at once take little longer than one."""
        chart = Chart(*map(np.array, zip(*(case.chart for case in cases), strict=True)))
        floor = np.array([case.floor for case in cases])
        own, past = np.array([c.own.summary for c in cases]), np.array([c.past.stats for c in cases])
        itself = with_profile(own, past)
        like_peers = _like_peers(itself, np.array([case.peers.stats for case in cases]))
        least = self._least(itself, chart, floor)
        predicted, by_peers, by_chart = self._predict([itself, like_peers], chart, least)
        if self.risk == 0:
            is_seen = np.isfinite(itself[..., Stat.PEAK])
            return list(map(exactly, np.where(is_seen, predicted.max(axis=(-1, -2)), least)))

        # By the rule of succession: the chance that it is like its peers, and that it is like none yet seen.
        peers = np.array([[case.peers.services] for case in cases]) * np.isfinite(like_peers[..., Stat.MEAN])
        samples, support = np.fmax(0, itself[..., Stat.COUNT]), self.starting.support_for(chart)
        kinship, doubt = (
            x / (1 + samples / DAY) for x in (peers / (peers + 1), _DOUBT / (support + peers + 2))
        )
        seen = np.minimum([quantiles_of(case.own.series) for case in cases], chart.limits[..., None])
        later = np.maximum(_mixed(predicted, by_peers, kinship, chart, doubt), seen)

        is_unproven = _is_unproven(itself) & (_is_unproven(like_peers) | (peers == 0))
        at_first = _mixed(by_chart, by_chart, 0 * kinship, chart, _DOUBT / (support + 2))
        later, kinship = np.maximum(later, at_first * is_unproven[..., None]), kinship * ~is_unproven
        reserved = np.maximum(self._reservation(predicted), self._reservation(by_chart) * is_unproven)
        reserved = np.maximum(reserved, _recent_rates(itself, chart))

        # The published traces ask for ten times what they use, but a container's chart may well be true.
        # So work that has not been measured comes in no faster than charts allow, as in TCP's slow start.
        mean, untried = later @ CHANCES, _share_untried(cases, own, kinship)
        firm = np.maximum(
            np.maximum(least, mean * ~IS_AMOUNT), untried * np.minimum(chart.asked, self.capacity / 2)
        )
        believed = np.maximum(_BELIEVED_SHARE * chart.asked, np.minimum(chart.asked, _BELIEVED_BYTES))
        busy = np.fmax(np.maximum(later[..., _BUSY], believed * is_unproven), itself[..., Stat.MEAN])
        hours = map(_hours, cases, np.where(IS_AMOUNT, busy, mean), kinship)
        return list(map(Forecast, reserved, firm, later, hours))

    def reservations(self, summaries: Floats, chart: Chart) -> Floats:
        """As in a forecast, for many moments of one service that has only its own past to go by."""
        predicted, by_chart = self._predict([summaries], chart, self._least(summaries, chart, 0))
        at_first = self._reservation(by_chart) * _is_unproven(summaries)
        return np.maximum(np.maximum(self._reservation(predicted), at_first), _recent_rates(summaries, chart))

    def _predict(self, known: list[Floats], chart: Chart, least: Floats) -> Floats:
        """From each of the summaries in `known`, and last from the chart alone."""
        summaries = np.stack([*known, np.full_like(known[0], np.nan)])
        predicted = predict(self.learned or self.starting.weights, summaries, chart)
        if self.learned and self.trust < 1:
            prior = predict(self.starting.weights, summaries[-1], chart) + 1e-9
            ratio = np.clip(predicted[-1] / prior, 1 / _MOST_DISAGREEMENT, _MOST_DISAGREEMENT)
            is_known = np.isfinite(summaries[..., Stat.COUNT])[..., None, None]
            predicted = np.where(is_known, predicted, prior * ratio**self.trust)
        capped = np.minimum(predicted, self._ceiling(predicted, summaries, chart)[..., None, None])
        return np.maximum(capped, least[..., None, None])

    def _least(self, summaries: Floats, chart: Chart, floor: Floats | float) -> Floats:
        """Whatever the network says, nothing is below a floor, a declared reservation or what is in use."""
        least = np.fmax(floor, np.where(IS_AMOUNT, summaries[..., Stat.LAST], 0))
        least = np.maximum(least, np.minimum(chart.asked, LEVEL_0 / 4))
        return np.asarray(
            np.maximum(chart.declared if self.risk else chart.asked, np.minimum(least, chart.limits))
        )

    def _ceiling(self, predicted: Floats, summaries: Floats, chart: Chart) -> Floats:
        """The highest quantiles rest on few examples. Far above what was asked or seen, they are noise."""
        asked, seen = chart.utmost, np.fmax(summaries[..., Stat.PEAK], summaries[..., Stat.DAY_PEAK])
        trusted = np.where(summaries[..., Stat.COUNT] >= DAY / 2, 0, predicted[..., LATER, _TRUSTED])
        ceiling = np.fmax(np.fmax(asked, _BEYOND_PEAK * seen), trusted)
        ceiling = np.where(np.isnan(seen) & (chart.declared > 0), asked, ceiling)
        # Work that takes all the CPU it gets on a large node must still find room on a small one.
        modest = np.minimum(ceiling, np.maximum(asked, self.capacity / 2))
        is_measured = np.isfinite(summaries[..., Stat.HOUR_MEAN])
        return np.minimum(np.where(is_measured | IS_AMOUNT, ceiling, modest), chart.limits)

    def _reservation(self, predicted: Floats) -> Floats:
        """Each quantile costs its amount, and a price for how often it would be exceeded.

        So a small service gets a high one, since that is cheap, and none gets one that is exceeded more often
        than the risk allows.
        """
        soon = predicted[..., SOON, :]
        if self.risk == 0:
            return soon[..., -1]
        costs = soon + (_PRICE / self.risk * self.capacity)[:, None] * (1 - QUANTILES)
        is_allowed = np.minimum(1 - self.risk * _MISSES[:, None] - 1e-9, QUANTILES[-1]) <= QUANTILES
        chosen = np.where(is_allowed, costs, np.inf).argmin(axis=-1, keepdims=True)
        return np.take_along_axis(soon, chosen, axis=-1)[..., 0]


def _like_peers(summaries: Floats, peers: Floats) -> Floats:
    """The service as it is now, with its peers' week for its own."""
    found = np.concatenate([summaries[..., : Stat.MEAN], peers], axis=-1)
    found[..., Stat.PEAK] = np.maximum(found[..., Stat.PEAK], np.fmax(0, summaries[..., Stat.PEAK]))
    return found


def _share_untried(cases: Sequence[Evidence], own: Floats, kinship: Floats) -> Floats:
    """How much of its chart counts until this node has measured it. Others' word lowers that."""
    past = np.array([[np.inf if case.is_past_first_hand else case.past.services] for case in cases])
    past = np.where(np.array([case.past.stats[:, -1] for case in cases]) >= FIRST_LOOK, past, 0)
    return np.asarray(np.minimum(1 - kinship, 1 / (1 + past)) * ~(own[..., Stat.COUNT] >= FIRST_LOOK))


def _recent_rates(summaries: Floats, chart: Chart) -> Floats:
    """The network can be a little low, and a steady service would then exceed its estimate all the time."""
    return np.asarray(np.minimum(np.fmax(0, summaries[..., Stat.HOUR_MEAN]), chart.limits) * ~IS_AMOUNT)


def _is_unproven(summaries: Floats) -> Mask:
    """Hours of quiet prove nothing about the night. Until a day has been seen, amounts go by the chart."""
    return np.asarray(IS_AMOUNT & ~(summaries[..., Stat.COUNT] >= DAY))


def _mixed(alone: Floats, by_peers: Floats, kinship: Floats, chart: Chart, doubt: Floats) -> Floats:
    """Over the next week. With the chance `doubt`, the service uses all that it asked for, all the time."""
    alone, by_peers = alone[..., LATER, :], by_peers[..., LATER, :]
    as_asked = np.maximum(alone, chart.utmost[..., None])
    mixed = mixture([alone, by_peers, as_asked], [(1 - kinship) * (1 - doubt), kinship * (1 - doubt), doubt])
    # Rounding must not make a declared reservation vary.
    return np.clip(mixed, np.minimum(alone, by_peers)[..., :1], np.maximum(as_asked, by_peers)[..., -1:])


def _hours(case: Evidence, unseen: Floats, kinship: Floats) -> Floats:
    """Peers can raise what is assumed of an hour at once, and lower it as far as they are believed."""
    own, past, peers, unseen = case.own, case.past, case.peers.hours, unseen[:, None]
    if np.isfinite(peers).any():
        unseen = np.where(
            peers < unseen, unseen + kinship[:, None] * (peers - unseen), np.fmax(peers, unseen)
        )
    if len(own.series):
        knows_more = past.stats[:, -1:] > len(own.series)
        hours = cycles.expected_week(own.week, own.end, np.where(knows_more, past.hours, np.nan), unseen)
    elif np.isfinite(past.hours).any():
        hours = np.where(np.isnan(past.hours), unseen, past.hours)[:, None]
    else:
        hours = unseen[:, None]
    return np.clip(hours, case.chart.declared[:, None, None], case.chart.limits[:, None, None])
