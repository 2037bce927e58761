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
from node_agent.membership.flapping import FlapDetector
from node_agent.settings import Timing
from node_agent.signals import Signal

RINGS = 3
MAX_DOUBT = 3
MAX_LAG = 15
_RECENT_S = 600.0
_MAX_FALSE_VERDICTS = 9
_FALSE_VERDICTS_COUNT_FOR = 30
"""In suspicion times."""
_MAX_INCARNATION = 2**63
_PRECEDENCE = {Liveness.ALIVE: 0, Liveness.SUSPECT: 1, Liveness.LOST: 1, Liveness.AWAY: 2}


@dataclass(slots=True)
class Member:
    record: NodeRecord
    identity: Identity
    rumor: Rumor
    state: Liveness = Liveness.ALIVE
    lost_at: float = 0.0
    """When it will be declared lost, or when it was."""

    @property
    def facts(self) -> dict[str, str]:
        """What placement constraints are checked against."""
        return facts_of(self.record, self.identity)


@dataclass(slots=True)
class _Neighbourhood:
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
        """How slow this node, or its neighbours' answers, have lately been. It stretches the timers too."""
        self.rumor_heard: Signal[[Rumor, str]] = Signal()
        self.changed: Signal[[str, Liveness | None, Liveness]] = Signal()
        """Emitted with a node's old and new state. The old is None if the node, or its labels, are new."""
        self.flaps = FlapDetector(timing)
        self._timing = timing
        self._false_verdicts: list[float] = []
        """The times at which nodes turned out to be alive just after they were declared lost."""
        self._pending: dict[str, Member] = {}
        self._rumors: dict[str, Rumor] = {}
        """The rumors that say more than the default, which is alive since the first incarnation."""
        self._gone: list[str] | None = None
        self._neighbourhood: _Neighbourhood | None = None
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
        """Suspects stay in, so that a hiccup changes nothing."""
        if self._present is None:
            self._present = self.named(Liveness.ALIVE, Liveness.SUSPECT)
        return self._present

    def stewards(self, protocol: int) -> list[str]:
        """The nodes that a steward is chosen from. An older one may not even hold the request."""
        return [
            node for node in self.present if self.members[node].record.protocol >= protocol
        ] or self.present

    @property
    def gone(self) -> list[str]:
        if self._gone is None:
            self._gone = self.named(Liveness.LOST, Liveness.AWAY)
        return self._gone

    @property
    def gateways(self) -> list[str]:
        """The zone's gateway, and those that would follow it. Nodes labelled `gateway=true` come first."""
        return nlargest(CONTACTS, self.present, key=self._gateway_rank)

    @property
    def is_gateway(self) -> bool:
        own = self._gateway_rank(self.me)
        return all(self._gateway_rank(node) <= own for node in self.present)

    @property
    def neighbours(self) -> list[str]:
        """One live node from each ring. The first is the one that this node watches."""
        return self._find_neighbours().neighbours

    @property
    def suspects_nearby(self) -> list[str]:
        """Suspects that would be neighbours. This node tells them, so that they can object in time."""
        return self._find_neighbours().suspects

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
        return self.doubt == MAX_DOUBT or self._silent(now) > len(self.alive)

    def awaits_others(self, now: float) -> bool:
        """Whether the nodes that seem lost most likely run their work, and will soon be heard from again."""
        # Its first verdict may come before it has missed most of the others, but not before it has doubts.
        seems_alone = self.doubt > 1 or self._silent(now) > len(self.alive)
        return (seems_alone and self.flaps.expects_return(now)) or self.flaps.has_just_returned(now)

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
            self.flaps.note_missed(now)
            rumor, source = Rumor(self.me, rumor.incarnation + 1), ""
        self._believe(member, rumor, source)
        if rumor.liveness is Liveness.ALIVE:
            if member.state is Liveness.LOST and now - member.lost_at < self._patience_s(now):
                self._false_verdicts = [now, *self._false_verdicts][:_MAX_FALSE_VERDICTS]
            self._become(member, Liveness.ALIVE)
            if not self._is_apart(now):
                self.flaps.note_return(now)
        elif rumor.liveness is Liveness.AWAY:
            self._become(member, Liveness.AWAY, now + self._timing.absence_s)
        elif member.state in (Liveness.ALIVE, Liveness.AWAY):
            self._become(member, Liveness.SUSPECT, now + self._patience_s(now))
            if self._is_apart(now):
                self.flaps.note_silence(now)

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
                rumor = Rumor(member.record.node, member.rumor.incarnation + 1, Liveness.SUSPECT)
                self._believe(member, rumor, "")
            self._become(member, Liveness.LOST, now)

    def _silent(self, now: float) -> int:
        lost = sum(m.state is Liveness.LOST and now - m.lost_at < _RECENT_S for m in self.members.values())
        return lost + len(self.named(Liveness.SUSPECT))

    def _is_apart(self, now: float) -> bool:
        return self._silent(now) >= len(self.alive)

    def _patience_s(self, now: float) -> float:
        """How long a suspect has to object. Each recent false verdict but the first makes that longer.

        Replacing a slow node's work slows the others down, which could keep an overloaded zone from rest.
        """
        usual_s = self._timing.suspicion_s
        recent = sum(now - at < _FALSE_VERDICTS_COUNT_FOR * usual_s for at in self._false_verdicts)
        return self.stretch(usual_s) + usual_s * max(0, recent - 1)

    def _gateway_rank(self, node: str) -> tuple[bool, int]:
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
        self._neighbourhood = self._present = self._gone = None
        self.changed.emit(node, before, state)

    def _find_neighbours(self) -> _Neighbourhood:
        if self._neighbourhood is None:
            found = self._neighbourhood = _Neighbourhood()
            for ring in range(RINGS):
                for node in self._successors(ring):
                    if node in found.neighbours or node in found.suspects:
                        continue
                    if self.members[node].state is Liveness.ALIVE:
                        found.neighbours.append(node)
                        break
                    found.suspects.append(node)
        return self._neighbourhood

    def _successors(self, ring: int) -> Iterator[str]:
        origin = _position(ring, self.me)
        others = (node for node in self.present if node != self.me)
        return iter(sorted(others, key=lambda node: (_position(ring, node) - origin) % 2**64))


def _order(rumor: Rumor) -> tuple[int, int]:
    return rumor.incarnation, _PRECEDENCE[rumor.liveness]


def _digest(rumor: Rumor) -> int:
    return weight(str(_order(rumor)), rumor.node) if _order(rumor) > (0, 0) else 0


@lru_cache(maxsize=2**19)
def _position(ring: int, node: str) -> int:
    return weight(f"ring {ring}", node)
