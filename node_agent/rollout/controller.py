"""A stack's steward at home takes its updates forward, or back.

All that it has decided is in the stack's rollout, so the next steward carries on from there. Each side of a
partition paces the copies that it sees. A copy that comes back after the update is over changes at once.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from fogorch.errors import StoreError
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import Direction, GroupUpdate, Rollout, rollout_key
from node_agent.rollout import pacing
from node_agent.scheduler.loops import InstanceLoops, LoopState
from node_agent.scheduler.steward import Steward
from node_agent.store.event_log import EventLog
from node_agent.store.instances import SignedInstance
from node_agent.store.records import RecordStore

_KINDS = {Direction.FORWARD: "rolled-out", Direction.PAUSED: "paused", Direction.BACK: "rolled-back"}


@dataclass(eq=False, repr=False)
class RolloutController(InstanceLoops):
    _events: EventLog
    _records: RecordStore
    _steward: Steward

    _longest_pause: ClassVar[float] = 1

    def _is_needed(self, instance: SignedInstance) -> bool:
        is_moving = any(update.is_moving for update in instance.updates)
        return is_moving and instance.is_home and self._steward.is_in_charge(instance.name)

    async def _reconcile(self, loop: LoopState) -> bool:
        stack = loop.stack
        followers = self._instances[stack].assignment.followers
        _, lost = await self._poll_zones(loop, followers)
        exchange = [loop.statuses.get(zone) for zone in followers if zone not in lost]
        if not all(exchange):
            return False
        copies = [
            copy for each in (self._exchange.own(stack), *filter(None, exchange)) for copy in each.copies
        ]
        instance = self._instances[stack]
        request, old, now = instance.entry, instance.updates, self._clock.now()
        signed, new = self._records.get(Request, request_key(stack)) or request, []
        for update, earlier in zip(old, request.record.earlier, strict=True):
            if update.is_moving and (group := request.record.stack.group(update.group)):
                pace = instance.pace_of(update)
                own = [c for c in copies if c.task.group == group.name]
                # A new steward cannot tell when the last batch ended.
                has_begun = any(copy.task.revision == group.revision for copy in own)
                busy_at = loop.busy_at.get(group.name, math.inf if has_begun else -math.inf)
                failed = signed.record.stack.group(group.name) if update.direction is Direction.BACK else None
                update, is_busy = pacing.advance(
                    update, group, failed or earlier, pace, own, is_rested=now - busy_at >= pace.delay_s
                )
                # The pause runs from when a batch is first seen to be over.
                loop.busy_at[group.name] = math.inf if is_busy else min(now, busy_at)
            new.append(update)
        if tuple(new) != old:
            last = self._records.get(Rollout, rollout_key(stack))
            number = last.record.number + 1 if last and last.record.digest == request.digest else 1
            with suppress(StoreError):
                await self._records.promise(
                    [Rollout(stack, request.record.counter, request.digest, number, tuple(new))]
                )
                for before, after in zip(old, new, strict=True):
                    self._record(stack, request.record.counter, before, after)
                return self._instances[stack].updates != old
        return False

    def _record(self, stack: str, version: int, before: GroupUpdate, after: GroupUpdate) -> None:
        if (before.direction, before.is_over) != (after.direction, after.is_over):
            self._events.record(
                _KINDS[after.direction], f"version {version} of {stack}/{after.group}: {after}", stack
            )
