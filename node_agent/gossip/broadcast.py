"""Spreads news: each node passes what it has not seen before to its neighbours, in batches.

A new stack's request and a host's tasks go straight to the steward. So their first hop here waits a moment,
and they cross the zone together, after the auction. The more records there are, the longer they gather.
Rumors never wait for them. This promises nothing: what it loses, `sync` repairs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from fogorch.records.members import Rumor
from fogorch.records.requests import Request
from fogorch.records.tasks import TaskList
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing
from fogorch.security.signing import Signed
from node_agent.clock import Wakeup
from node_agent.membership.knowledge import Knowledge
from node_agent.store.records import Entry

PAGE_BYTES = 256 * 1024
_SLOWEST_BYTES_PER_S = 16 * 1024
_RECORD_RINGS = 2
"""One reaches everyone, and the second makes that quick and gets round a dead node. Rumors take all."""
_FIRST_HOP, _LONGEST_GATHERING = 2, 10
"""In gossip intervals."""

_Kind = Literal["records", "rumors"]


class Gossip:
    def __init__(self, knowledge: Knowledge) -> None:
        self._k = knowledge
        self._records: dict[str, tuple[Signed, str]] = {}
        self._rumors: dict[str, tuple[Rumor, str]] = {}
        self._outboxes: dict[tuple[str, _Kind], dict[str, Any]] = {}
        self._waiting = Wakeup()
        self._due_at = math.inf
        self._rested_at = 0.0
        knowledge.records.on_entry.append(self._queue_record)
        knowledge.membership.on_rumor.append(self._queue_rumor)
        knowledge.router.add(calls.PUSH, self._on_push)

    async def run(self) -> None:
        k = self._k
        while True:
            while not self._rumors and k.clock.now() < self._due_at:
                await k.clock.wait(self._waiting, until=self._due_at if self._records else None)
            self._waiting.clear()
            self._due_at = math.inf
            self._rested_at = (
                k.clock.now() + min(len(self._records), _LONGEST_GATHERING) * k.timing.gossip_interval_s
            )
            records, self._records = self._records, {}
            rumors, self._rumors = self._rumors, {}
            for ring, node in enumerate(k.membership.neighbours):
                self._post(node, "rumors", rumors)
                if ring < _RECORD_RINGS:
                    self._post(node, "records", records)
            await k.clock.sleep(k.timing.gossip_interval_s)

    def _post(self, node: str, kind: _Kind, news: Mapping[str, tuple[object, str]]) -> None:
        if unheard := {key: item for key, (item, source) in news.items() if source != node}:
            if (node, kind) not in self._outboxes:
                self._k.routines.spawn(self._deliver(node, kind))
            self._outboxes.setdefault((node, kind), {}).update(unheard)

    async def _deliver(self, node: str, kind: _Kind) -> None:
        """One push of each kind at a time, so a neighbour that is slow gets fewer."""
        try:
            while items := tuple(self._outboxes[node, kind].values()):
                self._outboxes[node, kind] = {}
                records, rumors = (items, ()) if kind == "records" else ((), items)
                await push(self._k, node, records, rumors, patient=True)
        finally:
            del self._outboxes[node, kind]

    async def _on_push(self, caller: str, news: News) -> Nothing:
        absorb(self._k, news, caller)
        if news.records and self._records:
            self._send_by(self._rested_at)
        return Nothing()

    def _queue_record(self, entry: Entry, source: str) -> None:
        self._records[entry.key] = (entry.signed, source)
        k, record = self._k, entry.record
        is_new_stack = isinstance(record, Request) and (record.counter, record.home) == (1, k.zone)
        can_wait = is_new_stack or isinstance(record, TaskList)
        self._send_by(k.clock.now() + can_wait * _FIRST_HOP * k.timing.gossip_interval_s)

    def _queue_rumor(self, rumor: Rumor, source: str) -> None:
        self._rumors[rumor.node] = (rumor, source)
        self._waiting.set()

    def _send_by(self, time: float) -> None:
        if (time := max(time, self._rested_at)) < self._due_at:
            self._due_at = time
            self._waiting.set()


def absorb(k: Knowledge, news: News, source: str) -> None:
    k.records.receive(news.records, source)
    for rumor in news.rumors:
        k.membership.hear(rumor, k.clock.now(), source)


async def push(
    k: Knowledge,
    node: str,
    records: Iterable[Signed],
    rumors: tuple[Rumor, ...] = (),
    *,
    patient: bool = False,
) -> None:
    for page in pages(records):
        timeout_s = transfer_timeout_s(k, size_of(page))
        if not await k.try_call(node, calls.PUSH, News(page, rumors), timeout_s, patient=patient):
            return
        rumors = ()


def pages(records: Iterable[Signed]) -> Iterator[tuple[Signed, ...]]:
    """At least one page, which may be empty. The last record of each may run over the size."""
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


def transfer_timeout_s(k: Knowledge, size_bytes: int) -> float:
    """Long enough for a slow link: a fixed deadline would keep a large record out for good."""
    return k.timing.call_timeout_s + size_bytes / _SLOWEST_BYTES_PER_S
