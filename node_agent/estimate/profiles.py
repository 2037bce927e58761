"""What the zone knows of each service from its replicas and earlier runs, and this node's part in that.

A profile outlives its task and its node, so a replacement is placed by what the service really used.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median, median_high

import numpy as np

from fogorch.codec import wire
from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import LEVEL_0
from fogorch.learning.estimator.summaries import DAY, HOUR, Stat
from fogorch.learning.profiles import MAX_PROFILES, NodeProfiles, Profile
from fogorch.records.members import Liveness
from fogorch.security.signing import Verified
from fogorch.spec.resources import AXES
from fogorch.spec.stack import Service
from fogorch.spec.usage import Usage
from node_agent.estimate.recent_usage import RecentUsage
from node_agent.signals import Signal
from node_agent.store.records import RecordStore
from node_agent.store.zone_tasks import ZoneTasks

About = tuple[str, str, str]

_LEAST_SAMPLES = 3
_MAX_DEPARTED = 32
_CHANGE = 1.25


def about(stack: str, service: Service) -> About:
    """Another tag or environment is still the same service. Another command, chart or limit is not."""
    repository, _, name = service.image.partition("@")[0].rpartition("/")
    image = f"{repository}/{name.partition(':')[0]}"
    identifying = Service(
        service.name, image, service.command, service.entrypoint, limits=service.limits, radar=service.radar
    )
    return stack, service.name, wire.digest(identifying)


def profile_of(key: About, summary: Floats) -> Profile:
    def usage(stat: Stat) -> Usage:
        return {
            axis: float(f"{x:.2g}") for axis, x in zip(AXES, summary[:, stat], strict=True) if np.isfinite(x)
        }

    samples = int(np.nan_to_num(summary[:, Stat.COUNT]).max())
    return Profile(*key, samples, usage(Stat.MEAN), usage(Stat.SPREAD), usage(Stat.PEAK))


def stats_of(profile: Profile) -> Floats:
    """As the last columns of a summary."""
    parts = (profile.mean, profile.spread, profile.peak)
    stats = np.array([[*(part.get(axis, np.nan) for part in parts), profile.samples] for axis in AXES])
    return np.where(np.isfinite(stats).all(axis=1, keepdims=True), stats, np.nan)


def merged(profiles: Sequence[Profile]) -> Profile:
    """Medians, so that no single node decides. One kill is warning enough, so the highest floor stands."""

    def each(parts: list[Usage], choose: Callable[[list[float]], float]) -> Usage:
        found = {axis: [part[axis] for part in parts if axis in part] for axis in AXES}
        return {axis: choose(amounts) for axis, amounts in found.items() if amounts}

    return Profile(
        *profiles[0].about,
        median_high(profile.samples for profile in profiles),
        each([profile.mean for profile in profiles], median),
        each([profile.spread for profile in profiles], median),
        each([profile.peak for profile in profiles], median_high),
        each([profile.floor for profile in profiles], max),
    )


@dataclass(eq=False, repr=False)
class Profiles:
    """This node publishes news at once, and a change of a quarter or more at most once an hour."""

    _me: str
    _records: RecordStore
    _zone_tasks: ZoneTasks
    _recent: RecentUsage

    def __post_init__(self) -> None:
        self.changed: Signal[[About]] = Signal()
        self._known: dict[About, dict[str, Profile]] = {}
        self._own: dict[About, Profile] = {}
        self._number = 0
        self._published_at = 0
        self._floors_until: dict[About, int] = {}
        self._gone_since: dict[str, int] = {}
        self._long_gone: set[str] = set()

    def __len__(self) -> int:
        """How many services the zone has seen."""
        return len(self._known)

    def of(self, key: About) -> Profile:
        """Nodes that run the stack now speak before those that once did, but every floor counts for a day."""
        known, hosts = self._known.get(key, {}), self._zone_tasks.of(key[0])
        measured = {node: profile for node, profile in known.items() if profile.samples}
        chosen = [profile for node, profile in measured.items() if node in hosts] or list(measured.values())
        standing = [profile for node, profile in known.items() if node not in self._long_gone]
        floor = merged(standing).floor if standing else {}
        return replace(merged(chosen) if chosen else Profile(*key), floor=floor)

    def raise_floor(self, key: About, axis: str, amount: float) -> bool:
        """It holds for a day. Returns whether it is news."""
        self._floors_until[key] = self._recent.count + DAY
        old = self._own.get(key, Profile(*key))
        if is_news := amount > 1.1 * old.floor.get(axis, 0):
            raised = replace(old, floor={**old.floor, axis: amount})
            self._publish([raised, *(profile for profile in self._own.values() if profile is not old)])
        return is_news

    def review(self, fresh: Iterable[Profile]) -> None:
        now, own = self._recent.count, self._own
        self._long_gone = {node for node, since in self._gone_since.items() if now - since >= DAY}
        lapsed = [key for key, until in self._floors_until.items() if until <= now]
        for key in lapsed:
            del self._floors_until[key]
        running = {profile.about: profile for profile in fresh if profile.samples >= _LEAST_SAMPLES}
        is_rested = now - self._published_at >= HOUR
        is_due = (
            key not in own or not own[key].samples or (is_rested and _differs(own[key], profile))
            for key, profile in list(running.items())[:MAX_PROFILES]
        )
        if lapsed or any(is_due):
            departed = [profile for key, profile in own.items() if key not in running][:_MAX_DEPARTED]
            floors = {key: own[key].floor for key in self._floors_until if key in own}
            self._publish([replace(p, floor=floors.get(p.about, {})) for p in (*running.values(), *departed)])

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        """A node that is gone cannot take back the floors that it raised."""
        if state is Liveness.LOST:
            self._gone_since[node] = self._recent.count
        else:
            self._gone_since.pop(node, None)

    def _publish(self, profiles: list[Profile]) -> None:
        self._published_at = self._recent.count
        self._records.add(
            self._records.sign(NodeProfiles(self._me, self._number + 1, tuple(profiles[:MAX_PROFILES])))
        )

    def on_profiles(self, old: Verified[NodeProfiles] | None, new: Verified[NodeProfiles]) -> None:
        node, profiles = new.record.node, {profile.about: profile for profile in new.record.profiles}
        before = {profile.about: profile for profile in old.record.profiles} if old else {}
        if node == self._me:
            self._own, self._number = profiles, new.record.number
            floored = (key for key, profile in profiles.items() if profile.floor)
            self._floors_until = {
                key: self._floors_until.get(key, self._recent.count + DAY) for key in floored
            }
        for key in before | profiles:
            known = self._known.setdefault(key, {})
            if key in profiles:
                known[node] = profiles[key]
            elif known.pop(node) and not known:
                del self._known[key]
            if before.get(key) != profiles.get(key):
                self.changed.emit(key)


def _differs(old: Profile, new: Profile) -> bool:
    before, after = (np.nan_to_num(stats_of(profile)[:, :-1]) + LEVEL_0[:, None] for profile in (old, new))
    return new.samples >= 4 * old.samples or bool((np.abs(np.log(after / before)) > np.log(_CHANGE)).any())
