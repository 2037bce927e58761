"""Spreads news: each node passes what it has not seen before to its neighbours, in batches.

A new stack's request and a host's tasks go straight to the steward. So their first hop here waits a moment,
and they cross the zone together, after the auction. The more records there are, the longer they gather.
Rumors never wait for them. This promises nothing: what it loses, anti-entropy repairs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fogorch.codec import wire
from fogorch.records.members import Rumor
from fogorch.records.requests import Request
from fogorch.records.tasks import TaskList
from fogorch.rpc import calls
from fogorch.rpc.calls import Call, Q
from fogorch.rpc.messages import News, Nothing
from fogorch.security.signing import Signed
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.records import Entry, RecordStore
from node_agent.transport.peers import Peers

PAGE_BYTES = 256 * 1024
_RECORD_RINGS = 2
"""One ring reaches every node. The second makes that quick and gets round a dead node. Rumors use all."""
_FIRST_HOP, _LONGEST_GATHERING = 2, 10
"""In gossip intervals."""

_Kind = Literal["records", "rumors"]


@dataclass(eq=False, repr=False)
class Gossip:
    _zone: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _records: RecordStore
    _membership: Membership
    _peers: Peers

    def __post_init__(self) -> None:
        self._queued: dict[str, tuple[Signed, str]] = {}
        self._rumors: dict[str, tuple[Rumor, str]] = {}
        self._outboxes: dict[tuple[str, _Kind], dict[str, Any]] = {}
        self._waiting = Wakeup()
        self._due_at = math.inf
        self._not_before = 0.0

    async def run(self) -> None:
        while True:
            while not self._rumors and self._clock.now() < self._due_at:
                await self._waiting.wait(until=self._due_at if self._queued else None)
            self._waiting.clear()
            self._due_at = math.inf
            intervals = min(len(self._queued), _LONGEST_GATHERING)
            self._not_before = self._clock.now() + intervals * self._timing.gossip_interval_s
            records, self._queued = self._queued, {}
            rumors, self._rumors = self._rumors, {}
            for ring, node in enumerate(self._membership.neighbours):
                self._post(node, "rumors", rumors)
                if ring < _RECORD_RINGS:
                    self._post(node, "records", records)
            await sleep(self._timing.gossip_interval_s)

    def absorb(self, news: News, source: str) -> None:
        self._records.receive(news.records, source)
        for rumor in (rumor for rumor in news.rumors if wire.is_known(rumor.liveness)):
            self._membership.hear(rumor, self._clock.now(), source)

    def is_first_release(self, node: str) -> bool:
        """A node of release 0.1.0 refuses every record that states a protocol, so it is offered none."""
        member = self._membership.members.get(node)
        return member is not None and not member.record.protocol

    async def push(
        self, node: str, records: Iterable[Signed], rumors: tuple[Rumor, ...] = (), *, patient: bool = False
    ) -> None:
        if self.is_first_release(node):
            records = (signed for signed in records if not ((header := signed.header) and header.protocol))
        for page in (page for page in pages(records) if page or rumors):
            news, timeout_s = News(page, rumors), self._peers.timeout_s(size_of(page))
            if not await self._peers.try_call(node, calls.PUSH, news, timeout_s, patient=patient):
                return
            rumors = ()

    async def pull(self, nodes: Iterable[str], call: Call[Q, News], argument: Q) -> set[str]:
        """Fetches records that gossip may not have brought yet, and returns the nodes that answered."""
        replies, _ = await self._peers.ask_each(nodes, call, argument)
        for node, news in replies.items():
            self._records.receive(news.records, node)
        return set(replies)

    async def on_push(self, caller: str, news: News) -> Nothing:
        self.absorb(news, caller)
        if news.records and self._queued:
            self._send_by(self._not_before)
        return Nothing()

    def queue_record(self, entry: Entry, source: str) -> None:
        self._queued[entry.key] = (entry.signed, source)
        record = entry.record
        is_new_stack = isinstance(record, Request) and (record.counter, record.home) == (1, self._zone)
        intervals = _FIRST_HOP if is_new_stack or isinstance(record, TaskList) else 0
        self._send_by(self._clock.now() + intervals * self._timing.gossip_interval_s)

    def queue_rumor(self, rumor: Rumor, source: str) -> None:
        self._rumors[rumor.node] = (rumor, source)
        self._waiting.set()

    def _post(self, node: str, kind: _Kind, news: Mapping[str, tuple[object, str]]) -> None:
        if unheard := {key: item for key, (item, source) in news.items() if source != node}:
            if (node, kind) not in self._outboxes:
                self._routines.spawn(self._deliver(node, kind))
            self._outboxes.setdefault((node, kind), {}).update(unheard)

    async def _deliver(self, node: str, kind: _Kind) -> None:
        """Sends one push of each kind at a time, so that a slow neighbour gets fewer."""
        try:
            while items := tuple(self._outboxes[node, kind].values()):
                self._outboxes[node, kind] = {}
                records, rumors = (items, ()) if kind == "records" else ((), items)
                await self.push(node, records, rumors, patient=True)
        finally:
            del self._outboxes[node, kind]

    def _send_by(self, time: float) -> None:
        if (time := max(time, self._not_before)) < self._due_at:
            self._due_at = time
            self._waiting.set()


def pages(records: Iterable[Signed]) -> Iterator[tuple[Signed, ...]]:
    """Yields at least one page, which may be empty. The last record of each may run over the size."""
    page: list[Signed] = []
    size = 0
    for signed in records:
        if size >= PAGE_BYTES:
            yield tuple(page)
            page, size = [], 0
        page.append(signed)
        size += size_of([signed])
    yield tuple(page)


def size_of(records: Iterable[Signed]) -> int:
    return sum(len(signed.payload) + len(signed.certificate) for signed in records)
