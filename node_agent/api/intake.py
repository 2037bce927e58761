"""Accepts users' signed records, and acknowledges them once they would survive the loss of this node.

No node acts on a record, or passes it on, before some disk holds it. If no disk takes it, it has no effect.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fogorch.errors import DeniedError, InputError, StoreError
from fogorch.records.bindings import Binding
from fogorch.records.invitations import Invitation
from fogorch.records.members import NodeLabels
from fogorch.records.requests import MAX_REQUEST_BYTES, Request
from fogorch.records.revocations import Revocation
from fogorch.records.rollouts import PastVersion
from fogorch.records.taints import TaintOrder
from fogorch.records.zones import HomeRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Stored
from fogorch.security.identity import USERS, Role
from fogorch.security.signing import Verified
from fogorch.spec.ranking import rank
from fogorch.spec.resources import format_size
from node_agent.api.audit import Audit
from node_agent.api.protocols import ProtocolCheck
from node_agent.api.quotas import Quotas
from node_agent.gossip import broadcast
from node_agent.membership.members import Membership
from node_agent.store.event_log import EventLog
from node_agent.store.keyring import Keyring
from node_agent.store.records import Entry, RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.transport.peers import Peers
from node_agent.zones.homes import HomeLocator

COPIES = 3
_WAVES = (COPIES - 1, 8)


@dataclass(eq=False, repr=False)
class Intake:
    _keyring: Keyring
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _homes: HomeLocator
    _quotas: Quotas
    _protocols: ProtocolCheck
    _audit: Audit

    def __post_init__(self) -> None:
        self._accepted: dict[str, int] = {}
        self._provider_locks: dict[str, asyncio.Lock] = {}

    async def store(self, entries: Sequence[Entry], news: News, source: str = "") -> int:
        """Adds the entries to the record store, and returns how many nodes have `news` on their disks."""

        async def keep_here() -> bool:
            with suppress(StoreError):
                await self._records.keep(entries, source)
                return True
            return False

        here, elsewhere = await asyncio.gather(keep_here(), self._replicate(news, self._holders(entries[0])))
        if not here and not elsewhere:
            raise StoreError(
                f"no node could store this: {self._buffer.failure}; it has no effect, unless a node "
                "that did not answer has stored it"
            )
        if not here:
            for entry in entries:
                self._records.add(entry, source)
        return here + elsewhere

    async def on_submit(self, caller: str, news: News) -> Stored:
        """A provider's changes take turns, or two could each be given what is left of its quota."""
        request = next((signed for signed in news.records if signed.is_a(Request)), None)
        author = request and self._keyring.trust.holder_of(request.certificate)
        if not author or author.role is not Role.PROVIDER:
            return await self._accept(news)
        async with self._provider_locks.setdefault(author.name, asyncio.Lock()):
            return await self._accept(news)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        """Reports that a version which this node accepted has lost to another, unless it missed some."""
        if old and self._accepted.pop(old.key, None) == old.digest:
            stack, counter = old.record.stack.name, old.record.counter
            if new.record.parent != old.digest and new.record.counter <= counter + 1:
                winner = f"one that {new.author.name} made without seeing it"
                self._events.record("superseded", f"version {counter} of {stack} lost to {winner}", stack)

    async def on_store(self, caller: str, news: News) -> News:
        entries = [self._records.verify_any(signed) for signed in news.records]
        for audited in news.audit_entries[: len(entries)]:
            self._audit.keep(audited)
        await self._records.keep(entries, caller)
        outdated = (entry.key for entry in entries if self._order_now(entry) > entry.order)
        return News(tuple(self._records.entries[key].signed for key in outdated))

    async def _accept(self, news: News) -> Stored:
        if not news.records or any(len(signed.payload) > MAX_REQUEST_BYTES for signed in news.records):
            raise InputError(f"a request must hold between 1 byte and {format_size(MAX_REQUEST_BYTES)}")
        entries = [self._records.verify(signed) for signed in news.records]
        if any(entry.author.role not in USERS for entry in entries):
            raise DeniedError("only records that a user signed can be submitted")
        for signed in (signed for signed in news.records if signed.is_a(Revocation)):
            self._records.vouch(Revocation, signed)  # From a peer, even a revoked key's must be taken.
        requests: list[Verified[Any]] = [entry for entry in entries if isinstance(entry.record, Request)]
        zone, instances = self._records.zone, self._records.instances
        for request in (entry.record for entry in requests):
            held = instances.get(request.stack.name)
            if request.home != zone or (held and held.home != zone):
                raise InputError(f"zone {zone} is not the home of {request.stack.name}")
        await self._protocols.check(entries)
        await self._quotas.check(entries)
        founded = [entry for entry in requests if entry.record.stack.name not in instances]
        fresh = [entry for entry in entries if entry.order > self._order_now(entry)]
        for entry in entries:
            self._notice_clash(entry.record)
        news = News(news.records, audit_entries=tuple(filter(None, map(self._audit.record_entry, fresh))))
        try:
            copies = await self.store(entries, news)
        except StoreError:
            for first in news.audit_entries[:1]:
                what = "was told that no node could store that"
                self._audit.record(first.user, "not-stored", what, first.stack)
            raise
        self._accepted |= {entry.key: entry.digest for entry in fresh if isinstance(entry.record, Request)}
        for new in founded:
            await self._homes.announce(new)
        return Stored(copies, superseded=any(map(self._has_lost, entries)))

    def _notice_clash(self, record: object) -> None:
        if not isinstance(record, HomeRecord):
            return
        if (kept := self._records.get(HomeRecord, record.key)) and kept.record != record:
            zones, stack = f"zones {kept.record.zone} and {record.zone}", record.stack
            self._events.record("name-clash", f"{zones} each have a stack {stack} of their own", stack)

    def _order_now(self, entry: Entry) -> tuple[int, ...]:
        held = self._records.entries.get(entry.key)
        return held.order if held else ()

    def _has_lost(self, entry: Entry) -> bool:
        held = self._records.entries.get(entry.key)
        mine, now = entry.record, held.record if held else None
        if isinstance(mine, Binding) and isinstance(now, Binding):
            return (mine.moves, mine.node) != (now.moves, now.node)  # It may have gone on to its next stage.
        return mine != now and not isinstance(mine, PastVersion)

    def _holders(self, entry: Entry) -> list[str]:
        """Puts the nodes that must act on the record first."""
        record, members = entry.record, self._membership.members
        nodes = holders_of(record.stack.name if isinstance(record, Request) else record.key, self._membership)
        if isinstance(record, Invitation | Revocation):
            nodes.sort(key=lambda node: not members[node].identity.signer)
        if isinstance(record, TaintOrder | NodeLabels):
            nodes.sort(key=lambda node: node != record.node)
        return nodes

    async def _replicate(self, news: News, nodes: list[str]) -> int:
        """Asks ever more nodes at once, so that even a zone that is all out of reach takes little time."""
        copies = 0
        timeout_s = self._peers.timeout_s(broadcast.size_of(news.records))
        for size in (*_WAVES, len(nodes)):
            wave, nodes = nodes[:size], nodes[size:]
            for node, newer in (
                await self._peers.try_each(wave, calls.STORE_RECORDS, news, timeout_s)
            ).items():
                self._records.receive(newer.records, node)
                copies += 1
            if copies >= COPIES - 1:
                break
        return copies


def holders_of(key: str, membership: Membership) -> list[str]:
    """Returns the other nodes in the order in which they are asked to store a record, or to read it back."""
    return membership.alive_first(rank(key, (node for node in membership.present if node != membership.me)))
