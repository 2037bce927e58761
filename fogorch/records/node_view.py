"""A node as one group would find it: all that exclusions and scores are computed from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fogorch.records.bids import Refusal
from fogorch.records.members import NodeRecord
from fogorch.records.taints import Taint
from fogorch.security.identity import Identity
from fogorch.spec.accelerators import Accelerator, Demand, assign
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Constraint, Group, Port

HAS_ACCELERATOR = "node.accelerator"
VARIANT = "node.platform.variant"


@dataclass(frozen=True, slots=True)
class NodeView:
    facts: Mapping[str, str]
    capacity: Resources
    reserved: Resources = field(default_factory=Resources)
    used: Resources = field(default_factory=Resources)
    ports: tuple[Port, ...] = ()
    container_names: frozenset[str] = frozenset()
    copies: int = 0
    """Of this group."""
    images_present: float = 0.0
    """The share of the group's images that need no pull."""
    taints: tuple[Taint, ...] = ()
    """Those that the group has to mind."""
    round_trip_ms: float | None = None
    """To what the group wants to be near. None if that does not count, and infinite if it is out of reach."""
    groups: frozenset[str] = frozenset()
    """Those of the same stack that it runs."""
    accelerators: tuple[Accelerator, ...] = ()
    accelerators_taken: frozenset[str] = frozenset()
    paths_present: float = 0.0
    """The share of the node's paths that the group mounts which exist."""

    def devices_for(self, group: Group) -> list[tuple[Accelerator, ...]] | Demand:
        """For each of the group's demands, or else one that cannot be met."""
        return assign(group.demands, self.accelerators, self.accelerators_taken) if group.demands else []

    def after(self, group: Group, need: Resources) -> NodeView:
        """Returns the view once the node runs one more copy."""
        found = self.devices_for(group)
        devices = () if isinstance(found, Demand) else (device.id for each in found for device in each)
        return replace(
            self,
            reserved=self.reserved + need,
            used=self.used + need,
            ports=self.ports + group.ports,
            container_names=self.container_names.union(group.container_names),
            copies=self.copies + 1,
            accelerators_taken=self.accelerators_taken.union(devices),
        )


def facts_of(node_record: NodeRecord, identity: Identity) -> dict[str, str]:
    return {
        "node.name": node_record.node,
        "node.hostname": node_record.node,
        "node.zone": identity.zone,
        "node.tier": identity.tier,
        "node.platform.arch": node_record.arch,
        "node.platform.os": node_record.os,
        **({VARIANT: node_record.variant} if node_record.variant else {}),
        **({HAS_ACCELERATOR: "yes"} if node_record.accelerators else {}),
        **{f"node.labels.{key}": value for key, value in identity.labels.items()},
    }


def check_facts(facts: Mapping[str, str], constraints: Iterable[Constraint]) -> Refusal | None:
    """As in Swarm, a missing label differs from every value."""
    for constraint in constraints:
        found = facts.get(constraint.key)
        if (found is not None and found.lower() == constraint.canonical) == constraint.negated:
            return Refusal(f"without {constraint}", "not set" if found is None else f"it is {found}")
    return None
