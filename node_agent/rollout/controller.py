"""A stack's steward at home takes its updates forward, or back.

All that it has decided is in the stack's rollout, so the next steward carries on from there. Each side of a
partition paces the copies that it sees. A copy that comes back after the update is over changes at once.
"""

import math
from contextlib import suppress

from fogorch.errors import StoreError
from fogorch.records.assignments import PlacedTask
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import Direction, GroupUpdate, Rollout, rollout_key
from node_agent.rollout import pacing
from node_agent.scheduler.loops import InstanceLoops, LoopState
from node_agent.store.instances import SignedInstance

_KINDS = {Direction.FORWARD: "rolled-out", Direction.PAUSED: "paused", Direction.BACK: "rolled-back"}


class RolloutController(InstanceLoops):
    _longest_pause = 1

    def _is_needed(self, instance: SignedInstance) -> bool:
        is_moving = any(update.is_moving for update in instance.updates)
        return is_moving and instance.is_home and self._steward.is_in_charge(instance.name)

    async def _reconcile(self, loop: LoopState) -> bool:
        stack = loop.stack
        followers = self._instances[stack].assignment.followers
        _, lost = await self._poll_zones(loop, followers)
        awaited = [zone for zone in followers if zone not in lost]
        if not all(zone in loop.statuses for zone in awaited):
            return False
        statuses = (self._exchange.own(stack), *(loop.statuses[zone] for zone in awaited))
        copies = [copy for status in statuses for copy in status.copies]
        instance = self._instances[stack]
        old, version, digest = instance.updates, instance.request.counter, instance.entry.digest
        new = tuple(self._advance(loop, instance, update, copies) for update in old)
        if new != old:
            last = self._records.get(Rollout, rollout_key(stack))
            number = last.record.number + 1 if last and last.record.digest == digest else 1
            with suppress(StoreError):
                await self._records.promise([Rollout(stack, version, digest, number, new)])
                for before, after in zip(old, new, strict=True):
                    if (before.direction, before.is_over) != (after.direction, after.is_over):
                        message = f"version {version} of {stack}/{after.group}: {after}"
                        self._events.record(_KINDS[after.direction], message, stack)
                return self._instances[stack].updates != old
        return False

    def _advance(
        self, loop: LoopState, instance: SignedInstance, update: GroupUpdate, copies: list[PlacedTask]
    ) -> GroupUpdate:
        group, replaced = instance.stack.group(update.group), instance.request.earlier_of(update.group)
        if not (update.is_moving and group and replaced):
            return update
        if update.direction is Direction.BACK:
            signed = self._records.get(Request, request_key(instance.name)) or instance.entry
            replaced = signed.record.stack.group(group.name) or replaced
        now, pace = self._clock.now(), instance.pace_of(update)
        own = [copy for copy in copies if copy.task.group == group.name]
        # A new steward cannot tell when the last batch ended.
        has_begun = any(copy.task.revision == group.revision for copy in own)
        busy_at = loop.busy_at.get(group.name, math.inf if has_begun else -math.inf)
        is_rested = now - busy_at >= pace.delay_s
        update, is_busy = pacing.advance(update, group, replaced, pace, own, is_rested=is_rested)
        # The pause runs from when a batch is first seen to be over.
        loop.busy_at[group.name] = math.inf if is_busy else min(now, busy_at)
        return update
