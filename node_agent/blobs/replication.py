"""Gets what a failover would need ahead of time, and deletes what no version names any more.

In a zone that has been given a group, every node that may run it fetches its keys, and three fetch its blobs.
The home also keeps three copies of the blobs that a rollback would need.
A blob arrives before the request that names it, and some nodes never hear of that request. So only a stack's
removal deletes its blobs and keys at once. Any other has to go unneeded for an hour, by the word of its home.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from fogorch.errors import FogorchError
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bindings import Binding
from fogorch.records.blobs import Audience, BlobNames
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group
from node_agent.blobs.assigned import assigned_here, past_groups
from node_agent.blobs.holders import Holders
from node_agent.blobs.key_exchange import KeyExchange
from node_agent.blobs.key_store import KeyStore
from node_agent.blobs.store import BlobStore
from node_agent.blobs.transfers import BlobTransfers
from node_agent.clock import Clock
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.records import RecordStore
from node_agent.task_table.table import TaskTable
from node_agent.zones.client import ZoneClient

_ROUND_S = 600.0
_UNNEEDED_S = 3600.0


@dataclass(eq=False)
class _Upkeep:
    """Of one stack. The home's word on what is `needed` holds while the request has that `digest`."""

    task: asyncio.Task[None] | None = None
    groups: list[Group] = field(default_factory=list)
    wanted_at: dict[str, float] = field(default_factory=dict)
    removed_at: float = -math.inf
    needed: frozenset[str] = frozenset()
    digest: int = 0


