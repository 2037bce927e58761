"""Takes users' signed records in, and acknowledges them once they would survive this node.

No node acts on one, or passes it on, before some disk holds it. One that no disk takes has no effect.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fogorch.errors import DeniedError, InputError, StoreError
from fogorch.records.bindings import Binding
from fogorch.records.invitations import Invitation
from fogorch.records.members import Liveness, NodeLabels
from fogorch.records.requests import MAX_REQUEST_BYTES, Request, request_key
from fogorch.records.revocations import Revocation
from fogorch.records.rollouts import PastVersion, Rollout, rollout_key
from fogorch.records.taints import TaintOrder
from fogorch.records.tasks import SOUND
from fogorch.records.zones import HomeRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing, Query, StackRecords, Stored, Wanted
from fogorch.security.identity import USERS, Role
from fogorch.security.signing import Verified
from fogorch.spec.ranking import rank
from fogorch.spec.resources import format_size
from fogorch.spec.versions import too_old
from node_agent.api.audit import Audit
from node_agent.api.quotas import Quotas
from node_agent.gossip import broadcast
from node_agent.gossip.broadcast import Gossip
from node_agent.membership.members import Membership
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.keyring import Keyring
from node_agent.store.records import Entry, RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.transport.peers import Peers
from node_agent.zones.homes import HomeLocator

COPIES = 3
_WAVES = (COPIES - 1, 8)


@dataclass(eq=False, repr=False)
class Intake:
    _me: str
    _zone: str
    _keyring: Keyring
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _instances: Instances
    _zone_tasks: ZoneTasks
    _membership: Membership
    _peers: Peers
    _gossip: Gossip
    _homes: HomeLocator
    _quotas: Quotas
    _audit: Audit

    def __post_init__(self) -> None:
        self._taken_in: dict[str, int] = {}
        self._turns: dict[str, asyncio.Lock] = {}

    async def secure(self, entries: Sequence[Entry], news: News, source: str = "") -> int:
        """Adds the entries to the record store, and returns how many nodes have `news` on their disks."""

        async def keep_here() -> bool:
            with suppress(StoreError):
                await self._records.keep(entries, source)
                return True
            return False

        here, elsewhere = await asyncio.gather(keep_here(), self._replicate(news, self._keepers(entries[0])))
        if not here and not elsewhere:
            raise StoreError(
                f"no node could store this: {self._buffer.failure}; it has no effect, unless a node "
                "that did not answer has stored it"
            )
        for entry in () if here else entries:
            self._records.add(entry, source)
        return here + elsewhere

    async def on_submit(self, caller: str, news: News) -> Stored:
        """A provider's changes take turns, or two could each be given what is left of its quota."""
        request = next((signed for signed in news.records if signed.is_a(Request)), None)
        author = request and self._keyring.trust.holder_of(request.certificate)
        if not author or author.role is not Role.PROVIDER:
            return await self._take_in(news)
        async with self._turns.setdefault(author.name, asyncio.Lock()):
            return await self._take_in(news)

    async def _take_in(self, news: News) -> Stored:
        if not news.records or any(len(signed.payload) > MAX_REQUEST_BYTES for signed in news.records):
            raise InputError(f"a request must hold between 1 byte and {format_size(MAX_REQUEST_BYTES)}")
        entries = [self._records.verify(signed) for signed in news.records]
        if any(entry.author.role not in USERS for entry in entries):
            raise DeniedError("only records that a user signed can be submitted")
        for signed in (signed for signed in news.records if signed.is_a(Revocation)):
            self._records.vouch(Revocation, signed)  # From a peer, even a revoked key's must be taken.
        requests: list[Verified[Any]] = [entry for entry in entries if isinstance(entry.record, Request)]
        for request in (entry.record for entry in requests):
            held = self._instances.get(request.stack.name)
            if request.home != self._zone or (held and held.home != self._zone):
                raise InputError(f"zone {self._zone} is not the home of {request.stack.name}")
        self._check_protocol(entries)
        await self._quotas.check(entries)
        founded = [entry for entry in requests if entry.record.stack.name not in self._instances]
        fresh = [entry for entry in entries if entry.order > self._order_now(entry)]
        for entry in entries:
            self._notice_clash(entry.record)
        news = News(news.records, audit_entries=tuple(filter(None, map(self._audit.record_entry, fresh))))
        try:
            copies = await self.secure(entries, news)
        except StoreError:
            for audited in news.audit_entries[:1]:
                self._audit.record(
                    audited.user, "not-stored", "was told that no node could store that", audited.stack
                )
            raise
        self._taken_in |= {entry.key: entry.digest for entry in fresh if isinstance(entry.record, Request)}
        for new in founded:
            await self._homes.announce(new)
        return Stored(copies, superseded=any(map(self._has_lost, entries)))

    def _check_protocol(self, entries: Sequence[Entry]) -> None:
        records = [entry.record for entry in entries]
        needed = max((each.protocol for each in records if isinstance(each, Request | Binding)), default=0)
        members = self._membership.members
        if old := sorted(name for name, member in members.items() if member.record.protocol < needed):
            raise too_old(old)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        """The node that took a version in reports its defeat, unless a gap hides what came between."""
        if old and self._taken_in.pop(old.key, None) == old.digest:
            stack, counter = old.record.stack.name, old.record.counter
            if new.record.parent != old.digest and new.record.counter <= counter + 1:
                message = (
                    f"version {counter} of {stack} lost to one that {new.author.name} made without seeing it"
                )
                self._events.record("superseded", message, stack)

    def _notice_clash(self, record: object) -> None:
        if (
            isinstance(record, HomeRecord)
            and (kept := self._records.get(HomeRecord, record.key))
            and kept.record != record
        ):
            message = (
                f"zones {kept.record.zone} and {record.zone} each have a stack {record.stack} of their own"
            )
            self._events.record("name-clash", message, record.stack)

    def _order_now(self, entry: Entry) -> tuple[int, ...]:
        held = self._records.entries.get(entry.key)
        return held.order if held else ()

    def _has_lost(self, entry: Entry) -> bool:
        held = self._records.entries.get(entry.key)
        mine, now = entry.record, held.record if held else None
        if isinstance(mine, Binding) and isinstance(now, Binding):
            return (mine.moves, mine.node) != (now.moves, now.node)  # It may have gone on to its next stage.
        return mine != now and not isinstance(mine, PastVersion)

    def _keepers(self, entry: Entry) -> list[str]:
        """The other nodes in the order to ask them: first those that must act on the record."""
        record, members = entry.record, self._membership.members
        nodes = self._reachable(record.stack.name if isinstance(record, Request) else record.key)
        if isinstance(record, Invitation | Revocation):
            nodes.sort(key=lambda node: not members[node].identity.signer)
        if isinstance(record, TaintOrder | NodeLabels):
            nodes.sort(key=lambda node: node != record.node)
        return nodes

    def _reachable(self, key: str) -> list[str]:
        membership = self._membership
        others = rank(key, (node for node in membership.present if node != self._me))
        return sorted(others, key=lambda node: membership.state_of(node) is not Liveness.ALIVE)

    async def _replicate(self, news: News, nodes: list[str]) -> int:
        """Asks ever more nodes at once, so that even a zone that is all out of reach takes little time."""
        copies = 0
        timeout_s = self._peers.timeout_s(broadcast.size_of(news.records))
        for size in (*_WAVES, len(nodes)):
            wave, nodes = nodes[:size], nodes[size:]
            replies = await asyncio.gather(
                *(self._peers.try_call(node, calls.KEEP, news, timeout_s) for node in wave)
            )
            for node, newer in zip(wave, replies, strict=True):
                if newer:
                    self._records.receive(newer.records, node)
                    copies += 1
            if copies >= COPIES - 1:
                break
        return copies

    async def on_keep(self, caller: str, news: News) -> News:
        entries = [self._records.verify(signed) for signed in news.records]
        for audited in news.audit_entries[: len(entries)]:
            self._audit.keep(audited)
        await self._records.keep(entries, caller)
        return News(
            tuple(self._records.entries[e.key].signed for e in entries if self._order_now(e) > e.order)
        )

    async def on_look_up(self, caller: str, query: Query) -> StackRecords:
        """Asks the nodes that would have stored a version first, since gossip may still be under way."""
        keepers = self._reachable(query.stack)[: COPIES - 1]
        replies = await asyncio.gather(
            *(self._peers.try_call(node, calls.READ_STACK, query) for node in keepers)
        )
        for node, reply in zip(keepers, replies, strict=True):
            if reply:
                self._records.receive(filter(None, (*reply.bindings, reply.request, reply.rollout)), node)
        return await self.on_read_stack(caller, query)

    async def on_find(self, caller: str, wanted: Wanted) -> News:
        keepers = list(
            dict.fromkeys(node for key in wanted.keys for node in self._reachable(key)[: COPIES - 1])
        )
        replies = await asyncio.gather(*(self._peers.try_call(node, calls.FETCH, wanted) for node in keepers))
        for node, reply in zip(keepers, replies, strict=True):
            self._records.receive(reply.records if reply else (), node)
        return News(
            tuple(self._records.entries[key].signed for key in wanted.keys if key in self._records.entries)
        )

    async def on_read_stack(self, caller: str, query: Query) -> StackRecords:
        broken = await self._broken(query.stack)
        request = self._records.get(Request, request_key(query.stack))
        bindings = tuple(entry.signed for entry in self._instances.bindings.get(query.stack, {}).values())
        rollout = self._records.get(Rollout, rollout_key(query.stack))
        return StackRecords(
            self._me,
            request.signed if request else None,
            bindings,
            self._zone,
            rollout=rollout.signed if rollout else None,
            broken=broken,
            protocol=self._membership.members[self._me].record.protocol,
        )

    async def _broken(self, stack: str) -> tuple[str, ...]:
        """The services with no sound copy. Their update is not guarded, so their hosts must confirm that."""
        doubted = {node for hosts in self._unsound(stack).values() for node in hosts}
        heard = await self._gossip.pull(doubted, calls.READ_TASKS, Nothing())
        return tuple(sorted(service for service, hosts in self._unsound(stack).items() if hosts <= heard))

    def _unsound(self, stack: str) -> dict[str, set[str]]:
        """With the nodes that have a copy."""
        hosts, sound = dict[str, set[str]](), set()
        for node, tasks in self._zone_tasks.of(stack).items():
            for status in (status for task in tasks if not task.stopping for status in task.services):
                hosts.setdefault(status.service, set()).add(node)
                if status.state in SOUND:
                    sound.add(status.service)
        return {service: nodes for service, nodes in hosts.items() if service not in sound}
