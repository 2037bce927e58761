"""Who is in the zone and who is alive: the rules of SWIM and Lifeguard, free of I/O.

Rumors order by incarnation, then alive < suspect < away. Only suspicions travel, never verdicts: each node
runs its own timer, so that one that comes back from a partition cannot declare the healthy side dead.

Nodes sit on three independent hash rings. A node's neighbours are its successors on them, so their number is
fixed, a join changes few of them, and together they form a graph that news crosses in a few hops.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from heapq import nlargest

from fogorch.records.members import Liveness, NodeRecord, Rumor
from fogorch.records.node_view import facts_of
from fogorch.records.zones import CONTACTS
from fogorch.security.identity import Identity
from fogorch.spec.ranking import weight
from node_agent.settings import Timing
from node_agent.signals import Signal

RINGS = 3
MAX_DOUBT = 3
MAX_LAG = 15
_RECENT_S = 600.0
_MAX_MISTAKES = 9
_MISTAKES_COUNT_FOR = 30
"""In suspicion times."""
_MAX_INCARNATION = 2**63
_GRAVITY = {Liveness.ALIVE: 0, Liveness.SUSPECT: 1, Liveness.LOST: 1, Liveness.AWAY: 2}


@dataclass(slots=True)
class Member:
    record: NodeRecord
    identity: Identity
    rumor: Rumor
    state: Liveness = Liveness.ALIVE
    lost_at: float = 0.0
    """When it will be given up, or when it was."""

    @property
    def facts(self) -> dict[str, str]:
        """What placement constraints are checked against."""
        return facts_of(self.record, self.identity)


@dataclass(slots=True)
class _Surroundings:
    neighbours: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)


class Membership:
    def __init__(self, me: str, timing: Timing) -> None:
        self.me = me
        self.members: dict[str, Member] = {}
        self.digest = 0
        self.doubt = 0
        """How likely it is that this node is the slow one. Each step stretches its timers."""
        self.lag = 0
        """How slow it has lately been itself, or its neighbours to answer. That stretches them too."""
        self.rumor_heard: Signal[[Rumor, str]] = Signal()
        self.changed: Signal[[str, Liveness | None, Liveness]] = Signal()
        """Told a node's state before and now. One that is new, or has new labels, had none before."""
        self._timing = timing
        self._mistakes: list[float] = []
        """When nodes objected just after their verdicts. They were only slow."""
        self._pending: dict[str, Member] = {}
        self._rumors: dict[str, Rumor] = {}
        """Those that say more than the default, which is alive since the first incarnation."""
        self._gone: list[str] | None = None
        self._surroundings: _Surroundings | None = None
        self._present: list[str] | None = None

    @property
    def own(self) -> Member:
        return self.members[self.me]

    def address_of(self, node: str) -> str:
        return self.members[node].record.address

    def is_alive(self, node: str) -> bool:
        return self.state_of(node) is Liveness.ALIVE

    def alive_first(self, nodes: Iterable[str]) -> list[str]:
        return sorted(nodes, key=lambda node: not self.is_alive(node))

    def state_of(self, node: str) -> Liveness:
        member = self.members.get(node)
        return member.state if member else Liveness.LOST

    def named(self, *states: Liveness) -> list[str]:
        return [name for name, member in self.members.items() if member.state in states]

    @property
    def alive(self) -> list[str]:
        return self.named(Liveness.ALIVE)

    @property
    def present(self) -> list[str]:
        """Those that count for choosing stewards. A suspect stays in, so that a hiccup changes nothing."""
        if self._present is None:
            self._present = self.named(Liveness.ALIVE, Liveness.SUSPECT)
        return self._present

    @property
    def gone(self) -> list[str]:
        if self._gone is None:
            self._gone = self.named(Liveness.LOST, Liveness.AWAY)
        return self._gone

    @property
    def gateways(self) -> list[str]:
        """The zone's gateway, and those that would follow it. Nodes labelled `gateway=true` come first."""
        return nlargest(CONTACTS, self.present, key=self._claim_to_gateway)

    @property
    def is_gateway(self) -> bool:
        own = self._claim_to_gateway(self.me)
        return all(self._claim_to_gateway(node) <= own for node in self.present)

    @property
    def neighbours(self) -> list[str]:
        """One live node from each ring. The first is the one that this node watches."""
        return self._look_around().neighbours

    @property
    def suspects_nearby(self) -> list[str]:
        """Suspects that would be neighbours. This node tells them, so that they can object in time."""
        return self._look_around().suspects

    def rumors(self) -> tuple[Rumor, ...]:
        return tuple(self._rumors.values())

    def rumors_about(self, *nodes: str) -> tuple[Rumor, ...]:
        return tuple(self._rumors[node] for node in nodes if node in self._rumors) if self._rumors else ()

    def stretch(self, duration_s: float) -> float:
        return duration_s * (1 + max(self.doubt, self.lag))

    @property
    def grace_s(self) -> float:
        """The extra time that a patient call gets."""
        return self.lag * self._timing.call_timeout_s

    def note_lag(self, steps: int) -> None:
        self.lag = min(MAX_LAG, max(steps, self.lag - 1, 0))

    def adjust_doubt(self, change: int) -> None:
        self.doubt = min(MAX_DOUBT, max(0, self.doubt + change))

    def may_be_cut_off(self, now: float) -> bool:
        """Whether so much has just gone silent that the fault is more likely on this side."""
        lost = sum(m.state is Liveness.LOST and now - m.lost_at < _RECENT_S for m in self.members.values())
        unsure = len(self.named(Liveness.SUSPECT))
        return self.doubt == MAX_DOUBT or lost + unsure > len(self.present) - unsure

    def meet(self, record: NodeRecord, identity: Identity) -> None:
        member = self.members.get(record.node)
        if member:
            before, member.record, member.identity = member.identity, record, identity
            if identity.labels != before.labels:
                self._announce(record.node, None, member.state)
        else:
            self.members[record.node] = Member(record, identity, Rumor(record.node))
            self._announce(record.node, None, Liveness.ALIVE)

    def forget(self, node: str) -> None:
        member = self.members.pop(node)
        self._pending.pop(node, None)
        self._rumors.pop(node, None)
        self.digest ^= _digest(member.rumor)
        self._announce(node, member.state, Liveness.LOST)

    def hear(self, rumor: Rumor, now: float, source: str = "") -> None:
        member = self.members.get(rumor.node)
        if not member or _order(rumor) <= _order(member.rumor) or rumor.incarnation >= _MAX_INCARNATION:
            return
        if rumor.node == self.me and rumor.liveness is not Liveness.ALIVE:
            self.adjust_doubt(+1)
            rumor, source = Rumor(self.me, rumor.incarnation + 1), ""
        self._believe(member, rumor, source)
        if rumor.liveness is Liveness.ALIVE:
            if member.state is Liveness.LOST and now - member.lost_at < self._patience_s(now):
                self._mistakes = [now, *self._mistakes][:_MAX_MISTAKES]
            self._become(member, Liveness.ALIVE)
        elif rumor.liveness is Liveness.AWAY:
            self._become(member, Liveness.AWAY, now + self._timing.absence_s)
        elif member.state in (Liveness.ALIVE, Liveness.AWAY):
            self._become(member, Liveness.SUSPECT, now + self._patience_s(now))

    def farewell(self) -> Rumor:
        return Rumor(self.me, self.own.rumor.incarnation, Liveness.AWAY)

    @property
    def next_verdict_at(self) -> float | None:
        return min((member.lost_at for member in self._pending.values()), default=None)

    def postpone_verdicts(self, until: float) -> None:
        for member in self._pending.values():
            member.lost_at = max(member.lost_at, until)

    def give_verdicts(self, now: float) -> None:
        for member in [member for member in self._pending.values() if member.lost_at <= now]:
            if member.state is Liveness.AWAY:
                # Outdate the announcement, or each node that hears of it late would wait all over again.
                self._believe(
                    member, Rumor(member.record.node, member.rumor.incarnation + 1, Liveness.SUSPECT), ""
                )
            self._become(member, Liveness.LOST, now)

    def _patience_s(self, now: float) -> float:
        """How long a suspect has. Each recent mistake but the first adds to it.

        Replacing a slow node's work slows the others down, which could keep an overloaded zone from rest.
        """
        usual_s = self._timing.suspicion_s
        mistakes = sum(now - at < _MISTAKES_COUNT_FOR * usual_s for at in self._mistakes)
        return self.stretch(usual_s) + usual_s * max(0, mistakes - 1)

    def _claim_to_gateway(self, node: str) -> tuple[bool, int]:
        return self.members[node].identity.labels.get("gateway") == "true", _position(RINGS, node)

    def _believe(self, member: Member, rumor: Rumor, source: str) -> None:
        self.digest ^= _digest(member.rumor) ^ _digest(rumor)
        member.rumor = self._rumors[rumor.node] = rumor
        self.rumor_heard.emit(rumor, source)

    def _become(self, member: Member, state: Liveness, lost_at: float = 0.0) -> None:
        name, before = member.record.node, member.state
        member.state, member.lost_at = state, lost_at
        if state in (Liveness.SUSPECT, Liveness.AWAY):
            self._pending[name] = member
        else:
            self._pending.pop(name, None)
        if state is not before:
            self._announce(name, before, state)

    def _announce(self, node: str, before: Liveness | None, state: Liveness) -> None:
        self._surroundings = self._present = self._gone = None
        self.changed.emit(node, before, state)

    def _look_around(self) -> _Surroundings:
        if self._surroundings is None:
            found = self._surroundings = _Surroundings()
            for ring in range(RINGS):
                for node in self._successors(ring):
                    if node in found.neighbours or node in found.suspects:
                        continue
                    if self.members[node].state is Liveness.ALIVE:
                        found.neighbours.append(node)
                        break
                    found.suspects.append(node)
        return self._surroundings

    def _successors(self, ring: int) -> Iterator[str]:
        origin = _position(ring, self.me)
        others = (node for node in self.present if node != self.me)
        return iter(sorted(others, key=lambda node: (_position(ring, node) - origin) % 2**64))


def _order(rumor: Rumor) -> tuple[int, int]:
    return rumor.incarnation, _GRAVITY[rumor.liveness]


def _digest(rumor: Rumor) -> int:
    return weight(str(_order(rumor)), rumor.node) if _order(rumor) > (0, 0) else 0


@lru_cache(maxsize=2**19)
def _position(ring: int, node: str) -> int:
    return weight(f"ring {ring}", node)
