"""A round: zones train, their merged model is judged, and it becomes a version if it is no worse.

All of it is in the database, and it moves on only when someone calls. So a controller has no state and no
timer of its own, and any number of them can serve one round. A phase ends when all zones that were heard from
lately have done their part, or at its deadline.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Any

from controller.database import Records
from controller.estimator.releases import FLEET, Releases, SharedProfiles
from fogorch.codec.tags import tagged
from fogorch.learning import judging, models, profiling
from fogorch.learning.arrays import Arrays
from fogorch.learning.messages import MAX_COUNT, Model, Phase, Update, Verdict, Verdicts
from fogorch.learning.plugins import Plugin
from fogorch.learning.reasons import DropReason
from fogorch.learning.reports import RoundInfo, ZonePart
from fogorch.learning.rounds import Reply, Round
from fogorch.security.identity import Identity
from fogorch.security.signing import Trust

MAX_ROUNDS = 200
_LATELY_S = 600
_FIRST_ROUND_AFTER_S = 30
_CURRENT, _CANDIDATE = "", "candidate"
_MAX_REASONS = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Policy:
    every_s: float = 3600
    deadline_s: float = 600
    """Training and judging each get this long."""
    plugin: Plugin = field(default_factory=Plugin)


@tagged("Sighting")
@dataclass(frozen=True, slots=True)
class LastSeen:
    at: float


class Rounds:
    """Lives for one transaction, which happens at the Unix time `now`."""

    def __init__(self, records: Records, first: Arrays, policy: Policy, now: float) -> None:
        self.releases = Releases(records, first)
        self.records = records
        self._first = first
        self._policy = policy
        self._now = now
        self._stored = records.get(RoundInfo, _CURRENT)
        self.current = self._stored or RoundInfo(
            0, Phase.CLOSED, now - max(0, policy.every_s - _FIRST_ROUND_AFTER_S)
        )
        # A clock that has been set back must not make anything wait for longer than it should.
        self._change(
            opened_at=min(self.current.opened_at, now),
            ends_at=min(self.current.ends_at, now + policy.deadline_s),
        )
        self._advance()

    @property
    def remaining_s(self) -> float:
        """The time until the phase ends, or the next round opens."""
        if self.current.phase is not Phase.CLOSED:
            return max(0, self.current.ends_at - self._now)
        return self._policy.every_s - (
            0 if self.releases.current.pinned else self._now - self.current.opened_at
        )

    @property
    def candidate(self) -> Model | None:
        return self.records.get(Model, _CANDIDATE)

    def save(self) -> None:
        if self.current != self._stored:
            self.records.put(self.current, _CURRENT)

    def history(self) -> tuple[RoundInfo, ...]:
        found = {
            info.number: info for info in (*self.records.all(RoundInfo).values(), self.current) if info.number
        }
        return tuple(found[number] for number in sorted(found))

    def is_due(self, zone: str) -> bool:
        part, phase = self._part(zone), self.current.phase
        return not part.is_done and (
            phase is Phase.TRAINING or (phase is Phase.JUDGING and bool(part.leader))
        )

    def check_in(self, zone: str) -> None:
        self.records.put(LastSeen(self._now), zone)
        if self.current.phase is Phase.CLOSED and self.remaining_s <= 0:
            self._open()
        if self.current.phase is Phase.TRAINING:
            self._set_part(self._part(zone))

    def report(self, leader: Identity, update: Update) -> None:
        """A zone's first update stands. A leader that takes over may send it again."""
        current = self.current
        if update.round == current.number and self._part(leader.zone).leader:
            return
        # Any zone may report, even one that was not there when the round opened.
        key = (current.number, self.releases.release().model.checksum)
        training = Round[Reply](self._first, [leader.zone], key=key)
        if current.phase is not Phase.TRAINING:
            training.close()
        if (reason := training.receive(leader.zone, update)) is DropReason.STALE:
            self._count([reason])
            return
        self._count(update.dropped)
        self.records.put(SharedProfiles(update.profiles, current.number), leader.zone)
        self._count([reason] if reason else [])
        part = ZonePart(leader.zone, leader.name, is_done=not update.model)
        if training.updates:
            self.records.put(replace(update, profiles=()), leader.zone)
            part = replace(part, nodes=update.nodes, samples=update.samples)
        self._set_part(part)
        self._advance()

    def vote(self, zone: str, verdicts: Verdicts, trust: Trust) -> None:
        number, candidate = self.current.number, self.candidate
        if candidate and verdicts.round == number:
            for node, verdict in judging.genuine(
                trust, verdicts.verdicts, zone, number, candidate.checksum
            ).items():
                self.records.put(verdict, node)
            self._set_part(replace(self._part(zone), is_done=True))
            self._advance()

    def cancel(self, why: str) -> None:
        if self.current.phase is not Phase.CLOSED:
            self._close(why)

    def _open(self) -> None:
        zones = []
        for zone, seen in self.records.all(LastSeen).items():
            if abs(self._now - seen.at) < _LATELY_S:
                zones.append(ZonePart(zone))
            else:
                self.records.delete(LastSeen, zone)
        number, base = self.current.number + 1, self.releases.release().number
        self.records.put(self.current, str(self.current.number))
        self.records.delete(RoundInfo, str(number - MAX_ROUNDS))
        self.current = RoundInfo(number, Phase.TRAINING, self._now, self._now + self._policy.deadline_s, base)
        self._change(zones=tuple(zones))

    def _advance(self) -> None:
        """Between calls, only `RoundInfo` says who has replied. Updates are read when they are merged."""
        if self.current.phase is Phase.CLOSED:
            return
        is_training = self.current.phase is Phase.TRAINING
        awaited = (
            p.zone for p in self.current.zones if (not p.leader if is_training else self.is_due(p.zone))
        )
        if Round(None, awaited, deadline=self.current.ends_at).is_over(self._now):
            self._merge() if is_training else self._decide()

    def _merge_profiles(self) -> None:
        """A zone that is offline still counts, by what it last said. Only news is sent to the fleet."""
        zones = []
        for zone, said in self.records.all(SharedProfiles).items():
            if zone != FLEET and self.current.number - said.round >= MAX_ROUNDS:
                self.records.delete(SharedProfiles, zone)
            elif zone != FLEET:
                zones.append(said.profiles)
        if (news := profiling.of_fleet(zones, self.releases.release().profiles)) is not None:
            self.releases.share(news)

    def _merge(self) -> None:
        self._merge_profiles()
        training = Round[Reply](models.unpack(self.releases.release().model, self._first))
        for zone, update in self.records.all(Update).items():
            training.invite(zone, training.read(update))
        if not training.updates:
            self._close("no zone had anything to teach")
            return
        result = training.aggregate(self._policy.plugin.merge)
        self.records.put(models.pack(result.weights), _CANDIDATE)
        self._count(result.dropped.values())
        self._change(phase=Phase.JUDGING, ends_at=self._now + self._policy.deadline_s)

    def _decide(self) -> None:
        # No leader can block a model by claiming many nodes: each zone counts as the median one.
        sizes = [part.nodes for part in self.current.zones if part.nodes]
        usual = median_low(sizes or [0])
        trained = sum(min(size, usual) for size in sizes)
        found = judging.judge(self.records.all(Verdict).values(), trained)
        self._change(loss=found.loss, change=found.change)
        if found.is_accepted and (candidate := self.candidate):
            self.releases.add(candidate, self.current.number, found.loss)
            self._close(f"version {self.releases.current.number}: {found}")
        else:
            self._close(f"rejected: {found}")

    def _close(self, outcome: str) -> None:
        self.records.clear(Update)
        self.records.clear(Verdict)
        self.records.delete(Model, _CANDIDATE)
        self._change(phase=Phase.CLOSED, ends_at=self._now, outcome=outcome)
        log.info("round %d: %s", self.current.number, outcome)

    def _part(self, zone: str) -> ZonePart:
        return next((part for part in self.current.zones if part.zone == zone), ZonePart(zone))

    def _set_part(self, part: ZonePart) -> None:
        parts = {each.zone: each for each in (*self.current.zones, part)}
        self._change(zones=tuple(parts[zone] for zone in sorted(parts)))

    def _count(self, dropped: Mapping[str, int] | Iterable[DropReason]) -> None:
        counts = Counter(self.current.dropped) + Counter(dropped)
        self._change(
            dropped={str(reason): min(count, MAX_COUNT) for reason, count in counts.most_common(_MAX_REASONS)}
        )

    def _change(self, **changes: Any) -> None:
        self.current = replace(self.current, **changes)
