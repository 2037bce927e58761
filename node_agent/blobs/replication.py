"""Keeps three copies of each blob in the zone, and deletes those that no version names any more.

A blob arrives before the request that names it, and some nodes never hear of that request. So only a
stack's removal deletes its blobs at once. Any other has to go unneeded for an hour.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from fogorch.errors import FogorchError
from fogorch.records.blobs import BLOB_COPIES, BlobNames, blobs_of
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion, past_version_keys
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.security.signing import Verified
from node_agent.blobs.transfers import BlobTransfers
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.zones.client import ZoneClient

_ROUND_S = 600.0
_UNNEEDED_S = 3600.0


@dataclass(eq=False, repr=False)
class BlobReplication:
    """Its loop starts only once a stack has blobs, so until then it costs nothing."""

    _me: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _records: RecordStore
    _instances: Instances
    _transfers: BlobTransfers
    _zone_client: ZoneClient
    _in_use: Callable[[], Collection[str]]

    def __post_init__(self) -> None:
        self._blob_store = self._transfers.blob_store
        self._stacks: dict[str, bool] = {}
        """The stacks that have blobs, and whether each is marked for review."""
        self._removed_at: dict[str, float] = {}
        self._wakeup: Wakeup | None = None
        for info in self._blob_store.index.values():
            self.mark(info.audience.stack)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack
        if stack.name in self._stacks and new.record.deleted:
            self._removed_at[stack.name] = self._clock.now()
        if stack.name in self._stacks or any(group.blobs for group in stack.groups):
            self.mark(stack.name)

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if state is Liveness.LOST or before in (None, Liveness.LOST):
            for stack in self._stacks:
                self.mark(stack)

    def mark(self, stack: str) -> None:
        self._stacks[stack] = True
        if not self._wakeup:
            wakeup = self._wakeup = Wakeup()
            self._routines.keep(lambda: self._run(wakeup))
        self._wakeup.set()

    async def on_list(self, caller: str, query: Query) -> BlobNames:
        instance = self._instances.get(query.stack)
        if not instance or instance.request.deleted:
            return BlobNames(())
        past = filter(None, (self._records.get(PastVersion, key) for key in past_version_keys(query.stack)))
        specs = (instance.stack, *(entry.record.stack for entry in past))
        groups = (*instance.request.earlier, *(group for spec in specs for group in spec.groups))
        return BlobNames(tuple(blobs_of(query.stack, instance.home, groups)))

    async def _run(self, wakeup: Wakeup) -> None:
        round_at = self._clock.now() + _ROUND_S
        while True:
            await wakeup.wait(until=round_at)
            await sleep(2 * self._timing.retry_s)
            if is_due := self._clock.now() >= round_at:
                round_at = self._clock.now() + _ROUND_S
            for stack in [stack for stack, is_marked in self._stacks.items() if is_marked or is_due]:
                self._stacks[stack] = False
                is_needed = await self._fetch_copies(stack)
                if not await self._drop_unneeded(stack) and not is_needed and not self._stacks[stack]:
                    del self._stacks[stack]
                    self._removed_at.pop(stack, None)

    async def _fetch_copies(self, stack: str) -> bool:
        """Returns whether the stack has blobs."""
        instance = self._instances.get(stack)
        if not instance:
            return False
        blobs = blobs_of(stack, instance.home, (*instance.stack.groups, *instance.request.earlier))
        for name, audience in blobs.items():
            if self._me in self._transfers.eligible(audience)[:BLOB_COPIES]:
                with suppress(FogorchError):
                    await self._transfers.fetch(name, audience)
        return bool(blobs)

    async def _drop_unneeded(self, stack: str) -> bool:
        """Returns whether this node still holds a blob of the stack."""
        blob_store, clock = self._blob_store, self._clock
        homes = {name: d.audience.home for name, d in blob_store.index.items() if d.audience.stack == stack}
        for home in sorted(set(homes.values())):
            with suppress(FogorchError):
                needed = (await self._zone_client.call(home, calls.LIST_BLOBS, Query(stack))).names
                in_use, removed_at = self._in_use(), self._removed_at.get(stack, -math.inf)
                for name in (name for name in homes if homes[name] == home and name in blob_store.index):
                    wanted_at = blob_store.wanted_at.setdefault(name, clock.now())
                    if name in needed:
                        blob_store.wanted_at[name] = clock.now()
                    elif name not in in_use and wanted_at <= max(removed_at, clock.now() - _UNNEEDED_S):
                        blob_store.drop(name)
        return any(name in blob_store.index for name in homes)
