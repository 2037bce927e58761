"""A stack's steward at home takes its updates forward, or back.

All that it has decided is in the stack's rollout, so the next steward carries on from there. Each side of a
partition paces the copies that it sees. A copy that comes back after the update is over changes at once.
"""

import math
from contextlib import suppress

from fogorch.errors import StoreError
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import Course, GroupUpdate, Rollout, rollout_key
from node_agent.membership.knowledge import Knowledge
from node_agent.rollout import pacing
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.loops import LoopState, StackLoops
from node_agent.scheduler.status_exchange import StatusExchange
from node_agent.scheduler.steward import Steward

_LONGEST_PAUSE = 1
"""In the zone's pauses between auctions."""
_KINDS = {Course.FORWARD: "rolled-out", Course.PAUSED: "paused", Course.BACK: "rolled-back"}


class RolloutController:
    def __init__(self, knowledge: Knowledge, steward: Steward, exchange: StatusExchange) -> None:
        self._k = knowledge
        self._steward = steward
        self._exchange = exchange
        self._loops = StackLoops(knowledge, exchange, self._is_needed, self._tend, _LONGEST_PAUSE)
        steward.on_review.append(self._loops.review)

    def _is_needed(self, stack: str) -> bool:
        k = self._k
        return (
            any(update.is_moving for update in k.records.updates_of(stack))
            and k.records.requests[stack].record.home == k.zone
            and self._steward.is_in_charge(stack)
        )

    async def _tend(self, loop: LoopState) -> bool:
        k, stack = self._k, loop.stack
        followers = Instance(k.records, k.records.requests[stack].record).assignment.followers
        _, lost = await self._loops.confer(loop, followers)
        exchange = [loop.statuses.get(zone) for zone in followers if zone not in lost]
        if not all(exchange):
            return False
        copies = [
            copy for each in (self._exchange.own(stack), *filter(None, exchange)) for copy in each.copies
        ]
        request, old, now = k.records.requests[stack], k.records.updates_of(stack), k.clock.now()
        signed, new = k.records.get(Request, request_key(stack)) or request, []
        for update, earlier in zip(old, request.record.earlier, strict=True):
            if update.is_moving and (group := request.record.stack.group(update.group)):
                pace, own = (
                    k.records.pace_of(stack, update),
                    [c for c in copies if c.task.group == group.name],
                )
                # A new steward cannot tell when the last batch ended.
                has_begun = any(copy.task.revision == group.revision for copy in own)
                busy_at = loop.busy_at.get(group.name, math.inf if has_begun else -math.inf)
                failed = signed.record.stack.group(group.name) if update.course is Course.BACK else None
                update, is_busy = pacing.advance(
                    update, group, failed or earlier, pace, own, is_rested=now - busy_at >= pace.delay_s
                )
                # The pause runs from when a batch is first seen to be over.
                loop.busy_at[group.name] = math.inf if is_busy else min(now, busy_at)
            new.append(update)
        if tuple(new) != old:
            last = k.records.get(Rollout, rollout_key(stack))
            number = last.record.number + 1 if last and last.record.digest == request.digest else 1
            with suppress(StoreError):
                await k.records.promise(
                    [Rollout(stack, request.record.counter, request.digest, number, tuple(new))]
                )
                for before, after in zip(old, new, strict=True):
                    self._record(stack, request.record.counter, before, after)
                return k.records.updates_of(stack) != old
        return False

    def _record(self, stack: str, version: int, before: GroupUpdate, after: GroupUpdate) -> None:
        if (before.course, before.is_over) != (after.course, after.is_over):
            self._k.events.record(
                _KINDS[after.course], f"version {version} of {stack}/{after.group}: {after}", stack
            )
