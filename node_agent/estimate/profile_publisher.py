"""Tells the zone what this node's services use. News goes out at once, and a change at most once an hour."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from fogorch.learning import profiling
from fogorch.learning.estimator.charts import LEVEL_0, MEMORY
from fogorch.learning.estimator.evidence import Samples
from fogorch.learning.estimator.summaries import DAY, FIRST_LOOK, HOUR, WEEK
from fogorch.learning.profiles import MAX_PROFILES, About, NodeProfiles, Profile
from fogorch.security.signing import Verified
from fogorch.spec.resources import AXES
from node_agent.estimate.profiles import Profiles
from node_agent.estimate.recent_usage import RecentUsage
from node_agent.store.records import RecordStore

_MAX_DEPARTED = 32
_GROWTH = 1.25
_SMALL_BYTES = 4 * float(LEVEL_0[MEMORY])


@dataclass(eq=False, repr=False)
class ProfilePublisher:
    _me: str
    _records: RecordStore
    _profiles: Profiles
    _recent: RecentUsage

    def __post_init__(self) -> None:
        self.running: dict[About, str] = {}
        """During an update a service has two versions here. The later speaks for it."""
        self._versions: set[str] = set()
        self._left_at: dict[About, int] = {}
        self._own: dict[About, Profile] = {}
        self._news: dict[About, Profile] = {}
        self._number = self._published_at = 0
        self._floors_until: dict[About, int] = {}

    def track(self, held: Iterable[Profile]) -> None:
        versions = {(names.about, names.version): None for names in held}
        kept = [pair for pair in self.running.items() if pair in versions]
        new = [(about, version) for about, version in versions if version not in self._versions]
        self.running = dict(islice((dict(list(versions)) | dict(kept) | dict(new)).items(), MAX_PROFILES))
        self._versions = {version for _, version in versions}

    def speaks_for(self, names: Profile) -> bool:
        return self.running.get(names.about) == names.version

    def raise_floor(self, names: Profile, axis: str, amount: float) -> bool:
        """It holds for a day. Returns whether it is news."""
        if not self.speaks_for(names):
            return False
        old = self._of_version(names)
        if is_news := amount > 1.1 * old.floor.get(axis, 0):
            self._news[names.about] = replace(old, floor={**old.floor, axis: amount})
            self.publish()
        if names.about in self._floors_until:
            self._floors_until[names.about] = self._recent.count + DAY
        return is_news

    def report_memory(self, names: Profile, memory_bytes: float) -> None:
        """Notes a size by which a node that took the service over would be misled. `publish` sends it.

        Samples take a quarter of an hour to count, and a node can be lost long before.
        """
        known = self._news.get(names.about) or self._own.get(names.about, names)
        known_bytes = known.peak.get("memory", 0) if known.version == names.version else 0
        if memory_bytes <= _GROWTH * known_bytes + _SMALL_BYTES or not self.speaks_for(names):
            return
        old, sample = self._of_version(names), np.where(np.arange(len(AXES)) == MEMORY, memory_bytes, np.nan)
        heard = profiling.from_samples(Samples(sample[None], self._recent.end + 1))
        if old.samples >= FIRST_LOOK:
            heard = profiling.inherited(heard, profiling.read(old))
        self._news[names.about] = profiling.written(heard, old)

    def review(self, replicas: Mapping[About, tuple[Profile, list[Samples]]], *, is_routine: bool) -> None:
        """The first profile of a version is news at any time. A change waits for a routine review."""
        is_rested = is_routine and self._recent.count - self._published_at >= HOUR
        for key, (names, samples) in replicas.items():
            own, age = self._own.get(key, names), max(len(each.series) for each in samples)
            is_first = own.samples < FIRST_LOOK or own.version != names.version
            if age < FIRST_LOOK or not (is_first or is_rested):
                continue
            old, heard = self._of_version(names), profiling.pooled(list(map(profiling.from_samples, samples)))
            if age < old.inherited_for:
                heard = profiling.inherited(heard, profiling.read(old))
            elif old.inherited_for:
                old, is_first = replace(old, inherited_for=0), True
            if heard.samples >= FIRST_LOOK and (is_first or profiling.differs(profiling.read(old), heard)):
                self._news[key] = profiling.written(heard, old)
        for key in [key for key, until in self._floors_until.items() if until <= self._recent.count]:
            # What a version used before it was killed and left is of no use to its successors.
            lapsed = self._news.get(key, self._own[key])
            self._news[key] = replace(lapsed, floor={}, samples=lapsed.samples if key in self.running else 0)
        departed = (key for key in self._own if key not in self.running)
        self._left_at = {key: self._left_at.get(key, self._recent.count) for key in departed}
        for key in (key for key, since in self._left_at.items() if self._recent.count - since >= WEEK):
            self._news[key] = replace(self._own[key], samples=0)
        self.publish()

    def publish(self) -> None:
        """Those of running services go first, and then the latest of the others."""
        if not self._news:
            return
        latest, self._news = self._news | {k: p for k, p in self._own.items() if k not in self._news}, {}
        kept = [profile for profile in latest.values() if profile.samples or profile.floor]
        departed = [profile for profile in kept if profile.about not in self.running][:_MAX_DEPARTED]
        profiles = [*(profile for profile in kept if profile.about in self.running), *departed]
        self._published_at = self._recent.count
        record = NodeProfiles(self._me, self._number + 1, tuple(profiles[:MAX_PROFILES]))
        self._records.add(self._records.sign(record))

    def on_profiles(self, old: Verified[NodeProfiles] | None, new: Verified[NodeProfiles]) -> None:
        if new.record.node == self._me:
            self._own, self._number = {p.about: p for p in new.record.profiles}, new.record.number
            floored, until = (key for key, p in self._own.items() if p.floor), self._recent.count + DAY
            self._floors_until = {key: self._floors_until.get(key, until) for key in floored}

    def _of_version(self, names: Profile) -> Profile:
        """What is published, or else what a new run inherits from the one before.

        An inheritance that is passed on lasts only a day, or frequent updates would keep one peak for ever.
        """
        if (
            old := self._news.get(names.about) or self._own.get(names.about)
        ) and old.version == names.version:
            return old
        earlier = profiling.written(self._profiles.past_of(names).hearsay, names)
        return replace(
            earlier, inherited_for=min(DAY, earlier.samples) if old and old.inherited_for else earlier.samples
        )
