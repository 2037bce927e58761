"""Bids for work, and admits it. Checking and reserving happen with no wait between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from fogorch.learning.plugins import Plugin
from fogorch.records.bids import Bid, BidRequest, Caveat, Refusal, SlotAward
from fogorch.records.node_view import NodeView
from fogorch.records.taints import Effect, Taint, untolerated
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from fogorch.spec.usage import to_usage
from node_agent.detect.memory_demand import MemoryDemand
from node_agent.detect.taint_detector import TaintDetector
from node_agent.membership.members import Membership
from node_agent.monitor.meter import Meter
from node_agent.runtime.engine import Engine
from node_agent.runtime.launches import keys_of
from node_agent.scheduler import agreement, scoring
from node_agent.scheduler.exclusions import check_constraints, check_global, exclusion
from node_agent.store.event_log import EventLog
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.devices import allocate, devices_taken
from node_agent.tasks.obstacles import Obstacles
from node_agent.tasks.offers import Offers
from node_agent.zones.distances import Distances


@dataclass(eq=False, repr=False)
class Admission:
    _me: str
    _plugin: Plugin
    _events: EventLog
    _membership: Membership
    _table: TaskTable
    _offers: Offers
    _engine: Engine
    _meter: Meter
    _demand: MemoryDemand
    _taints: TaintDetector
    _distances: Distances
    _obstacles: Obstacles

    def __post_init__(self) -> None:
        self._paths_present: dict[tuple[str, str], float] = {}
        """By stack and group, as this node found them when it was last asked."""

    @property
    def is_draining(self) -> bool:
        return any(taint.effect is Effect.DRAIN for taint in self._taints.current)

    def meets_constraints(self, group: Group) -> bool:
        return not check_constraints(self._membership.own.facts, group)

    def check_open(self) -> Refusal | None:
        closed = (taint for taint in self._taints.current if taint.effect in (Effect.CLOSED, Effect.DRAIN))
        return next((Refusal(f"with the taint {taint}") for taint in closed), None)

    def own_view(self, stack: str) -> NodeView:
        """Describes this node without its load. That is enough to say whether a group belongs here."""
        return NodeView(
            self._membership.own.facts,
            self._meter.capacity,
            taints=self._taints.current,
            groups=self._table.groups(stack),
            accelerators=self._membership.own.record.accelerators,
        )

    def bid(self, asked: BidRequest, replacing: LocalTask | None = None, *, has_choice: bool = True) -> Bid:
        """Taints keep off only new work that could go elsewhere: not updates, nor work whose data is here."""
        group = asked.group
        refusal = (
            check_constraints(self._membership.own.facts, group)
            or self._obstacles.check(asked)
            or self._check_spare(asked)
        )
        if not refusal and group.everywhere and not replacing:
            refusal = check_global(self.own_view(asked.stack), group)
        if not refusal and not replacing:
            refusal = self._obstacles.check_new(asked.stack, group)
        if refusal:
            return Bid(self._me, refusal=refusal)
        offer = self._offers.usual(asked.stack, group, replacing)
        view = self._view(asked.stack, group, offer.reserved, [replacing] if replacing else [])
        if has_choice and not group.everywhere:
            taints = untolerated(self._taints.current, group.tolerates)
            if asked.is_fleeing:
                taints = [Taint("cpu", Effect.AVOID) if t == Taint("cpu", Effect.FULL) else t for t in taints]
            view = replace(view, taints=tuple(taints))
        if has_choice and (share := self._paths_present.get((asked.stack, group.name))):
            view = replace(view, paths_present=share)
        if has_choice and asked.anchors:
            found = self._distances.round_trip_ms(asked.anchors)
            view = replace(view, round_trip_ms=math.inf if found is None else found)
        bid = offer.marked(scoring.bid(self._me, view, group, offer.needs, asked.slots, self._plugin), view)
        if not (bid.scores or replacing) and (last := self._offers.last_resort(asked)):
            view = replace(view, reserved=last.reserved)
            modest = last.marked(scoring.bid(self._me, view, group, last.needs, 1, self._plugin), view)
            return replace(modest, refusal=bid.refusal) if modest.scores else bid
        return bid

    async def measure(self, asked: BidRequest) -> None:
        """Measures distances and looks for the group's paths, so that the next bid can count them."""
        if asked.anchors:
            await self._distances.learn(asked.anchors)
        runtime, kind = self._engine.runtime, (asked.stack, asked.group.name)
        paths = asked.group.host_paths
        if present := sum([await runtime.has_path(path) for path in paths]):
            self._paths_present[kind] = present / len(paths)
        else:
            self._paths_present.pop(kind, None)

    def admit(self, slot: Slot, attempt: int, group: Group, award: SlotAward | None = None) -> Refusal | None:
        """Takes the slot, or brings the task that holds it up to date."""
        held = self._table.get(slot)
        asked = BidRequest(slot.stack, group)
        if award:
            asked = replace(asked, shed=award.shed, anchors=award.anchors)
        bid = self.bid(asked, held, has_choice=bool(award))
        if not bid.scores:
            if held:
                self._table.annotate(slot, refused_revision=group.revision)
            return bid.refusal
        if award and agreement.is_outbid(bid, award.bids):
            return Refusal("no longer the best")
        present = self._membership.own.record.accelerators
        allocations = allocate({slot: group}, present, self._table, [held] if held else [])
        if allocations is None:
            return Refusal("whose accelerators are in use")
        self._offers.on_admitting(slot, bid.scores[0])
        self._table.take(slot, attempt, group, award.moves if award else 0, allocations[slot])
        if award and award.shed and (local := self._table.get(slot)):
            self._demand.expect(local, award.shed.memory_bytes)
        if held and not held.task.stopping:
            self._events.record("updated", f"{slot} changes in place", slot.stack)
        else:
            self._events.record("admitted", f"{slot}, attempt {attempt}", slot.stack)
            for caveat in (caveat for caveat in Caveat if caveat in bid.scores[0].taints):
                self._events.record(
                    caveat.value, f"{slot} starts on {self._me}, but {caveat.meaning}", slot.stack
                )
        return None

    def fits_instead(self, stack: str, old: Sequence[LocalTask], new: Mapping[Slot, Group]) -> bool:
        """Whether this node could run all of `new`, with the room, ports and names that `old` give up."""
        if any(one.clashes_with(other) for one, other in combinations(new.values(), 2)):
            return False
        leaving = {local.task.slot for local in old}
        staying = (t.task for t in self._table.of(stack) if t.task.slot not in leaving)
        groups = frozenset([*(t.group for t in staying if not t.stopping), *(slot.group for slot in new)])
        reserved, need = self._offers.instead(old, new)
        return not any(
            self._obstacles.check(BidRequest(stack, group))
            or exclusion(replace(self._view(stack, group, reserved, old), groups=groups), group, need)
            for group in new.values()
        )

    def _check_spare(self, asked: BidRequest) -> Refusal | None:
        """Work that is running must not trade one troubled node for another, or for one that lacks its files.

        Work that flees a shortage of memory asks for no CPU, since it is better slow than killed.
        """
        if not (shed := asked.shed):
            return None
        if asked.group.host_paths and self._paths_present.get((asked.stack, asked.group.name), 0) < 1:
            return Refusal("without a path that it mounts")
        load, capacity = to_usage(self._demand.load + shed), to_usage(self._meter.capacity)
        axes = ("memory",) if asked.is_fleeing else ("cpu", "memory")
        if any(load[axis] > self._taints.rules.full_at[axis] * capacity[axis] for axis in axes):
            return Refusal("that it would fill")
        return None

    def _view(
        self, stack: str, group: Group, reserved: Resources, replacing: Sequence[LocalTask]
    ) -> NodeView:
        survey, runtime = self._engine.survey, self._engine.runtime
        replaced = {local.task.slot for local in replacing}
        others = [local for local in self._table if local.task.slot not in replaced]
        tasks = (local.task for local in others)
        own_keys = {key for local in replacing for key in keys_of(local.task.slot, local.group)}
        # A container can outlive its task's old spec by a moment, and holds its ports and name until then.
        # One that only waits for its successor is removed as soon as another of its stack needs them.
        live = (local for local in self._table.of(stack) if not local.task.stopping)
        own_keys.update(key for local in live for key in keys_of(local.task.slot, local.group))
        containers = [container for key, container in survey.containers.items() if key not in own_keys]
        own_ports = [
            *(port for local in replacing for port in local.group.ports),
            *(port for key in own_keys if key in survey.containers for port in survey.containers[key].ports),
        ]
        probed = [port for port in group.ports if not any(map(port.clashes_with, own_ports))]
        images = [runtime.has_image(survey, service.pinned_image) for service in group.services]
        return NodeView(
            self._membership.own.facts,
            self._meter.capacity,
            reserved,
            # The live load includes the task that is being replaced, so it cannot show the room for it.
            used=Resources() if replacing else self._demand.load,
            ports=(
                *(port for local in others for port in local.group.ports),
                *(port for container in containers for port in container.ports),
                *survey.foreign_ports,
                *filter(self._meter.port_in_use, probed),
            ),
            container_names=survey.foreign_names.union(
                (name for local in others for name in local.group.container_names),
                (container.name for container in containers),
            ),
            copies=sum(t.stack == stack and t.group == group.name and not t.stopping for t in tasks),
            images_present=sum(images) / len(images),
            groups=self._table.groups(stack) if group.beside or group.apart else frozenset(),
            accelerators=self._membership.own.record.accelerators,
            accelerators_taken=devices_taken(self._table, but=replaced) if group.demands else frozenset(),
        )
