"""Keeps three copies of each blob in the zone, and deletes those that no version names any more.

A blob arrives before the request that names it, and some nodes never hear of that request. So only a
stack's removal deletes its blobs at once. Any other has to go unneeded for an hour.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress

from fogorch.errors import FogorchError
from fogorch.records.blobs import KEEPERS, BlobNames, blobs_of
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import PastVersion, past_version_keys
from fogorch.rpc import calls
from fogorch.rpc.messages import Query
from fogorch.security.signing import Verified
from node_agent.blobs.transfers import BlobTransfers
from node_agent.clock import Wakeup
from node_agent.membership.knowledge import Knowledge
from node_agent.zones.client import ZoneClient

_ROUND_S = 600.0
_UNNEEDED_S = 3600.0


class BlobReplication:
    """It costs nothing until a stack has blobs."""

    def __init__(
        self,
        knowledge: Knowledge,
        transfers: BlobTransfers,
        zone_client: ZoneClient,
        in_use: Callable[[], Collection[str]],
    ) -> None:
        self._k = knowledge
        self._transfers = transfers
        self._blob_store = transfers.blob_store
        self._zone_client = zone_client
        self._in_use = in_use
        self._stacks: dict[str, bool] = {}
        """Those with blobs, and whether each needs a look."""
        self._removed_at: dict[str, float] = {}
        self._wakeup: Wakeup | None = None
        knowledge.for_zone.add(calls.LIST_BLOBS, self._on_list)
        knowledge.records.follow(Request, self._on_request)
        knowledge.membership.on_change.append(self._on_member)
        self._blob_store.on_put.append(self._mark)
        for info in self._blob_store.index.values():
            self._mark(info.audience.stack)

    def _on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack
        if stack.name in self._stacks and new.record.deleted:
            self._removed_at[stack.name] = self._k.clock.now()
        if stack.name in self._stacks or any(group.blobs for group in stack.groups):
            self._mark(stack.name)

    def _on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if state is Liveness.LOST or before in (None, Liveness.LOST):
            for stack in self._stacks:
                self._mark(stack)

    def _mark(self, stack: str) -> None:
        self._stacks[stack] = True
        if not self._wakeup:
            wakeup = self._wakeup = Wakeup()
            self._k.routines.keep(lambda: self._run(wakeup))
        self._wakeup.set()

    async def _run(self, wakeup: Wakeup) -> None:
        k = self._k
        round_at = k.clock.now() + _ROUND_S
        while True:
            await k.clock.wait(wakeup, until=round_at)
            await k.clock.sleep(2 * k.timing.retry_s)
            if is_due := k.clock.now() >= round_at:
                round_at = k.clock.now() + _ROUND_S
            for stack in [stack for stack, is_marked in self._stacks.items() if is_marked or is_due]:
                self._stacks[stack] = False
                is_needed = await self._stock(stack)
                if not await self._sweep(stack) and not is_needed and not self._stacks[stack]:
                    del self._stacks[stack]
                    self._removed_at.pop(stack, None)

    async def _stock(self, stack: str) -> bool:
        """Returns whether the stack has blobs."""
        entry = self._k.records.requests.get(stack)
        groups = (*entry.record.stack.groups, *entry.record.earlier) if entry else ()
        blobs = blobs_of(stack, entry.record.home, groups) if entry else {}
        for name, audience in blobs.items():
            if self._k.me in self._transfers.eligible(audience)[:KEEPERS]:
                with suppress(FogorchError):
                    await self._transfers.fetch(name, audience)
        return bool(blobs)

    async def _sweep(self, stack: str) -> bool:
        """Returns whether any is left."""
        blob_store, clock = self._blob_store, self._k.clock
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

    async def _on_list(self, caller: str, query: Query) -> BlobNames:
        store = self._k.records
        request = store.requests.get(query.stack)
        if not request or request.record.deleted:
            return BlobNames(())
        past = filter(None, (store.get(PastVersion, key) for key in past_version_keys(query.stack)))
        specs = (request.record.stack, *(entry.record.stack for entry in past))
        groups = (*request.record.earlier, *(group for spec in specs for group in spec.groups))
        return BlobNames(tuple(blobs_of(query.stack, request.record.home, groups)))
