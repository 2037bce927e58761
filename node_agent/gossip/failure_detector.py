"""Finds out who has gone silent.

Each node probes its first neighbour at every tick, so each node is watched by one other and the traffic does
not grow with the zone. Silence is checked through other nodes before it becomes a suspicion. If those are
silent too, this node doubts itself. Every few ticks it also probes another neighbour or a lost node, which
is how the halves of a partition find each other again.
"""

import asyncio
from itertools import count

from fogorch.records.members import Liveness, Load, Rumor
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Ping, Relay, Relayed
from fogorch.spec.ranking import ranks_first
from node_agent.clock import Wakeup
from node_agent.gossip import broadcast
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.gossip.loads import Loads
from node_agent.membership.knowledge import Knowledge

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


class FailureDetector:
    def __init__(self, knowledge: Knowledge, sync: AntiEntropy, loads: Loads) -> None:
        self._k = knowledge
        self._sync = sync
        self._loads = loads
        self._probing: set[str] = set()
        self._round_trips_s: dict[str, float] = {}
        self._changed = Wakeup()
        knowledge.membership.on_change.append(self._on_change)
        knowledge.router.add(calls.PROBE, self._on_probe)
        knowledge.router.add(calls.PROBE_FOR, self._on_probe_for)

    def check(self, node: str, *, with_loads: bool = False) -> None:
        """Probes a node now. If it is under suspicion and alive, its answer clears it."""
        if node != self._k.me and node not in self._probing:
            self._probing.add(node)
            self._k.routines.spawn(self._probe(node, self._loads.to_tell() if with_loads else ()))

    async def watch(self) -> None:
        k, membership = self._k, self._k.membership
        await k.clock.sleep(k.rng.uniform(0, k.timing.probe_interval_s))
        for tick in count():
            wide, phase = divmod(tick, _TICKS_PER_WIDE_PROBE)
            neighbours = membership.neighbours
            if phase == 0 and neighbours:
                self.check(neighbours[wide % len(neighbours)], with_loads=True)
            if (phase == 1 or not neighbours) and membership.gone:
                self.check(k.rng.choice(membership.gone))
            for node in neighbours[:1] + membership.suspects_nearby[:_MAX_SUSPECTS_PER_TICK]:
                self.check(node)
            due = k.clock.now() + k.timing.probe_interval_s
            await k.clock.sleep(k.timing.probe_interval_s)
            self._gauge_lag(k.clock.now() - due)

    def _gauge_lag(self, late_s: float) -> None:
        """A node that is behind with its own work would also be late to read an answer.

        The slowest neighbour does not count, or it alone could keep this node from judging any other.
        """
        known = self._round_trips_s
        self._round_trips_s = {node: known.get(node, 0) for node in self._k.membership.neighbours}
        slow_s = min(sorted(self._round_trips_s.values())[-2:], default=0)
        needed_s = max(_LAGS_PER_TIMEOUT * late_s, _ROUND_TRIPS_PER_TIMEOUT * slow_s)
        self._k.membership.note_lag(int(needed_s / self._k.timing.probe_timeout_s))

    async def judge(self) -> None:
        k, membership = self._k, self._k.membership
        while True:
            due = membership.next_verdict_at
            await k.clock.wait(self._changed, until=due)
            now = k.clock.now()
            if due is not None and now - due > k.timing.probe_timeout_s:
                # This process was stalled, and objections may be waiting unread.
                membership.adjust_doubt(+1)
                membership.postpone_verdicts(now + k.timing.suspicion_s)
            membership.give_verdicts(now)

    async def say_farewell(self) -> None:
        k = self._k
        records = [k.publisher.publish().signed]
        farewell = (k.membership.farewell(),)
        await asyncio.gather(
            *(broadcast.push(k, node, records, farewell) for node in k.membership.neighbours)
        )

    async def _probe(self, node: str, loads: tuple[Load, ...]) -> None:
        k, membership = self._k, self._k.membership
        if not (member := membership.members.get(node)):
            return self._probing.discard(node)
        incarnation = member.rumor.incarnation
        timeout_s = membership.stretch(k.timing.probe_timeout_s)
        try:
            if await self._ping(node, timeout_s, loads):
                membership.adjust_doubt(-1)
            elif member.state is Liveness.ALIVE and not await self._reach_somehow(node, timeout_s):
                membership.hear(Rumor(node, incarnation, Liveness.SUSPECT), k.clock.now())
                # Whoever that node watched is unwatched now, and may have gone with it.
                for successor in membership.neighbours[:1]:
                    self.check(successor)
        finally:
            self._probing.discard(node)

    async def _reach_somehow(self, node: str, timeout_s: float) -> bool:
        k = self._k
        relays = [other for other in k.membership.neighbours if other != node]
        spare = [other for other in k.membership.named(Liveness.ALIVE) if other not in (k.me, node, *relays)]
        relays += k.rng.sample(spare, min(_RELAYS - len(relays), len(spare)))
        timeout_s *= _RELAY_PATIENCE
        again = self._ping(node, timeout_s)
        through_others = asyncio.gather(
            *(k.try_call(r, calls.PROBE_FOR, Relay(node), timeout_s) for r in relays)
        )
        answered, relayed = await asyncio.gather(again, through_others)
        if relays and not answered and not any(relayed):
            k.membership.adjust_doubt(+1)
        return answered or Relayed(answered=True) in relayed

    async def _ping(self, node: str, timeout_s: float, loads: tuple[Load, ...] = ()) -> bool:
        asked_at = self._k.clock.now()
        reply = await self._k.try_call(node, calls.PROBE, self._ping_for(node, loads), timeout_s)
        if reply:
            self._round_trips_s[node] = self._k.clock.now() - asked_at
            self._take_in(node, reply)
            self._sync.notice(node, reply.digest)
        return reply is not None

    def _ping_for(self, node: str, loads: tuple[Load, ...]) -> Ping:
        """Says what this node believes about both ends, where that is more than the default."""
        return Ping(self._sync.digest, self._k.membership.rumors_about(node, self._k.me), loads)

    def _take_in(self, node: str, ping: Ping) -> None:
        if ping.rumors:
            broadcast.absorb(self._k, News(rumors=ping.rumors), node)
        if ping.loads:
            self._loads.hear(ping.loads)

    async def _on_probe(self, caller: str, ping: Ping) -> Ping:
        self._take_in(caller, ping)
        return self._ping_for(caller, self._loads.to_tell() if ping.loads else ())

    async def _on_probe_for(self, caller: str, relay: Relay) -> Relayed:
        return Relayed(await self._ping(relay.target, self._k.timing.probe_timeout_s))

    def _on_change(self, node: str, before: Liveness | None, state: Liveness) -> None:
        self._changed.set()
        k = self._k
        is_news = (
            before is not None and state in _EVENTS and (before, state) != (Liveness.SUSPECT, Liveness.ALIVE)
        )
        # Every node sees this, and one is enough to record it.
        if (
            is_news
            and node in k.membership.members
            and ranks_first(node, k.me, (n for n in k.membership.named(Liveness.ALIVE) if n != node))
        ):
            kind, text = _EVENTS[state]
            k.events.record(kind, f"{node} {text}")
