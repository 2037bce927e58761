"""Bids for work, and admits it. Checking and reserving happen with no wait between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import filterfalse

from fogorch.learning.plugins import Plugin
from fogorch.records.bids import Bid, BidRequest, Refusal, SlotAward
from fogorch.records.members import NodeRecord
from fogorch.records.node_view import NodeView, facts_of
from fogorch.records.taints import AUTOMATIC, Effect, untolerated
from fogorch.records.tasks import Slot
from fogorch.rpc.messages import Answer
from fogorch.security.grants import lacking
from fogorch.security.identity import Role
from fogorch.spec.accelerators import Demand, assign
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, MountKind
from fogorch.spec.usage import to_usage
from fogorch.spec.versions import PROTOCOL
from node_agent.clock import Clock
from node_agent.detect.taint_detector import TaintDetector
from node_agent.estimate.reservations import Reservations
from node_agent.membership.members import Membership
from node_agent.monitor.meter import Meter
from node_agent.monitor.monitor import Monitor
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ComposeContainer
from node_agent.runtime.launches import keys_of
from node_agent.scheduler import agreement, scoring
from node_agent.scheduler.exclusions import check_constraints, check_global
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import Allocation, LocalTask, TaskTable
from node_agent.volumes.manager import VolumeManager
from node_agent.volumes.storage import missing, storage_of_slot
from node_agent.zones.distances import Distances

_SHUN_S = 300.0


@dataclass(eq=False, repr=False)
class Admission:
    _me: str
    _keyring: Keyring
    _plugin: Plugin
    _clock: Clock
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _publisher: StatusPublisher
    _table: TaskTable
    _reservations: Reservations
    _engine: Engine
    _meter: Meter
    _monitor: Monitor
    _taints: TaintDetector
    _distances: Distances
    _data: VolumeManager

    def __post_init__(self) -> None:
        self._shunned: dict[tuple[str, str], tuple[float, str]] = {}
        self._paths_present: dict[tuple[str, str], float] = {}
        """By stack and group, as this node found them when it was last asked."""
        self._letting_go: set[Slot] = set()

    @property
    def facts(self) -> dict[str, str]:
        return facts_of(self._node_record, self._membership.members[self._me].identity)

    @property
    def _node_record(self) -> NodeRecord:
        return self._membership.members[self._me].record

    @property
    def is_draining(self) -> bool:
        return any(taint.effect is Effect.DRAIN for taint in self._taints.current)

    def check_open(self) -> Refusal | None:
        closed = (taint for taint in self._taints.current if taint.effect in (Effect.CLOSED, Effect.DRAIN))
        return next((Refusal(f"with the taint {taint}") for taint in closed), None)

    def check_global(self, stack: str, group: Group) -> Refusal | None:
        view = NodeView(
            self.facts,
            self._meter.capacity,
            taints=tuple(self._taints.current),
            groups=self._table.groups(stack),
            accelerators=self._node_record.accelerators,
        )
        return check_global(view, group)

    def bid(
        self, bid_request: BidRequest, replacing: LocalTask | None = None, *, has_choice: bool = True
    ) -> Bid:
        """Taints keep off only new work that could go elsewhere: not updates, nor work whose data is here."""
        group = bid_request.group
        refusal = (
            check_constraints(self.facts, group)
            or self._obstacle(bid_request)
            or self._check_spare(bid_request.shed)
        )
        if not refusal and group.everywhere and not replacing:
            refusal = self.check_global(bid_request.stack, group)
        if not refusal and not replacing:
            refusal = self._check_compose(bid_request.stack, group)
        if refusal:
            return Bid(self._me, refusal=refusal)
        reserved, needs = self._reservations.offer(bid_request.stack, group, replacing)
        view = self._view(bid_request.stack, group, reserved, replacing)
        if has_choice and not group.everywhere:
            view = replace(view, taints=tuple(untolerated(self._taints.current, group.tolerates)))
        if has_choice and (share := self._paths_present.get((bid_request.stack, group.name))):
            view = replace(view, paths_present=share)
        if has_choice and bid_request.anchors:
            found = self._distances.round_trip_ms(bid_request.anchors)
            view = replace(view, round_trip_ms=math.inf if found is None else found)
        return scoring.bid(self._me, view, group, needs, bid_request.slots, self._plugin)

    async def measure(self, bid_request: BidRequest) -> None:
        """Comes before a bid that is to go by distances, and by the paths that exist here."""
        if bid_request.anchors:
            await self._distances.learn(bid_request.anchors)
        runtime, kind = self._engine.runtime, (bid_request.stack, bid_request.group.name)
        mounts = (mount for service in bid_request.group.services for mount in service.mounts)
        paths = sorted({m.source for m in mounts if m.kind is MountKind.BIND and not m.is_system_path})
        if present := sum([await runtime.has_path(path) for path in paths]):
            self._paths_present[kind] = present / len(paths)
        else:
            self._paths_present.pop(kind, None)

    def admit(
        self, slot: Slot, attempt: int, group: Group, slot_award: SlotAward | None = None
    ) -> Refusal | None:
        """Takes the slot, or brings the task that holds it up to date."""
        held = self._table.get(slot)
        bid_request = (
            BidRequest(slot.stack, group, shed=slot_award.shed, anchors=slot_award.anchors)
            if slot_award
            else BidRequest(slot.stack, group)
        )
        bid = self.bid(bid_request, held, has_choice=bool(slot_award))
        if not bid.scores:
            if held:
                self._table.note_refusal(slot, group.revision)
            return bid.refusal
        if slot_award and agreement.is_outbid(bid, slot_award.bids):
            return Refusal("no longer the best")
        allocations = self._allocate(group, held)
        if allocations is None:
            return Refusal("whose accelerators are in use")
        self._table.take(slot, attempt, group, slot_award.moves if slot_award else 0, allocations)
        if held and not held.task.stopping:
            self._events.record("updated", f"{slot} changes in place", slot.stack)
        else:
            self._events.record("admitted", f"{slot}, attempt {attempt}", slot.stack)
        return None

    def admit_together(self, specs: Mapping[Slot, Group]) -> None:
        """Updates those of the tasks that fit once they have all let go of their ports and names."""

        def fits(slot: Slot) -> bool:
            return bool(
                self.bid(BidRequest(slot.stack, specs[slot]), self._table.get(slot), has_choice=False).scores
            )

        self._letting_go = set(specs)
        while refused := set(filterfalse(fits, self._letting_go)):
            self._letting_go -= refused
        for slot in sorted(self._letting_go):
            if held := self._table.get(slot):
                self.admit(slot, held.task.attempt, specs[slot])
        self._letting_go = set()

    def back_off(self, local: LocalTask, error: str) -> None:
        """Stops bidding for what could not be started here, so that it does not bounce between nodes."""
        if not local.is_tied:
            now = self._clock.now()
            self._shunned = {key: value for key, value in self._shunned.items() if value[0] > now}
            self._shunned[local.task.stack, local.group.revision] = (now + _SHUN_S, error)

    async def on_ask(self, caller: str, bid_request: BidRequest) -> Answer:
        await self.measure(bid_request)
        present, absent = await self._find_data(bid_request)
        tasks = self._publisher.publish()
        is_news = tasks.record.number > bid_request.known_tasks and any(
            t.stack == bid_request.stack for t in tasks.record.tasks
        )
        names = {service.name for service in bid_request.group.services} if bid_request.in_place else set()
        copies = (
            h for h in self._table.of(bid_request.stack) if any(s.name in names for s in h.group.services)
        )
        bid = self.bid(bid_request, next(copies, None), has_choice=not bid_request.in_place)
        if (present or absent) and not self._data.awaits_purge(bid_request.stack):
            bid = replace(bid, present=present, missing=absent)
        return Answer(bid, (tasks.signed,) if is_news else ())

    async def _find_data(self, bid_request: BidRequest) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What is here of the replica that the bid request names, and what is not."""
        if (
            bid_request.replica is None
            or self._engine.failure
            or check_constraints(self.facts, bid_request.group)
        ):
            return (), ()
        runtime, slot = (
            self._engine.runtime,
            Slot(bid_request.stack, bid_request.group.name, bid_request.replica),
        )
        wanted = storage_of_slot(runtime, slot, bid_request.group)
        absent = await missing(runtime, slot.stack, slot.replica, wanted)
        uses = {
            runtime.image_volume_name(key, path): f" for {service.name}:{path}"
            for key, service in zip(keys_of(slot, bid_request.group), bid_request.group.services, strict=True)
            for path in service.image_volumes
        }
        names = {each: f"{each}{uses.get(each.source, '')}" for each in wanted}
        present = [names[each] for each in wanted if each not in absent]
        present += [f"Compose's {each.service}" for each in self._predecessors(slot.stack, bid_request.group)]
        return tuple(present), tuple(names[each] for each in absent)

    def _predecessors(self, stack: str, group: Group) -> list[ComposeContainer]:
        """Of its services with data, in a Compose project of the stack's name."""
        keepers = {service.name for service in group.services if service.keeps_data}
        return [c for c in self._engine.survey.of_compose if c.project == stack and c.service in keepers]

    def _check_compose(self, stack: str, group: Group) -> Refusal | None:
        """Both would write to the same volumes, and the data of one with no name would be left behind."""
        found = self._predecessors(stack, group)
        if not found:
            return None
        unnamed = " and ".join(f"{each.service}:{path}" for each in found for path in each.unnamed)
        first = f"copy {unnamed} into a named volume, and then " if unnamed else ""
        return Refusal(
            f"where Docker Compose still has {found[0].service} ({first}run `docker compose down`)"
        )

    def _allocate(self, group: Group, held: LocalTask | None) -> tuple[Allocation, ...] | None:
        """A service that asks for the same as before keeps its devices, since its container may stay."""
        if not group.demands:
            return ()
        taken, kept = self._devices_taken(held), {}
        for service in held.group.services if held else ():
            devices = held.devices_of(service.name) if held else ()
            is_same = any(
                (s.name, s.accelerators) == (service.name, service.accelerators) for s in group.services
            )
            if is_same and all(
                d.id not in taken and d in self._node_record.accelerators for each in devices for d in each
            ):
                kept[service.name] = devices
        taken |= {device.id for devices in kept.values() for each in devices for device in each}
        demands = [demand for s in group.services if s.name not in kept for demand in s.accelerators]
        found = assign(demands, self._node_record.accelerators, taken)
        if isinstance(found, Demand):
            return None
        chosen = (kept.get(s.name) or [found.pop(0) for _ in s.accelerators] for s in group.services)
        return tuple(Allocation(devices) for each in chosen for devices in each)

    def _devices_taken(self, but: LocalTask | None) -> frozenset[str]:
        users = (h for h in self._table if h.allocations and h is not but and not h.task.is_finished)
        return frozenset(
            device.id for local in users for each in local.allocations for device in each.devices
        )

    def _obstacle(self, bid_request: BidRequest) -> Refusal | None:
        """What rules the group out however much room there is."""
        engine, group = self._engine, bid_request.group
        if self._keyring.identity.key in self._records.revoked:
            return Refusal("that has been removed")
        if engine.failure:
            return Refusal("without a working runtime", engine.failure)
        if self._buffer.failure:
            return Refusal("unable to write to disk", str(self._buffer.failure))
        if self._buffer.has_gaps:
            return Refusal("recovering its state")
        if (
            request := self._instances.requests.get(bid_request.stack)
        ) and request.record.protocol > PROTOCOL:
            return Refusal("with too old a release of fogorch")
        if self._data.awaits_purge(bid_request.stack):
            return Refusal("still deleting the stack's old data")
        if missing := self._missing_grant(bid_request.stack, group):
            return Refusal("that may not run it", missing)
        for service in group.services:
            if objection := engine.runtime.objection(service):
                reason = f"unable to run {service.name} with --runtime {engine.runtime.kind}"
                return Refusal(reason, objection, is_unsupported=True)
        external = (volume.engine_name(bid_request.stack, 0) for volume in group.volumes if volume.external)
        for name in (*bid_request.volumes, *external):
            if name not in engine.survey.volumes:
                return Refusal(f"without the volume {name}")
        until, error = self._shunned.get((bid_request.stack, group.revision), (0.0, ""))
        if error and self._clock.now() < until:
            return Refusal("that could not start it", error)
        return None

    def _missing_grant(self, stack: str, group: Group) -> str:
        """Each host checks for itself, so that a provider gains nothing by a stolen node."""
        request = self._instances.requests.get(stack)
        if not request or request.author.role is not Role.PROVIDER:
            return ""
        owner, signed = request.author.name, (*request.record.stack.groups, *request.record.earlier)
        asked = [each for each in signed if each.revision == group.revision]  # Or else this is a preview.
        return lacking(owner, asked, self._records.grants_of(owner), runtime=self._engine.runtime.kind)

    def _check_spare(self, shed: Resources | None) -> Refusal | None:
        """Work that is running must not trade one troubled node for another."""
        if not shed:
            return None
        if any(taint.name in AUTOMATIC and taint.name != "disk" for taint in self._taints.current):
            return Refusal("too busy to relieve another")
        load, capacity = to_usage(self._monitor.used + shed), to_usage(self._meter.capacity)
        if any(load[axis] > self._taints.rules.full_at[axis] * capacity[axis] for axis in ("cpu", "memory")):
            return Refusal("that it would fill")
        return None

    def _view(self, stack: str, group: Group, reserved: Resources, replacing: LocalTask | None) -> NodeView:
        survey, runtime = self._engine.survey, self._engine.runtime
        others = [local for local in self._table if local is not replacing]
        tasks = (local.task for local in others)
        keeping = [local.group for local in others if local.task.slot not in self._letting_go]
        own_keys = {*keys_of(replacing.task.slot, replacing.group)} if replacing else set()
        # A container can outlive its task's old spec by a moment, and holds its ports and name until then.
        # One that only waits for its successor is removed as soon as another of its stack needs them.
        live = (local for local in self._table.of(stack) if not local.task.stopping)
        own_keys.update(key for local in live for key in keys_of(local.task.slot, local.group))
        containers = [container for key, container in survey.containers.items() if key not in own_keys]
        own_ports = [
            *(replacing.group.ports if replacing else ()),
            *(port for key in own_keys if key in survey.containers for port in survey.containers[key].ports),
        ]
        probed = [port for port in group.ports if not any(map(port.clashes_with, own_ports))]
        images = [runtime.has_image(survey, service.pinned_image) for service in group.services]
        return NodeView(
            self.facts,
            self._meter.capacity,
            reserved,
            # The live load includes the task that is being replaced, so it cannot show the room for it.
            used=Resources() if replacing else self._monitor.used,
            ports=(
                *(port for spec in keeping for port in spec.ports),
                *(port for container in containers for port in container.ports),
                *survey.foreign_ports,
                *filter(self._meter.port_in_use, probed),
            ),
            container_names=survey.foreign_names.union(
                (name for spec in keeping for name in spec.container_names),
                (container.name for container in containers),
            ),
            copies=sum(t.stack == stack and t.group == group.name and not t.stopping for t in tasks),
            images_present=sum(images) / len(images),
            groups=self._table.groups(stack) if group.beside or group.apart else frozenset(),
            accelerators=self._node_record.accelerators,
            accelerators_taken=self._devices_taken(replacing) if group.demands else frozenset(),
        )
