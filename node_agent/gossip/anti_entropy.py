"""Anti-entropy: two nodes whose digests differ find out where, and each sends what the other lacks.

Promise: nodes that keep reaching each other end up with the same records and rumors.

A node that has just started may know a stale world, in which a removed stack is still wanted and its peers
look dead. It is *settled* once it has synced with a settled peer or with every member, or has waited in vain.
"""

from collections.abc import Callable

from fogorch.errors import ProtocolError
from fogorch.rpc import calls
from fogorch.rpc.messages import Differences, News, Summary, Wanted
from node_agent.gossip import broadcast
from node_agent.membership.knowledge import Knowledge
from node_agent.store.records import BUCKETS, turn_of

_SETTLING_FANOUT = 3


class AntiEntropy:
    def __init__(self, knowledge: Knowledge) -> None:
        self.settled = False
        self.on_settled: list[Callable[[], None]] = []
        self.on_caught_up: list[Callable[[str], None]] = []
        """Told of a node once this one has all that it had."""
        self._k = knowledge
        self._busy: set[str] = set()
        self._synced_with = {knowledge.me}
        self._not_before = 0.0
        knowledge.router.add(calls.COMPARE, self._on_compare)
        knowledge.router.add(calls.FETCH, self._on_fetch)

    @property
    def digest(self) -> int:
        return self._k.records.digest ^ self._k.membership.digest

    def notice(self, node: str, digest: int) -> None:
        """Syncs with a node whose digest differs, though not more often than the timing allows."""
        now = self._k.clock.now()
        if digest != self.digest and now >= self._not_before:
            self._not_before = now + self._k.timing.sync_interval_s * (1 + self._k.membership.lag)
            self.start(node)

    async def settle(self) -> None:
        k = self._k
        deadline = k.clock.now() + k.timing.settle_s
        while not self.settled:
            others = [node for node in k.membership.members if node not in self._synced_with]
            if not others or k.clock.now() >= deadline:
                self._settle()
                return
            for node in k.rng.sample(others, min(_SETTLING_FANOUT, len(others))):
                self.start(node)
            await k.clock.sleep(k.timing.probe_interval_s)

    def _settle(self) -> None:
        if not self.settled:
            self.settled = True
            self._synced_with.clear()
            for listener in self.on_settled:
                listener()

    def start(self, node: str) -> None:
        if node not in self._busy:
            self._busy.add(node)
            self._k.routines.spawn(self._sync(node)).add_done_callback(lambda _: self._busy.discard(node))

    async def _sync(self, node: str) -> None:
        k = self._k
        summary = Summary(tuple(k.records.buckets), k.membership.rumors())
        timeout_s = broadcast.transfer_timeout_s(k, broadcast.PAGE_BYTES)
        theirs = await k.try_call(node, calls.COMPARE, summary, timeout_s / 4, patient=True)
        if not theirs:
            return
        broadcast.absorb(k, News(rumors=theirs.rumors), node)
        their_order = {stamp.key: stamp.order for stamp in theirs.stamps}
        wanted = self._behind(their_order)
        while wanted:
            news = await k.try_call(node, calls.FETCH, Wanted(tuple(wanted)), timeout_s, patient=True)
            if not news or not news.records:
                return
            # The rumors again, for members whose node records have only now arrived.
            broadcast.absorb(k, News(news.records, theirs.rumors), node)
            wanted = self._behind({key: their_order[key] for key in wanted[len(news.records) :]})
        for listener in self.on_caught_up:
            listener(node)
        if not self.settled:
            self._synced_with.add(node)
            if theirs.settled or self._synced_with >= k.membership.members.keys():
                self._settle()
        ahead = [s.key for s in k.records.stamps(theirs.buckets) if s.order > their_order.get(s.key, ())]
        if ahead:
            await broadcast.push(k, node, [k.records.entries[key].signed for key in ahead])

    def _behind(self, their_order: dict[str, tuple[int, ...]]) -> list[str]:
        entries = self._k.records.entries
        keys = [key for key, order in their_order.items() if key not in entries or order > entries[key].order]
        return sorted(keys, key=lambda key: turn_of(key.partition("/")[0]))

    async def _on_compare(self, caller: str, summary: Summary) -> Differences:
        k = self._k
        if len(summary.buckets) != BUCKETS:
            raise ProtocolError(f"a summary has {BUCKETS} buckets, not {len(summary.buckets)}")
        broadcast.absorb(k, News(rumors=summary.rumors), caller)
        buckets = tuple(
            index for index in range(BUCKETS) if summary.buckets[index] != k.records.buckets[index]
        )
        return Differences(buckets, tuple(k.records.stamps(buckets)), k.membership.rumors(), self.settled)

    async def _on_fetch(self, caller: str, wanted: Wanted) -> News:
        entries = self._k.records.entries
        return News(next(broadcast.pages(entries[key].signed for key in wanted.keys if key in entries)))
