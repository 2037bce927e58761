"""A stack's steward at home gives hosts their turns in an update, and sums their verdicts up.

It promises the pace among the hosts that it can reach, and needs no majority. It keeps nothing that hosts
have not published, so the next steward carries on. A turn is a call to one host, for the ticket that this
host shows now: one that arrives late or twice does nothing, and no other zone hears of it.

A zone that has lost the home gives turns to its own hosts, but only for a spec that has been decided on.
"""

import asyncio
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from fogorch.errors import FogorchError, StoreError
from fogorch.records.rollouts import Direction, GroupUpdate, Rollout, Turn, rollout_key
from fogorch.records.tasks import UpdateStage
from fogorch.rpc import calls
from fogorch.spec.stack import Group
from node_agent.membership.members import Membership
from node_agent.rollout.pacing import GroupRollout, Hosted, Reach
from node_agent.scheduler.loops import InstanceLoops, LoopState
from node_agent.store.instances import SignedInstance
from node_agent.zones.client import ZoneClient

_KINDS = {Direction.FORWARD: "rolled-out", Direction.PAUSED: "paused", Direction.BACK: "rolled-back"}


@dataclass(slots=True)
class _Batches:
    """What a steward has seen of the changes to one spec."""

    revision: str = ""
    seen_at: float = 0.0
    changed: set[tuple[str, int]] = field(default_factory=set)
    ended_at: float = -math.inf
    """When the last batch was first seen to be over. It is infinite while one is under way."""
    given_at: dict[Turn, float] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class RolloutController(InstanceLoops):
    _membership: Membership
    _zone_client: ZoneClient

    _longest_pause = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batches: dict[tuple[str, str], _Batches] = defaultdict(_Batches)
        self._watched: dict[str, set[str]] = {}
        """By stack, the zones in which a copy is changing. Only these are asked at every turn."""

    def _is_needed(self, instance: SignedInstance) -> bool:
        stack, view = instance.name, self._exchange.view(instance.name)
        if not self._steward.is_in_charge(stack) or not (instance.is_home or instance.home in view.lost):
            return False
        if self._watched.get(stack):
            return True
        if instance.is_home and any(update.is_moving or update.is_provisional for update in instance.updates):
            return True
        here = (task for tasks in instance.tasks.values() for task in tasks)
        afar = (
            copy.task for zone, last in view.statuses.items() if zone not in view.lost for copy in last.copies
        )
        return any(task.pending and task.pending.stage is UpdateStage.READY for task in chain(here, afar))

    def _close(self, stack: str) -> None:
        self._watched.pop(stack, None)
        groups = {group.name for group in self._instances[stack].stack.groups}
        for key in [key for key in self._batches if key[0] == stack and key[1] not in groups]:
            del self._batches[key]

    async def _reconcile(self, loop: LoopState) -> bool:
        stack, view = loop.stack, self._exchange.view(loop.stack)
        await self._exchange.poll(stack, sorted(self._watched.get(stack, set()) - {self._zone}))
        instance = self._instances[stack]
        if instance.is_home and not all(map(view.has_asked, instance.assignment.followers)):
            return False
        hosted = self._hosted(instance)
        rollouts = [self._rollout(instance, group, hosted) for group in instance.stack.groups]
        if instance.is_home and await self._decide(instance, rollouts):
            return True
        if not instance.is_current:
            return True
        rollouts = [each for each in rollouts if instance.is_home or _is_decided(each.update)]
        turns = [turn for rollout in rollouts for turn in self._turns(stack, rollout)]
        self._watched[stack] = {copy.zone for rollout in rollouts for copy in rollout.busy.values()}
        self._watched[stack].update(zone for zone, _ in turns)
        if any(await asyncio.gather(*(self._give(zone, turn) for zone, turn in turns))):
            loop.changed.set()
        return False

    def _hosted(self, instance: SignedInstance) -> list[Hosted]:
        view, statuses = self._exchange.view(instance.name), {self._zone: self._exchange.own(instance.name)}
        if instance.is_home:
            statuses |= {zone: last for zone, last in view.statuses.items() if zone not in view.lost}
        return [Hosted(zone, copy.node, copy.task) for zone in statuses for copy in statuses[zone].copies]

    def _rollout(self, instance: SignedInstance, group: Group, hosted: list[Hosted]) -> GroupRollout:
        if self._batches[instance.name, group.name].revision != group.revision:
            self._batches[instance.name, group.name] = _Batches(group.revision, self._clock.now())
        update, batches = instance.update_of(group.name), self._batches[instance.name, group.name]
        now, timing = self._clock.now(), self._timing
        # A host that does not take its turn is passed over, as is a zone that is silent for so long.
        given = {turn for turn, at in batches.given_at.items() if now - at < timing.zone_grace_s}
        is_overdue = now - max(batches.seen_at, batches.ended_at) >= timing.absence_s
        pace = instance.pace_of(update)
        return GroupRollout(instance.request, group, update, pace, hosted, given, is_overdue)

    async def _decide(self, instance: SignedInstance, rollouts: list[GroupRollout]) -> bool:
        """Returns whether there was anything to decide. No turn is given until that has been stored."""
        stack, reach, old = instance.name, self._reach(instance), instance.updates
        decided = {rollout.group.name: rollout.decide(reach) for rollout in rollouts}
        if (new := tuple(decided.get(update.group, update) for update in old)) == old:
            return False
        version, digest = instance.request.counter, instance.entry.digest
        last = self._records.get(Rollout, rollout_key(stack))
        number = last.record.number + 1 if last and last.record.digest == digest else 1
        rollout = Rollout(stack, version, digest, number, new)
        try:
            await self._records.promise([rollout])
        except StoreError:  # It follows from the hosts' verdicts, so any steward can find it again.
            self._records.add(self._records.sign(rollout))
        for before, after in zip(old, new, strict=True) if self._instances[stack].updates == new else ():
            if before.direction is not after.direction or after.is_over > before.is_over:
                message = f"version {version} of {stack}/{after.group}: {after}"
                self._events.record(_KINDS[after.direction], message, stack)
        return True

    def _reach(self, instance: SignedInstance) -> Reach:
        view, members = self._exchange.view(instance.name), self._membership
        return Reach(
            has_asked_all=view.silent_since.keys() <= view.lost,
            has_own_zone=2 * len(members.present) >= len(members.members),
            has_other_zones=2 * len(view.lost) < 1 + len(instance.assignment.followers),
        )

    def _turns(self, stack: str, rollout: GroupRollout) -> list[tuple[str, Turn]]:
        """Returns the turns that are due, and those that have been given but may not have arrived."""
        batches, now = self._batches[stack, rollout.group.name], self._clock.now()
        # A copy may also have changed under another steward, and then nobody knows when.
        is_changing = rollout.busy or not rollout.changed <= batches.changed
        batches.ended_at = math.inf if rollout.busy else now if is_changing else min(now, batches.ended_at)
        batches.changed |= rollout.changed
        repeated = [(copy.zone, turn) for copy in rollout.busy.values() if (turn := rollout.turn_of(copy))]
        is_pausing = rollout.pace.delay_s and now - batches.ended_at < rollout.pace.delay_s
        if is_pausing or self._membership.flaps.may_be_behind(now):
            return repeated
        due = rollout.next_turns(self._exchange.view(stack).silent_since, batches.given_at)
        batches.given_at |= {turn: now for _, turn in due}
        return [*repeated, *due]

    async def _give(self, zone: str, turn: Turn) -> bool:
        with suppress(FogorchError):
            await self._zone_client.call(zone, calls.GIVE_TURN, turn)
            return True
        return False


def _is_decided(update: GroupUpdate) -> bool:
    return update.is_over or update.direction is Direction.BACK
