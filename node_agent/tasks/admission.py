"""Bids for work, and admits it. Checking and reserving happen with no wait between them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import filterfalse

from fogorch.records.bids import Ballot, Bid, Refusal, Tender
from fogorch.records.members import NodeRecord
from fogorch.records.node_view import Site, facts_of
from fogorch.records.taints import AUTOMATIC, Effect, untolerated
from fogorch.records.tasks import Slot
from fogorch.rpc import calls
from fogorch.rpc.messages import Answer
from fogorch.security.grants import lacking
from fogorch.security.identity import Role
from fogorch.spec.accelerators import Demand, assign
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, MountKind
from fogorch.spec.usage import to_usage
from fogorch.spec.versions import PROTOCOL
from node_agent.detect.taint_detector import Taints
from node_agent.estimate.reservations import Reservations
from node_agent.membership.knowledge import Knowledge
from node_agent.monitor.meter import Meter
from node_agent.monitor.monitor import Monitor
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ComposeContainer
from node_agent.runtime.launches import keys_of
from node_agent.scheduler import agreement, scoring
from node_agent.scheduler.exclusions import check_constraints, check_global
from node_agent.task_table.table import Allocation, Holding, Holdings
from node_agent.volumes.manager import Data
from node_agent.volumes.storage import missing, storage_of_slot
from node_agent.zones.distances import Distances

_SHUN_S = 300.0


class Admission:
    def __init__(
        self,
        knowledge: Knowledge,
        holdings: Holdings,
        reservations: Reservations,
        engine: Engine,
        meter: Meter,
        monitor: Monitor,
        taints: Taints,
        distances: Distances,
        data: Data,
    ) -> None:
        self._data = data
        self._distances = distances
        self._k = knowledge
        self._holdings = holdings
        self._reservations = reservations
        self._engine = engine
        self._meter = meter
        self._monitor = monitor
        self._taints = taints
        self._shunned: dict[tuple[str, str], tuple[float, str]] = {}
        self._paths_present: dict[tuple[str, str], float] = {}
        """By stack and group, as this node found them when it was last asked."""
        self._letting_go: set[Slot] = set()
        knowledge.router.add(calls.ASK, self._on_ask)

    @property
    def facts(self) -> dict[str, str]:
        return facts_of(self._node_record, self._k.membership.members[self._k.me].identity)

    @property
    def _node_record(self) -> NodeRecord:
        return self._k.membership.members[self._k.me].record

    @property
    def is_draining(self) -> bool:
        return any(taint.effect is Effect.DRAIN for taint in self._taints.current)

    def check_open(self) -> Refusal | None:
        closed = (taint for taint in self._taints.current if taint.effect in (Effect.CLOSED, Effect.DRAIN))
        return next((Refusal(f"with the taint {taint}") for taint in closed), None)

    def check_global(self, stack: str, group: Group) -> Refusal | None:
        site = Site(
            self.facts,
            self._meter.capacity,
            taints=tuple(self._taints.current),
            groups=self._holdings.groups(stack),
            accelerators=self._node_record.accelerators,
        )
        return check_global(site, group)

    def bid(self, tender: Tender, replacing: Holding | None = None, *, has_choice: bool = True) -> Bid:
        """Taints keep off only new work that could go elsewhere: not updates, nor work whose data is here."""
        group = tender.group
        refusal = (
            check_constraints(self.facts, group) or self._obstacle(tender) or self._check_spare(tender.shed)
        )
        if not refusal and group.everywhere and not replacing:
            refusal = self.check_global(tender.stack, group)
        if not refusal and not replacing:
            refusal = self._check_compose(tender.stack, group)
        if refusal:
            return Bid(self._k.me, refusal=refusal)
        reserved, needs = self._reservations.offer(tender.stack, group, replacing)
        site = self._site(tender.stack, group, reserved, replacing)
        if has_choice and not group.everywhere:
            site = replace(site, taints=tuple(untolerated(self._taints.current, group.tolerates)))
        if has_choice and (share := self._paths_present.get((tender.stack, group.name))):
            site = replace(site, paths_present=share)
        if has_choice and tender.anchors:
            found = self._distances.round_trip_ms(tender.anchors)
            site = replace(site, round_trip_ms=math.inf if found is None else found)
        return scoring.bid(self._k.me, site, group, needs, tender.slots, self._k.plugin)

    async def measure(self, tender: Tender) -> None:
        """Comes before a bid that is to go by distances, and by the paths that exist here."""
        if tender.anchors:
            await self._distances.learn(tender.anchors)
        runtime, kind = self._engine.runtime, (tender.stack, tender.group.name)
        mounts = (mount for service in tender.group.services for mount in service.mounts)
        paths = sorted({m.source for m in mounts if m.kind is MountKind.BIND and not m.is_system_path})
        if present := sum([await runtime.has_path(path) for path in paths]):
            self._paths_present[kind] = present / len(paths)
        else:
            self._paths_present.pop(kind, None)

    def admit(self, slot: Slot, attempt: int, group: Group, ballot: Ballot | None = None) -> Refusal | None:
        """Takes the slot, or brings the task that holds it up to date."""
        held = self._holdings.get(slot)
        tender = (
            Tender(slot.stack, group, shed=ballot.shed, anchors=ballot.anchors)
            if ballot
            else Tender(slot.stack, group)
        )
        bid = self.bid(tender, held, has_choice=bool(ballot))
        if not bid.scores:
            if held:
                self._holdings.note_misfit(slot, group.revision)
            return bid.refusal
        if ballot and agreement.is_outbid(bid, ballot.bids):
            return Refusal("no longer the best")
        allocations = self._allocate(group, held)
        if allocations is None:
            return Refusal("whose accelerators are in use")
        self._holdings.take(slot, attempt, group, ballot.moves if ballot else 0, allocations)
        if held and not held.task.stopping:
            self._k.events.record("updated", f"{slot} changes in place", slot.stack)
        else:
            self._k.events.record("admitted", f"{slot}, attempt {attempt}", slot.stack)
        return None

    def admit_together(self, shapes: Mapping[Slot, Group]) -> None:
        """Updates those of the tasks that fit once they have all let go of their ports and names."""

        def fits(slot: Slot) -> bool:
            return bool(
                self.bid(Tender(slot.stack, shapes[slot]), self._holdings.get(slot), has_choice=False).scores
            )

        self._letting_go = set(shapes)
        while misfits := set(filterfalse(fits, self._letting_go)):
            self._letting_go -= misfits
        for slot in sorted(self._letting_go):
            if held := self._holdings.get(slot):
                self.admit(slot, held.task.attempt, shapes[slot])
        self._letting_go = set()

    def shun(self, holding: Holding, error: str) -> None:
        """Stops bidding for what could not be started here, so that it does not bounce between nodes."""
        if not holding.is_tied:
            now = self._k.clock.now()
            self._shunned = {key: value for key, value in self._shunned.items() if value[0] > now}
            self._shunned[holding.task.stack, holding.group.revision] = (now + _SHUN_S, error)

    async def _on_ask(self, caller: str, tender: Tender) -> Answer:
        await self.measure(tender)
        present, absent = await self._find_data(tender)
        tasks = self._k.bulletin.publish()
        is_news = tasks.record.number > tender.known_tasks and any(
            t.stack == tender.stack for t in tasks.record.tasks
        )
        names = {service.name for service in tender.group.services} if tender.in_place else set()
        copies = (
            h for h in self._holdings.of(tender.stack) if any(s.name in names for s in h.group.services)
        )
        bid = self.bid(tender, next(copies, None), has_choice=not tender.in_place)
        if (present or absent) and not self._data.is_doomed(tender.stack):
            bid = replace(bid, present=present, missing=absent)
        return Answer(bid, (tasks.signed,) if is_news else ())

    async def _find_data(self, tender: Tender) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """What is here of the replica that the tender names, and what is not."""
        if tender.replica is None or self._engine.failure or check_constraints(self.facts, tender.group):
            return (), ()
        runtime, slot = self._engine.runtime, Slot(tender.stack, tender.group.name, tender.replica)
        wanted = storage_of_slot(runtime, slot, tender.group)
        absent = await missing(runtime, slot.stack, slot.replica, wanted)
        uses = {
            runtime.image_volume_name(key, path): f" for {service.name}:{path}"
            for key, service in zip(keys_of(slot, tender.group), tender.group.services, strict=True)
            for path in service.image_volumes
        }
        names = {each: f"{each}{uses.get(each.source, '')}" for each in wanted}
        present = [names[each] for each in wanted if each not in absent]
        present += [f"Compose's {each.service}" for each in self._predecessors(slot.stack, tender.group)]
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

    def _allocate(self, group: Group, held: Holding | None) -> tuple[Allocation, ...] | None:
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

    def _devices_taken(self, but: Holding | None) -> frozenset[str]:
        users = (h for h in self._holdings if h.allocations and h is not but and not h.task.is_finished)
        return frozenset(
            device.id for holding in users for each in holding.allocations for device in each.devices
        )

    def _obstacle(self, tender: Tender) -> Refusal | None:
        """What rules the group out however much room there is."""
        engine, group = self._engine, tender.group
        if self._k.identity.key in self._k.ledger.revoked:
            return Refusal("that has been removed")
        if engine.failure:
            return Refusal("without a working runtime", engine.failure)
        if self._k.journal.failure:
            return Refusal("unable to write to disk", str(self._k.journal.failure))
        if self._k.journal.has_gaps:
            return Refusal("recovering its state")
        if (request := self._k.ledger.requests.get(tender.stack)) and request.record.protocol > PROTOCOL:
            return Refusal("with too old a release of fogorch")
        if self._data.is_doomed(tender.stack):
            return Refusal("still deleting the stack's old data")
        if missing := self._missing_grant(tender.stack, group):
            return Refusal("that may not run it", missing)
        for service in group.services:
            if objection := engine.runtime.objection(service):
                reason = f"unable to run {service.name} with --runtime {engine.runtime.kind}"
                return Refusal(reason, objection, is_unsupported=True)
        external = (volume.engine_name(tender.stack, 0) for volume in group.volumes if volume.external)
        for name in (*tender.volumes, *external):
            if name not in engine.survey.volumes:
                return Refusal(f"without the volume {name}")
        until, error = self._shunned.get((tender.stack, group.revision), (0.0, ""))
        if error and self._k.clock.now() < until:
            return Refusal("that could not start it", error)
        return None

    def _missing_grant(self, stack: str, group: Group) -> str:
        """Each host checks for itself, so that a provider gains nothing by a stolen node."""
        request = self._k.ledger.requests.get(stack)
        if not request or request.author.role is not Role.PROVIDER:
            return ""
        owner, signed = request.author.name, (*request.record.stack.groups, *request.record.earlier)
        asked = [each for each in signed if each.revision == group.revision]  # Or else this is a preview.
        return lacking(owner, asked, self._k.grants_of(owner), runtime=self._engine.runtime.kind)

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

    def _site(self, stack: str, group: Group, reserved: Resources, replacing: Holding | None) -> Site:
        survey, runtime = self._engine.survey, self._engine.runtime
        others = [holding for holding in self._holdings if holding is not replacing]
        tasks = (holding.task for holding in others)
        keeping = [holding.group for holding in others if holding.task.slot not in self._letting_go]
        own_keys = {*keys_of(replacing.task.slot, replacing.group)} if replacing else set()
        # A container can outlive its task's old shape by a moment, and holds its ports and name until then.
        # One that only waits for its successor is removed as soon as another of its stack needs them.
        live = (holding for holding in self._holdings.of(stack) if not holding.task.stopping)
        own_keys.update(key for holding in live for key in keys_of(holding.task.slot, holding.group))
        containers = [container for key, container in survey.containers.items() if key not in own_keys]
        own_ports = [
            *(replacing.group.ports if replacing else ()),
            *(port for key in own_keys if key in survey.containers for port in survey.containers[key].ports),
        ]
        probed = [port for port in group.ports if not any(map(port.clashes_with, own_ports))]
        images = [runtime.has_image(survey, service.pinned_image) for service in group.services]
        return Site(
            self.facts,
            self._meter.capacity,
            reserved,
            # The live load includes the task that is being replaced, so it cannot show the room for it.
            used=Resources() if replacing else self._monitor.used,
            ports=(
                *(port for shape in keeping for port in shape.ports),
                *(port for container in containers for port in container.ports),
                *survey.foreign_ports,
                *filter(self._meter.port_in_use, probed),
            ),
            container_names=survey.foreign_names.union(
                (name for shape in keeping for name in shape.container_names),
                (container.name for container in containers),
            ),
            copies=sum(t.stack == stack and t.group == group.name and not t.stopping for t in tasks),
            images_present=sum(images) / len(images),
            groups=self._holdings.groups(stack) if group.beside or group.apart else frozenset(),
            accelerators=self._node_record.accelerators,
            accelerators_taken=self._devices_taken(replacing) if group.demands else frozenset(),
        )
