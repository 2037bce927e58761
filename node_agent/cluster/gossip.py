"""Spreads news at once: each node passes what it has not seen before to its neighbours, in batches.

This is fast and promises nothing. What it loses, `sync` repairs.
"""

from collections.abc import Iterable, Iterator

from fogorch.core import calls
from fogorch.core.members import Rumor
from fogorch.core.messages import News, Nothing
from fogorch.core.signing import Signed
from node_agent.clock import Wakeup
from node_agent.cluster.knowledge import Knowledge
from node_agent.cluster.ledger import Entry

PAGE_BYTES = 256 * 1024
_SLOWEST_BYTES_PER_S = 16 * 1024
_RECORD_RINGS = 2
"""One reaches everyone, and the second makes that quick and gets round a dead node. Rumors take all."""


class Gossip:
    def __init__(self, knowledge: Knowledge) -> None:
        self._k = knowledge
        self._records: dict[str, tuple[Signed, str]] = {}
        self._rumors: dict[str, tuple[Rumor, str]] = {}
        self._waiting = Wakeup()
        knowledge.ledger.on_entry.append(self._queue_record)
        knowledge.membership.on_rumor.append(self._queue_rumor)
        knowledge.router.add(calls.PUSH, self._on_push)

    async def run(self) -> None:
        k = self._k
        while True:
            await k.clock.wait(self._waiting)
            records, self._records = self._records.values(), {}
            rumors, self._rumors = self._rumors.values(), {}
            size = size_of([signed for signed, _ in records])
            timeout_s = transfer_timeout_s(k, size)
            for ring, node in enumerate(k.membership.neighbours):
                unseen = tuple([s for s, source in records if source != node]) if ring < _RECORD_RINGS else ()
                unheard = tuple([rumor for rumor, source in rumors if source != node]) if rumors else ()
                if size > PAGE_BYTES and (unseen or unheard):
                    k.routines.spawn(push(k, node, unseen, unheard))
                elif unseen or unheard:
                    k.routines.let_go(
                        k.transport.call(k.peer(node), calls.PUSH, News(unseen, unheard), timeout_s)
                    )
            await k.clock.sleep(k.timing.gossip_interval_s)

    async def _on_push(self, caller: str, news: News) -> Nothing:
        absorb(self._k, news, caller)
        return Nothing()

    def _queue_record(self, entry: Entry, source: str) -> None:
        self._records[entry.key] = (entry.signed, source)
        self._waiting.set()

    def _queue_rumor(self, rumor: Rumor, source: str) -> None:
        self._rumors[rumor.node] = (rumor, source)
        self._waiting.set()


def absorb(k: Knowledge, news: News, source: str) -> None:
    k.ledger.receive(news.records, source)
    for rumor in news.rumors:
        k.membership.hear(rumor, k.clock.now(), source)


async def push(k: Knowledge, node: str, records: Iterable[Signed], rumors: tuple[Rumor, ...] = ()) -> None:
    for page in pages(records):
        if not await k.try_call(node, calls.PUSH, News(page, rumors), transfer_timeout_s(k, size_of(page))):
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
