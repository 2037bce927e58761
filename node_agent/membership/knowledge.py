"""The knowledge that every step of the agent's loop shares."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from random import Random
from typing import TypeVar

from fogorch.errors import FogorchError, RevokedError, UnreachableError
from fogorch.records.members import NodeLabels, NodeRecord, labels_key, node_key, with_labels
from fogorch.records.users import Account, account_key
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import News
from fogorch.rpc.router import Router
from fogorch.security.grants import Grant
from fogorch.security.identity import Credentials, Role
from fogorch.security.signing import Trust, Verified
from fogorch.spec.ranking import rank
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Settings
from node_agent.store.event_log import EventLog
from node_agent.store.records import Entry, RecordStore
from node_agent.store.tables import Store
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.publisher import StatusPublisher
from node_agent.transport.interface import Peer, Transport

Q = TypeVar("Q")
R = TypeVar("R")
log = logging.getLogger(__name__)


class Knowledge:
    on_revoked: Callable[[str], None] | None = None
    """Told a node that says that this one's key is revoked."""

    def __init__(
        self,
        credentials: Credentials,
        trust: Trust,
        settings: Settings,
        clock: Clock,
        rng: Random,
        transport: Transport,
        store: Store,
    ) -> None:
        self.identity = credentials.identity
        self.me = self.identity.name
        self.zone = self.identity.zone
        self.credentials = credentials
        self.trust = trust
        timing = self.timing = settings.timing
        self.plugin = settings.plugin
        self.clock = clock
        self.rng = rng
        self.transport = transport
        self.router = Router(self.zone)
        self.for_zone = Router()
        """What is answered for this zone alone, to this node itself or through the zone client."""
        self.routines = Routines(clock)
        self.buffer = WriteBuffer(store, clock)
        self.events = EventLog(self.me, clock, self.buffer)
        self.membership = Membership(self.me, timing)
        self.records = RecordStore(trust, credentials, self.buffer)
        self.router.revoked = self.records.revoked
        self.records.watch(NodeRecord, lambda _, new: self._meet(new.record.node))
        self.records.watch(NodeLabels, lambda _, new: self._meet(new.record.node))
        self.records.on_void.append(self._part)
        self.records.load()
        self.publisher = StatusPublisher(self.me, clock, self.records, self.events, timing.gossip_interval_s)

    async def call(self, node: str, call: Call[Q, R], argument: Q, timeout_s: float | None = None) -> R:
        """Calls a member by name. A call to this node itself stays off the network."""
        if node == self.me:
            return await self.router.dispatch(call, self.identity, argument)
        if node not in self.membership.members:
            raise UnreachableError(f"{node} is not a known member")
        return await self.transport.call(
            self.peer(node), call, argument, timeout_s or self.timing.call_timeout_s
        )

    def peer(self, node: str) -> Peer:
        return Peer(node, self.membership.members[node].record.address)

    async def try_call(
        self,
        node: str,
        call: Call[Q, R],
        argument: Q,
        timeout_s: float | None = None,
        *,
        patient: bool = False,
    ) -> R | None:
        """For callers to whom a peer's silence, refusal and nonsense are all the same.

        A `patient` call waits longer while this node lags. That is for one that would otherwise be made
        again, and so add to the work. It is not for one on which a lease or a user waits.
        """
        if patient:
            timeout_s = (timeout_s or self.timing.call_timeout_s) + self.membership.grace_s
        try:
            return await self.call(node, call, argument, timeout_s)
        except FogorchError as error:
            if isinstance(error, RevokedError) and self.on_revoked:
                self.on_revoked(node)
            level = logging.DEBUG if isinstance(error, UnreachableError) else logging.WARNING
            log.log(level, "%s on %s failed: %s", call.name, node, error)
            return None

    async def ask_each(
        self, nodes: Iterable[str], call: Call[Q, R], argument: Q, timeout_s: float | None = None
    ) -> tuple[dict[str, R], tuple[str, ...]]:
        """The replies by node, and the nodes that gave none. Those known to be away are not called."""
        asked = sorted(nodes)
        present = [node for node in asked if node in self.membership.present]
        replies = await asyncio.gather(*(self.try_call(node, call, argument, timeout_s) for node in present))
        found = {node: reply for node, reply in zip(present, replies, strict=True) if reply}
        return found, tuple(node for node in asked if node not in found)

    async def refresh_tasks(self, nodes: Iterable[str], call: Call[Q, News], argument: Q) -> set[str]:
        """Has them tell their tasks, of which gossip may be old. Returns those that did."""
        replies, _ = await self.ask_each(nodes, call, argument)
        for node, news in replies.items():
            self.records.receive(news.records, node)
        return set(replies)

    def stuck_groups(self, stack: str) -> tuple[str, ...]:
        """Those with a slot that, as the stack's steward has published, every node refuses."""
        published = self.records.task_lists.get(rank(stack, self.membership.present)[0])
        delays = published.record.delays if published else ()
        return tuple(delay.group for delay in delays if delay.stack == stack and delay.is_refused)

    def provider(self, name: str) -> Account | None:
        entry = self.records.get(Account, account_key(name))
        return entry.record if entry and entry.record.role is Role.PROVIDER else None

    def grants_of(self, provider: str) -> tuple[Grant, ...]:
        account = self.provider(provider)
        return account.grants if account else ()

    def labels_of(self, node: str) -> Verified[NodeLabels] | None:
        return self.records.get(NodeLabels, labels_key(node))

    def _meet(self, node: str) -> None:
        if node_record := self.records.get(NodeRecord, node_key(node)):
            node_labels = self.labels_of(node)
            identity = (
                with_labels(node_record.author, node_labels.record) if node_labels else node_record.author
            )
            self.membership.meet(node_record.record, identity)

    def _part(self, entry: Entry) -> None:
        if isinstance(entry.record, NodeRecord):
            self.membership.forget(entry.record.node)
        elif isinstance(entry.record, NodeLabels):
            self._meet(entry.record.node)
