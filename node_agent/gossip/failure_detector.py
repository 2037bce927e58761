"""Finds out who has gone silent.

Each node probes its first neighbour at every tick, so each node is watched by one other and the traffic does
not grow with the zone. Silence is checked through other nodes before it becomes a suspicion. If those are
silent too, this node doubts itself. Every few ticks it also probes another neighbour or a lost node, which
is how the halves of a partition find each other again.
"""

import asyncio
from dataclasses import dataclass
from itertools import count
from random import Random

from fogorch.records.members import Liveness, Load, Rumor
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Ping, Relay, Relayed
from fogorch.security.signing import Signed
from fogorch.spec.ranking import ranks_first
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.gossip.broadcast import Gossip
from node_agent.gossip.loads import Loads
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.transport.peers import Peers

_RELAYS = 3
_TICKS_PER_WIDE_PROBE = 4
_MAX_SUSPECTS_PER_TICK = 6
_LAGS_PER_TIMEOUT = 8  # A call takes several turns of the loop at each end.
_ROUND_TRIPS_PER_TIMEOUT = 3
_RELAY_PATIENCE = 1.5  # A relay's answer, even "no", must have time to come back.

_EVENTS = {
    Liveness.ALIVE: ("node-back", "is back"),
    Liveness.AWAY: ("node-away", "has stopped, and its work is left alone for now"),
    Liveness.LOST: ("node-lost", "is lost: it is down or cut off"),
}


@dataclass(eq=False, repr=False)
class FailureDetector:
    _me: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _events: EventLog
    _membership: Membership
    _peers: Peers
    _gossip: Gossip
    _sync: AntiEntropy
    _loads: Loads

    def __post_init__(self) -> None:
        self._probing: set[str] = set()
        self._round_trips_s: dict[str, float] = {}
        self._changed = Wakeup()

    def check(self, node: str, *, with_loads: bool = False) -> None:
        """Probes a node now. If it is under suspicion and alive, its answer clears it."""
        if node != self._me and node not in self._probing:
            self._probing.add(node)
            self._routines.spawn(self._probe(node, self._loads.to_tell() if with_loads else ()))

    async def watch(self) -> None:
        membership = self._membership
        await sleep(self._rng.uniform(0, self._timing.probe_interval_s))
        for tick in count():
            wide, phase = divmod(tick, _TICKS_PER_WIDE_PROBE)
            neighbours = membership.neighbours
            if phase == 0 and neighbours:
                self.check(neighbours[wide % len(neighbours)], with_loads=True)
            if (phase == 1 or not neighbours) and membership.gone:
                self.check(self._rng.choice(membership.gone))
            for node in neighbours[:1] + membership.suspects_nearby[:_MAX_SUSPECTS_PER_TICK]:
                self.check(node)
            due = self._clock.now() + self._timing.probe_interval_s
            await sleep(self._timing.probe_interval_s)
            self._measure_lag(self._clock.now() - due)

    async def judge(self) -> None:
        membership = self._membership
        while True:
            due = membership.next_verdict_at
            await self._changed.wait(until=due)
            now = self._clock.now()
            if due is not None and now - due > self._timing.probe_timeout_s:
                # This process was stalled, and objections may be waiting unread.
                membership.adjust_doubt(+1)
                membership.postpone_verdicts(now + self._timing.suspicion_s)
            membership.give_verdicts(now)

    async def say_farewell(self, last_tasks: Signed) -> None:
        farewell, neighbours = (self._membership.farewell(),), self._membership.neighbours
        await asyncio.gather(*(self._gossip.push(node, [last_tasks], farewell) for node in neighbours))

    async def on_probe(self, caller: str, ping: Ping) -> Ping:
        self._absorb(caller, ping)
        return self._ping_for(caller, self._loads.to_tell() if ping.loads else ())

    async def on_probe_for(self, caller: str, relay: Relay) -> Relayed:
        return Relayed(await self._ping(relay.target, self._timing.probe_timeout_s))

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        self._changed.set()
        if before is None or state not in _EVENTS or (before, state) == (Liveness.SUSPECT, Liveness.ALIVE):
            return
        # Every node sees this, and one is enough to record it.
        witnesses = (other for other in self._membership.alive if other != node)
        if node in self._membership.members and ranks_first(node, self._me, witnesses):
            kind, text = _EVENTS[state]
            self._events.record(kind, f"{node} {text}")

    def _measure_lag(self, late_s: float) -> None:
        """A node that is behind with its own work would also be late to read an answer.

        The slowest neighbour does not count, or it alone could keep this node from judging any other.
        """
        known = self._round_trips_s
        self._round_trips_s = {node: known.get(node, 0) for node in self._membership.neighbours}
        slow_s = min(sorted(self._round_trips_s.values())[-2:], default=0)
        needed_s = max(_LAGS_PER_TIMEOUT * late_s, _ROUND_TRIPS_PER_TIMEOUT * slow_s)
        self._membership.note_lag(int(needed_s / self._timing.probe_timeout_s))

    async def _probe(self, node: str, loads: tuple[Load, ...]) -> None:
        membership = self._membership
        if not (member := membership.members.get(node)):
            return self._probing.discard(node)
        incarnation = member.rumor.incarnation
        timeout_s = membership.stretch(self._timing.probe_timeout_s)
        try:
            if await self._ping(node, timeout_s, loads):
                membership.adjust_doubt(-1)
            elif member.state is Liveness.ALIVE and not await self._probe_indirectly(node, timeout_s):
                membership.hear(Rumor(node, incarnation, Liveness.SUSPECT), self._clock.now())
                # Whoever that node watched is unwatched now, and may have gone with it.
                for successor in membership.neighbours[:1]:
                    self.check(successor)
        finally:
            self._probing.discard(node)

    async def _probe_indirectly(self, node: str, timeout_s: float) -> bool:
        relays = [other for other in self._membership.neighbours if other != node]
        spare = [other for other in self._membership.alive if other not in (self._me, node, *relays)]
        relays += self._rng.sample(spare, min(_RELAYS - len(relays), len(spare)))
        timeout_s *= _RELAY_PATIENCE
        again = self._ping(node, timeout_s)
        through_others = asyncio.gather(
            *(self._peers.try_call(r, calls.PROBE_FOR, Relay(node), timeout_s) for r in relays)
        )
        answered, relayed = await asyncio.gather(again, through_others)
        if relays and not answered and not any(relayed):
            self._membership.adjust_doubt(+1)
        return answered or Relayed(answered=True) in relayed

    async def _ping(self, node: str, timeout_s: float, loads: tuple[Load, ...] = ()) -> bool:
        asked_at = self._clock.now()
        reply = await self._peers.try_call(node, calls.PROBE, self._ping_for(node, loads), timeout_s)
        if reply:
            self._round_trips_s[node] = self._clock.now() - asked_at
            self._absorb(node, reply)
            self._sync.notice(node, reply.digest)
        return reply is not None

    def _ping_for(self, node: str, loads: tuple[Load, ...]) -> Ping:
        """Says what this node believes about both ends, where that is more than the default."""
        return Ping(self._sync.digest, self._membership.rumors_about(node, self._me), loads)

    def _absorb(self, node: str, ping: Ping) -> None:
        if ping.rumors:
            self._gossip.absorb(News(rumors=ping.rumors), node)
        if ping.loads:
            self._loads.hear(ping.loads)
