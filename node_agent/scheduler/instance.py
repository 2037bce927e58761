"""Which of a stack's slots are this zone's, and where that is which they want to be near."""

from fogorch.records.assignments import SlotAssignment, ZoneAssignment, assignment_key
from fogorch.records.bids import MAX_ANCHORS
from fogorch.records.bindings import Binding, Stage
from fogorch.records.node_view import check_facts, facts_of
from fogorch.records.requests import Request
from fogorch.records.rollouts import rollout_key, seat_of
from fogorch.security.signing import Signed
from fogorch.spec.stack import Group
from node_agent.membership.members import Membership
from node_agent.store.instances import Instances

_PLACES = ("node.zone", "node.tier", "node.name", "node.hostname")


class Instance:
    """As the record store has it at this moment."""

    def __init__(self, instances: Instances, request: Request) -> None:
        self._instances, self.request, stack = instances, request, request.stack.name
        self.is_home = request.home == instances.zone
        zones = [request.home] if self.is_home else [request.home, instances.zone]
        self._entries = [instances.entries.get(assignment_key(stack, zone)) for zone in zones]
        found = [
            entry.record if entry else ZoneAssignment(stack, zone)
            for entry, zone in zip(self._entries, zones, strict=True)
        ]
        self.assignment, self.own = found[0], found[-1]
        """The home's, and this zone's. At home they are the same."""

    @property
    def takes_part(self) -> bool:
        return self.is_home or self._instances.zone in self.assignment.followers

    @property
    def bindings(self) -> list[Binding]:
        return [entry.record for entry in self._instances.bindings_of(self.request.stack.name).values()]

    @property
    def is_shared(self) -> bool:
        """Whether another zone may have a part in it."""
        return bool(self.assignment.followers) or any(
            b.zone not in ("", self._instances.zone) for b in self.bindings
        )

    @property
    def grounds(self) -> tuple[Signed, ...]:
        rollout = self._instances.entries.get(rollout_key(self.request.stack.name))
        return tuple(entry.signed for entry in (*self._entries, rollout) if entry)

    def may_update(self, group: Group, node: str, replica: int) -> bool:
        updates = self._instances.updates_of(self.request.stack.name)
        return all(u.is_over or seat_of(node, replica) in u.cleared for u in updates if u.group == group.name)

    def slot_zone(self, group: Group, replica: int) -> SlotAssignment:
        slot = (group.name, replica)
        own = self.own.by_slot.get(slot) if self.assignment.standby == self._instances.zone else None
        return own or self.assignment.by_slot.get(slot) or SlotAssignment(*slot, self.request.home)

    def zone_of(self, group: Group, replica: int) -> str:
        if not group.claims:
            return self.slot_zone(group, replica).zone
        bindings = self._instances.bindings_for(self.request.stack.name, group.claims, replica)
        zones = (entry.record.zone for entry in bindings if entry.record.stage is not Stage.RELEASED)
        origin = self.request.origin_of(group.name, replica)
        return next(zones, "") or (origin.zone if origin else self.request.home)

    def has(self, group: Group, replica: int) -> bool:
        return self.takes_part if group.everywhere else self.zone_of(group, replica) == self._instances.zone

    def may_keep(self, group: Group, replica: int) -> bool:
        return self.has(group, replica) or self.slot_zone(group, replica).former == self._instances.zone

    def may_bind_elsewhere(self, group: Group, membership: Membership) -> bool:
        """New data waits for a home that the user has named, unless the file says where else it belongs."""
        if not group.claims or not self._instances.other_zones:
            return False
        if not self.request.is_home_named or group.chooses_zone:
            return True
        places = [constraint for constraint in group.constraints if constraint.key in _PLACES]
        return all(check_facts(facts_of(m.record, m.identity), places) for m in membership.members.values())

    def awaits_zone(self, group: Group, replica: int) -> bool:
        """Whether the slot is the home's only because zones have yet to be compared for it."""
        is_open = group.chooses_zone and not group.claims and bool(self._instances.other_zones)
        return is_open and self.is_home and (group.name, replica) not in self.assignment.by_slot

    def anchors(self, group: Group, membership: Membership) -> tuple[str, ...]:
        """Empty if the group wants to be near nothing, or near something that is nowhere yet."""
        near, stack = group.near, self.request.stack
        if not near or near.address:
            return (near.address,) if near else ()
        nodes, target = [near.node], stack.group_of(near.service)
        if target:
            hosts = sorted(self._instances.zone_tasks.of(stack.name).items())
            nodes = [n for n, tasks in hosts if any(t.group == target.name and not t.stopping for t in tasks)]
        here = [
            membership.members[node].record.address
            for node in nodes
            if node in membership.present or (not target and node in membership.members)
        ]
        elsewhere = self.assignment.anchors.get(group.name)
        return tuple(dict.fromkeys([*here, *(elsewhere.addresses if elsewhere else ())]))[:MAX_ANCHORS]
