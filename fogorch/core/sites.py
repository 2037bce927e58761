"""A node as one group would find it: all that exclusions and scores are computed from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fogorch.core.identity import Identity
from fogorch.core.members import Card
from fogorch.core.resources import Resources
from fogorch.core.stack import Group, Port
from fogorch.core.taints import Taint


@dataclass(frozen=True, slots=True)
class Site:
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

    def after(self, group: Group, need: Resources) -> Site:
        """The site once it runs one more copy."""
        return replace(
            self,
            reserved=self.reserved + need,
            used=self.used + need,
            ports=self.ports + group.ports,
            container_names=self.container_names.union(group.container_names),
            copies=self.copies + 1,
        )


def facts_of(card: Card, identity: Identity) -> dict[str, str]:
    return {
        "node.name": card.node,
        "node.hostname": card.node,
        "node.zone": identity.zone,
        "node.tier": identity.tier,
        "node.platform.arch": card.arch,
        "node.platform.os": card.os,
        **{f"node.labels.{key}": value for key, value in identity.labels.items()},
    }
