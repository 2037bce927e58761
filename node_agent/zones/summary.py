"""What a zone says of itself, and what other zones can conclude from that."""

from collections import defaultdict
from collections.abc import Iterable

from fogorch.records.node_view import HAS_ACCELERATOR
from fogorch.records.zones import MANY, MAX_FACTS, Contact, FreeCapacity, ZoneRecord
from fogorch.security.identity import TIERS
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Constraint, Group
from node_agent.membership.members import Membership
from node_agent.store.zone_tasks import ZoneTasks

NAMES = ("node.name", "node.hostname")
_PROTOCOL = "zone.protocol="
_MAX_VALUES = 8
_TOO_MANY_KEYS = f"{MANY}={MANY}"


def record_of(zone: str, membership: Membership, number: int) -> ZoneRecord:
    """The record describes lost nodes too, so that it does not change whenever a node is lost."""
    members, values = membership.members, defaultdict(set)
    for member in members.values():
        for key, value in member.facts.items():
            if key not in NAMES:
                values[key].add(value.lower())
    facts = [
        f"{key}={value}"
        for key in sorted(values, key=lambda key: (key.startswith("node.labels."), key))
        for value in (sorted(values[key]) if len(values[key]) <= _MAX_VALUES else [MANY])
    ]
    facts.insert(0, f"{_PROTOCOL}{min(member.record.protocol for member in members.values())}")
    if len(facts) > MAX_FACTS:
        facts[MAX_FACTS - 1 :] = [_TOO_MANY_KEYS]
    contacts = tuple(Contact(node, membership.address_of(node)) for node in membership.gateways)
    return ZoneRecord(zone, number, contacts, tuple(facts), any(m.identity.signer for m in members.values()))


def free_capacity_of(zone: str, membership: Membership, zone_tasks: ZoneTasks) -> FreeCapacity:
    lists, free = zone_tasks.lists, [[0] * len(tuple(Resources()))]
    for node in membership.alive:
        capacity = membership.members[node].record.capacity
        reserved = lists[node].record.reserved if node in lists else Resources()
        free.append([has - used for has, used in zip(capacity, reserved, strict=True)])
    return FreeCapacity(zone, Resources(*map(max, zip(*free, strict=True))))


def protocol_of(zone_record: ZoneRecord) -> int:
    """The lowest version among the zone's nodes. A gateway of release 0.1.0 states none."""
    stated = (fact.removeprefix(_PROTOCOL) for fact in zone_record.facts if fact.startswith(_PROTOCOL))
    return next((int(number) for number in stated if number.isdecimal()), 0)


def may_suit(zone_record: ZoneRecord, group: Group) -> bool:
    """Returns False only if no node there could run the group, even when idle, or if one is of 0.1.0."""
    has_devices = not group.demands or f"{HAS_ACCELERATOR}=yes" in zone_record.facts
    return protocol_of(zone_record) > 0 and has_devices and may_meet(zone_record, group.constraints)


def may_meet(zone_record: ZoneRecord, constraints: Iterable[Constraint]) -> bool:
    for constraint in constraints:
        key, wanted = constraint.key, f"{constraint.key}={constraint.canonical}"
        known = [fact for fact in zone_record.facts if fact.startswith(f"{key}=")]
        if constraint.negated:
            if known == [wanted] and not key.startswith("node.labels."):
                return False
        elif key not in NAMES and not {wanted, f"{key}={MANY}", _TOO_MANY_KEYS} & {*zone_record.facts}:
            return False
    return True


def lowest_tier(zone_record: ZoneRecord) -> int:
    return next((rank for rank, tier in enumerate(TIERS) if f"node.tier={tier}" in zone_record.facts), 0)
