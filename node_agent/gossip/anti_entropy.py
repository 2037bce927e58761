"""Anti-entropy: two nodes whose digests differ find out where, and each sends what the other lacks.

Promise: nodes that keep reaching each other end up with the same records and rumors.

A node that has just started may know a stale world, in which a removed stack is still wanted and its peers
look dead. It is *settled* once it has synced with a settled peer or with every member, or has waited in vain.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from random import Random

from fogorch.errors import ProtocolError
from fogorch.rpc import calls
from fogorch.rpc.messages import Differences, News, RecordVersion, Summary, Wanted
from fogorch.security.signing import HASH_WORDS
from node_agent.clock import Clock, sleep
from node_agent.gossip import broadcast
from node_agent.gossip.broadcast import Gossip
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.digests import BUCKETS, checksum, is_checksum_of
from node_agent.store.opaque import Opaque
from node_agent.store.records import Entry, RecordStore, turn_of
from node_agent.transport.peers import Peers

_SETTLING_FANOUT = 3


@dataclass(eq=False, repr=False)
class AntiEntropy:
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _gossip: Gossip

    def __post_init__(self) -> None:
        self.settled = False
        self.became_settled: Signal[[]] = Signal()
        self.caught_up: Signal[[str]] = Signal()
        """Emitted with a node's name once this node has every record that the other had."""
        self._busy: set[str] = set()
        self._synced_with = {self._membership.me}
        self._not_before = 0.0

    @property
    def digest(self) -> int:
        return checksum(self._state, self._salt)

    def notice(self, node: str, digest: int) -> None:
        """Syncs with a node whose digest differs, though not more often than the timing allows."""
        now = self._clock.now()
        if now >= self._not_before and not is_checksum_of(self._state, digest):
            self._not_before = now + self._timing.sync_interval_s * (1 + self._membership.lag)
            self.start(node)
            # Such a node passes on only some records, so it must not be this one's only link.
            if self._gossip.is_first_release(node) and (others := self._upgraded_peers):
                self.start(self._rng.choice(others))

    async def settle(self) -> None:
        deadline = self._clock.now() + self._timing.settle_s
        while not self.settled:
            others = [node for node in self._membership.members if node not in self._synced_with]
            if not others or self._clock.now() >= deadline:
                self._settle()
                return
            for node in self._rng.sample(others, min(_SETTLING_FANOUT, len(others))):
                self.start(node)
            await sleep(self._timing.probe_interval_s)

    def start(self, node: str) -> None:
        if node not in self._busy:
            self._busy.add(node)
            self._routines.spawn(self._sync(node)).add_done_callback(lambda _: self._busy.discard(node))

    async def on_compare(self, caller: str, summary: Summary) -> Differences:
        if len(summary.buckets) != BUCKETS:
            raise ProtocolError(f"a summary has {BUCKETS} buckets, not {len(summary.buckets)}")
        self._gossip.absorb(News(rumors=summary.rumors), caller)
        leaves = self._records.tree.leaves
        buckets = tuple(i for i in range(BUCKETS) if not is_checksum_of(leaves[i], summary.buckets[i]))
        entries, is_old = self._records.tree.entries_in(buckets), self._gossip.is_first_release(caller)
        if is_old:
            entries = (e for e in entries if not e.protocol and not isinstance(e.record, Opaque))
        # Release 0.1.0 orders by the first word of a hash, and would take a longer order for a higher one.
        end = 1 - HASH_WORDS if is_old or caller not in self._membership.members else None
        versions = (RecordVersion(entry.key, entry.order[:end]) for entry in entries)
        return Differences(buckets, tuple(versions), self._membership.rumors(), self.settled)

    async def on_fetch(self, caller: str, wanted: Wanted) -> News:
        entries = self._records.entries
        return News(next(broadcast.pages(entries[key].signed for key in wanted.keys if key in entries)))

    @property
    def _state(self) -> bytes:
        return self._records.digest + self._membership.digest.to_bytes(8)

    @property
    def _upgraded_peers(self) -> list[str]:
        others = (node for node in self._membership.alive if node != self._membership.me)
        return [node for node in others if not self._gossip.is_first_release(node)]

    @property
    def _salt(self) -> int:
        return round(1000 * self._clock.now())

    def _settle(self) -> None:
        if not self.settled:
            self.settled = True
            self._synced_with.clear()
            self.became_settled.emit()

    async def _sync(self, node: str) -> None:
        checksums = tuple(checksum(leaf, self._salt) for leaf in self._records.tree.leaves)
        summary = Summary(checksums, self._membership.rumors())
        timeout_s = self._peers.timeout_s(broadcast.PAGE_BYTES)
        theirs = await self._peers.try_call(node, calls.COMPARE, summary, timeout_s / 4, patient=True)
        if not theirs:
            return
        self._gossip.absorb(News(rumors=theirs.rumors), node)
        their_order = {version.key: version.order for version in theirs.versions}
        # A record has one hash, but two keys if only one of the nodes can read it.
        ours = {entry.order[-HASH_WORDS:] for entry in self._records.tree.entries_in(theirs.buckets)}
        wanted = self._behind(
            {k: order for k, order in their_order.items() if order[-HASH_WORDS:] not in ours}
        )
        while wanted:
            question = Wanted(tuple(wanted))
            news = await self._peers.try_call(node, calls.FETCH, question, timeout_s, patient=True)
            if not news or not news.records:
                return
            # The rumors are applied again, for members whose node records have only now arrived.
            self._gossip.absorb(News(news.records, theirs.rumors), node)
            wanted = self._behind({key: their_order[key] for key in wanted[len(news.records) :]})
        self.caught_up.emit(node)
        if not self.settled:
            self._synced_with.add(node)
            if theirs.settled or self._synced_with >= self._membership.members.keys():
                self._settle()
        if ahead := _ahead(self._records.tree.entries_in(theirs.buckets), their_order):
            await self._gossip.push(node, [entry.signed for entry in ahead])

    def _behind(self, their_order: dict[str, tuple[int, ...]]) -> list[str]:
        entries = self._records.entries
        keys = [key for key, order in their_order.items() if key not in entries or order > entries[key].order]
        return sorted(keys, key=lambda key: turn_of(key.partition("/")[0]))


def _ahead(ours: Iterable[Entry], their_order: Mapping[str, tuple[int, ...]]) -> list[Entry]:
    """Their orders may end before the hash does."""
    theirs = {order[-HASH_WORDS:] for order in their_order.values()}
    unseen = (entry for entry in ours if entry.order[-HASH_WORDS:] not in theirs)
    return [e for e in unseen if not (order := their_order.get(e.key)) or e.order[: len(order)] > order]
