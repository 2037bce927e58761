"""Makes profiles from samples, and one profile from many, while some of those who sent them lie.

A node merges the profiles of its zone's nodes, and the controller those of the zones. Each is one voice.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median_low

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator import cycles
from fogorch.learning.estimator.charts import IS_AMOUNT, LEVEL_0
from fogorch.learning.estimator.evidence import NO_HEARSAY, Hearsay, Samples
from fogorch.learning.estimator.summaries import DAY, WEEK, Indices, Stat
from fogorch.learning.profiles import LARGEST, MAX_PROFILES, Profile
from fogorch.spec.resources import AXES

NODE_VOICE, ZONE_VOICE = 2, 4
"""The most services that one sender counts for, however many it claims."""

SURE_FROM = WEEK - DAY // 2
"""A week of samples, but for the gaps that restarts leave."""

_MEAN, _SPREAD, _PEAK, _COUNT = range(4)
_FULL = 254
_OUTLIER = 4
_CHANGE = 1.25


def from_samples(samples: Samples) -> Hearsay:
    heard = Hearsay(samples.summary[:, Stat.MEAN :], cycles.hours_of_day(samples.week))
    return heard._replace(services=min(1, heard.samples / DAY))


def written(heard: Hearsay, names: Profile) -> Profile:
    """`names` with those figures, rounded to two digits."""
    stats = np.minimum(heard.stats, LARGEST).tolist()
    known = [axis for axis, row in enumerate(stats) if row[_COUNT] > 0]
    mean, spread, peak = ({AXES[a]: float(f"{stats[a][stat]:.2g}") for a in known} for stat in range(_COUNT))
    # Finer figures than a quarter of level 0 make no difference.
    shaped = [a for a in known if stats[a][_PEAK] > LEVEL_0[a] / 4 and np.isfinite(heard.hours[a]).any()]
    shares = {AXES[a]: np.minimum(1, heard.hours[a] / peak[AXES[a]]) for a in shaped}
    hours = {
        axis: np.fmax(0, 1 + np.rint(_FULL * day)).astype(np.uint8).tobytes() for axis, day in shares.items()
    }
    services = round(heard.services, 2)
    return replace(
        names, samples=heard.samples, mean=mean, spread=spread, peak=peak, hours=hours, services=services
    )


def read(profile: Profile) -> Hearsay:
    parts, count = (profile.mean, profile.spread, profile.peak), min(profile.samples, WEEK) or np.nan
    stats = np.array([[*(part.get(axis, np.nan) for part in parts), count] for axis in AXES])
    stats[np.isnan(stats).any(axis=1)] = np.nan
    hours = NO_HEARSAY.hours.copy()
    for axis, name in enumerate(AXES):
        if name in profile.hours:
            levels = np.frombuffer(profile.hours[name], np.uint8)
            hours[axis] = np.where(levels, (levels - 1.0) / _FULL * stats[axis, _PEAK], np.nan)
    return Hearsay(stats, hours, profile.services or min(1, profile.samples / DAY))


def pooled(parts: Sequence[Hearsay]) -> Hearsay:
    """As if they were all one service, which is each of them for a part of the time."""
    if len(parts) < 2:
        return parts[0] if parts else NO_HEARSAY
    stats, hours = np.array([part.stats for part in parts]), np.array([part.hours for part in parts])
    weights = np.array([max(part.services, 1 / DAY) for part in parts])[:, None, None]
    mean = _mean(stats[..., [_MEAN]], weights)
    spread = np.sqrt(_mean(stats[..., [_SPREAD]] ** 2 + (stats[..., [_MEAN]] - mean) ** 2, weights))
    found = np.hstack([mean, spread, np.fmax.reduce(stats[..., _PEAK:])])
    return Hearsay(found, _mean(hours, weights), sum(part.services for part in parts))


def screened(voices: Sequence[Hearsay], most_services: float) -> Hearsay:
    """Pools them so that liars who are no majority can lower no figure below what an honest voice says.

    Each figure is first raised to the median, and of two voices to the higher. A longer history than the
    median's is not believed, nor a figure far above nearly all others.
    """
    voices = [voice._replace(services=min(voice.services, most_services)) for voice in voices]
    if len(voices) < 2:
        return pooled(voices)
    stats, hours = _held_in([voice.stats for voice in voices]), _held_in([voice.hours for voice in voices])
    claimed = np.sort([voice.stats[:, _COUNT] for voice in voices], axis=0)
    stats[..., _COUNT] = np.minimum(stats[..., _COUNT], _ranked(claimed, lambda n: (n - 1) // 2))
    usual = median_low(voice.services for voice in voices)
    return pooled(list(map(Hearsay, stats, hours, (min(voice.services, 2 * usual) for voice in voices))))


def of_replicas(voices: Sequence[Hearsay]) -> Hearsay:
    """As `screened`, with the highest amounts: nobody knows which replica's part the next one plays."""
    if len(voices) < 2:
        return screened(voices, NODE_VOICE)
    found, stats = screened(voices, NODE_VOICE), np.fmax.reduce([voice.stats for voice in voices])
    found.stats[IS_AMOUNT, :_COUNT] = stats[IS_AMOUNT, :_COUNT]
    claimed = np.sort([voice.stats[:, _COUNT] for voice in voices], axis=0)
    found.stats[:, _COUNT] = _ranked(claimed, lambda n: n // 2)  # One old replica speaks for a new one.
    found.hours[IS_AMOUNT] = np.fmax.reduce([voice.hours for voice in voices])[IS_AMOUNT]
    return found


def capped(heard: Hearsay, ceiling: Floats) -> Hearsay:
    stats = heard.stats.copy()
    stats[:, :_COUNT] = np.minimum(stats[:, :_COUNT], ceiling[:, None])
    return Hearsay(stats, np.minimum(heard.hours, ceiling[:, None]), heard.services)


def inherited(fresh: Hearsay, earlier: Hearsay) -> Hearsay:
    """A run that is younger than the one before it has yet to meet that one's peaks."""
    return pooled([fresh, earlier])._replace(
        hours=np.fmax(fresh.hours, earlier.hours), services=min(1, max(fresh.services, earlier.services))
    )


def by_identity(profiles: Iterable[Profile]) -> dict[str, list[Profile]]:
    """Leaves out those that have been killed lately. They may owe their figures to one bad version."""
    found: dict[str, list[Profile]] = {}
    for profile in profiles:
        if profile.identity and profile.samples and "memory" not in profile.floor:
            found.setdefault(profile.identity, []).append(profile)
    return found


def shared(senders: Iterable[Mapping[str, Hearsay]], most_services: float) -> tuple[Profile, ...]:
    """What leaves a zone or the controller: a profile for each identity, which names no stack.

    If there are too many, those of several senders go first, and then the senders take turns.
    """
    voices: dict[str, list[Hearsay]] = {}
    turns: dict[str, int] = {}
    for heard in senders:
        for turn, identity in enumerate(sorted(heard, key=lambda each: (-heard[each].services, each))):
            voices.setdefault(identity, []).append(heard[identity])
            turns[identity] = min(turn, turns.get(identity, turn))
    chosen = sorted(voices, key=lambda each: (-len(voices[each]), turns[each], each))[:MAX_PROFILES]
    return tuple(
        written(screened(voices[each], most_services), Profile("", "", "", identity=each))
        for each in sorted(chosen)
    )


def of_sender(profiles: Iterable[Profile]) -> dict[str, Hearsay]:
    return {identity: pooled(list(map(read, each))) for identity, each in by_identity(profiles).items()}


def of_fleet(zones: Iterable[Sequence[Profile]], before: Sequence[Profile]) -> tuple[Profile, ...] | None:
    """Merges what zones have shared. Returns None if that says nothing new."""
    merged = shared(map(of_sender, zones), ZONE_VOICE)
    is_same = [p.identity for p in merged] == [p.identity for p in before]
    return None if is_same and not any(map(differs, map(read, before), map(read, merged))) else merged


def differs(old: Hearsay, new: Hearsay) -> bool:
    """By enough to be worth a message."""
    if new.samples >= 4 * old.samples or any(old.samples < mark <= new.samples for mark in (DAY, SURE_FROM)):
        return True
    before, after = (np.fmax(0, each.stats[:, :_COUNT]) + LEVEL_0[:, None] for each in (old, new))
    changes = np.abs(np.log([*(after / before).ravel(), ((new.services + 1) / (old.services + 1)) ** 0.5]))
    return bool((changes > np.log(_CHANGE)).any())


def _mean(values: Floats, weights: Floats) -> Floats:
    is_known = np.isfinite(values)
    totals = (weights * is_known).sum(axis=0)
    return np.asarray(
        (weights * np.where(is_known, values, 0)).sum(axis=0) / np.where(totals, totals, np.nan)
    )


def _held_in(values: Sequence[Floats]) -> Floats:
    """Between the median, and some times the highest that is left without the top twentieth."""
    ordered = np.sort(values, axis=0)
    median = _ranked(ordered, lambda n: n // 2)
    nearly_highest = _ranked(ordered, lambda n: np.maximum(n // 2, n - 2 - n // 20))
    return np.asarray(np.clip(values, median, _OUTLIER * nearly_highest))


def _ranked(ordered: Floats, rank_among: Callable[[Indices], Indices]) -> Floats:
    """Down the first axis, where NaN is last and does not count."""
    ranks = np.maximum(0, rank_among(np.isfinite(ordered).sum(axis=0)))
    return np.asarray(np.take_along_axis(ordered, ranks[None], axis=0)[0])