@dataclass(eq=False, repr=False)
class BlobReplication:
    """A stack with nothing private costs nothing here."""

    _me: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _records: RecordStore
    _zone_client: ZoneClient
    _holders: Holders
    _key_exchange: KeyExchange
    _transfers: BlobTransfers
    _blob_store: BlobStore
    _keys: KeyStore
    _table: TaskTable

    def __post_init__(self) -> None:
        self._instances = self._records.instances
        self._stacks: dict[str, _Upkeep] = {}

    async def begin(self) -> None:
        for row in (*self._blob_store.index, *self._keys.index):
            self.on_wanted(*row.split("/", 1))
        if await self._blob_store.unclaimed():
            self._routines.spawn(self._drop_unclaimed())

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack
        if stack.name in self._stacks and new.record.deleted:
            self._stacks[stack.name].removed_at = self._clock.now()
        if stack.name in self._stacks or stack.secret or any(group.key_names for group in new.record.specs):
            self.mark(stack.name)

    def on_decision(self, old: object, new: Verified[ZoneAssignment] | Verified[Binding]) -> None:
        stack = new.record.stack
        if stack in self._stacks and self._stacks[stack].groups != self._assigned(stack):
            self.mark(stack)

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if state is Liveness.LOST or before in (None, Liveness.LOST, Liveness.AWAY):
            for stack in self._stacks:
                self.mark(stack)

    def on_wanted(self, stack: str, name: str) -> None:
        if stack not in self._stacks:
            self.mark(stack)
        self._stacks[stack].wanted_at[name] = self._clock.now()

    def mark(self, stack: str) -> None:
        """Begins the stack's upkeep anew. Transfers go on, for as long as they are still asked for."""
        upkeep = self._stacks.setdefault(stack, _Upkeep())
        if upkeep.task:
            upkeep.task.cancel()
        upkeep.groups = self._assigned(stack)
        upkeep.task = self._routines.spawn(self._tend(stack, upkeep))

    async def on_list(self, caller: str, query: Query) -> BlobNames:
        return BlobNames(tuple(sorted(self._current(query.stack))))

    async def _tend(self, stack: str, upkeep: _Upkeep) -> None:
        await asyncio.sleep(4 * self._timing.gossip_interval_s)  # Until then, peers may lack the request.
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(self._fetch_keys(stack))
            jobs.create_task(self._fetch_copies(stack, self._assigned, self._transfers.copy))
            jobs.create_task(self._fetch_copies(stack, self._past_groups, self._transfers.try_copy))
            jobs.create_task(self._collect(stack, upkeep))
        del self._stacks[stack]
        if self._homes(stack):
            self.mark(stack)

    async def _fetch_keys(self, stack: str) -> None:
        pause_s = self._timing.retry_s
        while lacking := self._lacking_keys(stack):
            for audience, names in lacking.items():
                with suppress(FogorchError):
                    await self._key_exchange.fetch(audience, names)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _ROUND_S)

    def _lacking_keys(self, stack: str) -> dict[Audience, list[str]]:
        lacking: dict[Audience, list[str]] = {}
        for group in self._assigned(stack):
            audience = self._audience(stack, group)
            names = [name for name in group.key_names if not self._keys.has(stack, name)]
            if names and self._holders.is_eligible(self._me, audience):
                lacking.setdefault(audience, []).extend(names)
        return lacking

    async def _fetch_copies(
        self,
        stack: str,
        groups_of: Callable[[str], list[Group]],
        copy: Callable[[str, Audience], Awaitable[None]],
    ) -> None:
        await asyncio.sleep(2 * self._timing.retry_s)
        while lacking := self._lacking_copies(stack, groups_of(stack)):
            for name, audience in lacking.items():
                with suppress(FogorchError):
                    await copy(name, audience)
            if self._lacking_copies(stack, groups_of(stack)):
                await asyncio.sleep(_ROUND_S)

    def _lacking_copies(self, stack: str, groups: list[Group]) -> dict[str, Audience]:
        audiences = ((name, self._audience(stack, group)) for group in groups for name in group.blobs)
        lacking = ((name, each) for name, each in audiences if not self._blob_store.has(stack, name))
        return {name: audience for name, audience in lacking if self._holders.is_keeper(audience)}

    async def _collect(self, stack: str, upkeep: _Upkeep) -> None:
        await asyncio.sleep(2 * self._timing.retry_s)
        while (homes := self._homes(stack)) or self._current(stack):
            for home in sorted(set(homes.values())):
                held = {name for name in homes if homes[name] == home}
                with suppress(FogorchError):
                    await self._drop_unneeded(stack, upkeep, home, held)
            if self._homes(stack) or self._current(stack):
                await asyncio.sleep(_ROUND_S)

    async def _drop_unneeded(self, stack: str, upkeep: _Upkeep, home: str, held: set[str]) -> None:
        """The home is asked only about what it has not spoken for, since links may be metered."""
        current = self._current(stack)
        digest = self._instances[stack].entry.digest if current else 0
        if not held <= current | (upkeep.needed if digest and digest == upkeep.digest else set()):
            answer = await self._zone_client.call(home, calls.LIST_BLOBS, Query(stack))
            upkeep.needed, upkeep.digest = frozenset(answer.names), digest
        now, kept = self._clock.now(), upkeep.needed | self._current(stack)
        upkeep.wanted_at |= dict.fromkeys(held & kept, now)
        specs = (spec for local in self._table.of(stack) if not local.task.stopping for spec in local.specs)
        idle = held - kept - self._table.blobs() - {name for spec in specs for name in spec.key_names}
        due = max(upkeep.removed_at, now - _UNNEEDED_S)
        if dropped := sorted(name for name in idle if upkeep.wanted_at.setdefault(name, now) <= due):
            for name in dropped:
                self._keys.drop(stack, name)
                del upkeep.wanted_at[name]
            await asyncio.shield(self._routines.spawn(self._blob_store.drop(stack, dropped)))

    async def _drop_unclaimed(self) -> None:
        await asyncio.sleep(_UNNEEDED_S)
        for stack in await self._blob_store.unclaimed():
            await self._blob_store.drop(stack, ())

    def _assigned(self, stack: str) -> list[Group]:
        instance = self._instances.get(stack)
        return assigned_here(instance) if instance and instance.takes_part else []

    def _audience(self, stack: str, group: Group) -> Audience:
        return Audience(stack, self._instances[stack].home, group.constraints)

    def _current(self, stack: str) -> set[str]:
        """What the request names, if this zone is kept up to date about it, and in the home the history."""
        instance = self._instances.get(stack)
        groups = instance.request.specs if instance and instance.takes_part else ()
        return {name for group in (*groups, *self._past_groups(stack)) for name in group.key_names}

    def _past_groups(self, stack: str) -> list[Group]:
        return past_groups(self._instances.get(stack))

    def _homes(self, stack: str) -> dict[str, str]:
        """Returns the stack's home for each blob and key of it that this node holds."""
        keys = {name: info.audience.home for name, info in self._keys.of(stack).items()}
        return keys | {name: stored.audience.home for name, stored in self._blob_store.of(stack).items()}
