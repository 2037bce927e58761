"""What the zone and the fleet know of each service, from its replicas, its earlier runs and its peers.

A profile outlives its task and its node, so a replacement is placed by what the service really used. Peers
are all services of one identity. The zone's profiles come by gossip, and the fleet's with the global model.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from fogorch.learning import profiling
from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.evidence import NO_HEARSAY, Hearsay
from fogorch.learning.estimator.summaries import DAY
from fogorch.learning.messages import Release
from fogorch.learning.profiles import About, NodeProfiles, Profile
from fogorch.records.estimates import Source
from fogorch.records.members import Liveness
from fogorch.security.signing import Verified
from fogorch.spec.resources import AXES
from node_agent.estimate.recent_usage import RecentUsage
from node_agent.settings import Scope
from node_agent.signals import Signal
from node_agent.store.zone_tasks import ZoneTasks

K = TypeVar("K")
V = TypeVar("V")


class Heard(NamedTuple):
    hearsay: Hearsay = NO_HEARSAY
    source: Source = Source.CHART
    is_first_hand: bool = False
    """Whether this node is among those that have measured it."""


@dataclass(eq=False, repr=False)
class Profiles:
    _me: str
    _scope: Scope
    _zone_tasks: ZoneTasks
    _recent: RecentUsage

    def __post_init__(self) -> None:
        self.changed: Signal[[Profile]] = Signal()
        """Told a profile that has come, changed or gone."""
        self._by_service: dict[About, dict[str, Profile]] = {}
        self._by_identity: dict[str, dict[str, list[Profile]]] = {}
        self._of_fleet: dict[str, Profile] = {}
        self._peers: dict[str, Heard] = {}
        self._has_hosted: dict[About, set[str]] = {}
        self._gone_since: dict[str, int] = {}

    @property
    def services(self) -> float:
        """How many the zone has seen, or the fleet if those are more."""
        return max(len(self._by_service), sum(profile.services for profile in self._of_fleet.values()))

    def knows(self, names: Profile) -> bool:
        return names.about in self._by_service

    def past_of(self, names: Profile) -> Heard:
        """Nodes that run the stack speak before those that once did. One never seen to run it is only a peer.

        A version that was killed speaks for no other.
        """
        if not (known := self._by_service.get(names.about)):
            return Heard()
        hosts, former = self._note_hosts(names)
        known = {node: profile for node, profile in known.items() if node in former}
        killed = {p.version for p in known.values() if p.floor.get("memory")} - {names.version, ""}
        usable = {node: p for node, p in known.items() if p.samples and p.version not in killed}
        chosen = {node: profile for node, profile in usable.items() if node in hosts} or usable
        voices = [profiling.read(profile) for _, profile in sorted(chosen.items())]
        return Heard(profiling.of_replicas(voices), self._source_of(chosen), self._me in chosen)

    def floor_of(self, names: Profile) -> Floats:
        """One kill is warning enough, so the highest stands. A node that is gone cannot take its own back."""
        floors = [
            [profile.floor.get(axis, 0) for axis in AXES]
            for node, profile in self._by_service.get(names.about, {}).items()
            if profile.floor
            and profile.version in (names.version, "")
            and node in self._note_hosts(names)[1]
            and self._recent.count - self._gone_since.get(node, self._recent.count) < DAY
        ]
        return np.array(floors).max(axis=0) if floors else np.zeros(len(AXES))

    def peers_of(self, identity: str) -> Heard:
        """The fleet's profile, if it rests on more services than the zone's."""
        if identity not in self._peers and (identity in self._by_identity or identity in self._of_fleet):
            heard = self._in_zone(identity)
            if (wider := self._of_fleet.get(identity)) and wider.services > heard.hearsay.services:
                heard = Heard(profiling.read(wider), Source.FLEET)
            self._peers[identity] = heard
        return self._peers.get(identity, Heard())

    def to_share(self) -> tuple[Profile, ...]:
        """What the zone tells the controller."""
        by_node: dict[str, list[Profile]] = {}
        for nodes in self._by_identity.values():
            for node, profiles in nodes.items():
                by_node.setdefault(node, []).extend(profiles)
        return profiling.shared(
            (profiling.of_sender(by_node[n]) for n in sorted(by_node)), profiling.NODE_VOICE
        )

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if state is Liveness.LOST:
            self._gone_since[node] = self._recent.count
        else:
            self._gone_since.pop(node, None)

    def on_profiles(self, old: Verified[NodeProfiles] | None, new: Verified[NodeProfiles]) -> None:
        node = new.record.node
        before, now = ({p.about: p for p in each.record.profiles} if each else {} for each in (old, new))
        changed = [
            p
            for one, other in ((before, now), (now, before))
            for key, p in one.items()
            if other.get(key) != p
        ]
        heeds = self._scope is not Scope.NONE and (self._scope is not Scope.NODE or node == self._me)
        peers = profiling.by_identity(now.values()) if heeds else {}
        for profile in changed:
            _set(self._by_service, profile.about, node, now.get(profile.about))
            _set(self._by_identity, profile.identity, node, peers.get(profile.identity))
            self._note_hosts(profile)
            if profile.about not in self._by_service:
                del self._has_hosted[profile.about]
        self._tell(changed)

    def on_release(self, old: Verified[Release] | None, new: Verified[Release]) -> None:
        before, self._of_fleet = (
            self._of_fleet,
            {profile.identity: profile for profile in new.record.profiles},
        )
        self._tell(
            p for key, p in (before | self._of_fleet).items() if before.get(key) != self._of_fleet.get(key)
        )

    def _note_hosts(self, names: Profile) -> tuple[Collection[str], set[str]]:
        """Returns the nodes that run the stack, and all that have."""
        hosts, former = self._zone_tasks.of(names.stack), self._has_hosted.setdefault(names.about, {self._me})
        former.update(hosts)
        return hosts, former

    def _tell(self, changed: Iterable[Profile]) -> None:
        for profile in changed:
            self._peers.pop(profile.identity, None)
            self.changed.emit(profile)

    def _in_zone(self, identity: str) -> Heard:
        by_node = self._by_identity.get(identity, {})
        voices = [profiling.pooled(list(map(profiling.read, by_node[node]))) for node in sorted(by_node)]
        return Heard(profiling.screened(voices, profiling.NODE_VOICE), self._source_of(by_node))

    def _source_of(self, nodes: Iterable[str]) -> Source:
        return Source.NODE if set(nodes) == {self._me} else Source.ZONE


def _set(index: dict[K, dict[str, V]], key: K, node: str, value: V | None) -> None:
    if value:
        index.setdefault(key, {})[node] = value
    elif index.get(key, {}).pop(node, None) and not index[key]:
        del index[key]
