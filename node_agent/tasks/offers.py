"""What a node takes work to need when it bids. That is its estimate, but for a few exceptions.

They are for work that would otherwise not run. A bid that rests on one ranks behind those that do not.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import LEVEL_0, MEMORY, amounts_of
from fogorch.learning.estimator.forecasts import exactly
from fogorch.records.bids import Bid, BidRequest, Caveat, Score
from fogorch.records.node_view import NodeView
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.estimate.profiles import Profiles
from node_agent.estimate.reservations import Reservations
from node_agent.estimate.specs import Specs
from node_agent.membership.members import Membership
from node_agent.scheduler.exclusions import check_constraints
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.task_table.table import LocalTask

_SIZE = 4.0
_USABLE = 0.9
"""The share of another node that is taken to be left by its own programs."""


class Offer(NamedTuple):
    """`needs` is what each further copy adds to `reserved`."""

    reserved: Resources
    needs: Iterator[Resources]
    caveat: Caveat | None = None

    def marked(self, bid: Bid, view: NodeView) -> Bid:
        """Among bids with a caveat, the node with the most free memory wins."""
        if not self.caveat:
            return bid
        free = view.capacity.memory_bytes - max(view.reserved.memory_bytes, view.used.memory_bytes)
        size = round(_SIZE * math.log2(1 + max(0, free) / LEVEL_0[MEMORY]), 3)
        return replace(
            bid,
            scores=tuple(
                Score({**s.terms, "size": size}, (*s.taints, self.caveat.value)) for s in bid.scores
            ),
        )


@dataclass(eq=False, repr=False)
class Offers:
    _membership: Membership
    _zone_tasks: ZoneTasks
    _specs: Specs
    _profiles: Profiles
    _reservations: Reservations

    def usual(self, stack: str, group: Group, replacing: LocalTask | None) -> Offer:
        """Limits stand for a missing chart, unless no node of the zone could ever take the group by them."""
        need = self._reservations.too_large(stack, group)
        is_oversized = need is not None and (bool(replacing) or not self._has_larger_node(group, need))
        found = self._reservations.offer(stack, group, replacing, by_limits=not is_oversized)
        return Offer(*found, Caveat.OVERSIZED if is_oversized else None)

    def last_resort(self, asked: BidRequest) -> Offer | None:
        """For one copy of work that does not fit by its estimate, and that would otherwise stay down.

        If it flees from kills, those are certain and this node's peaks are not, so only the present counts.
        If a kill has raised its estimate and no copy of it runs, it goes by its mean.
        """
        stack, group, specs = asked.stack, asked.group, self._specs.of(asked.stack, asked.group)
        if asked.is_fleeing:
            return Offer(self._reservations.declared, iter([group.declared]), Caveat.REFUGE)
        if not any(self._profiles.floor_of(spec.names).any() for spec in specs):
            return None
        hosts = self._zone_tasks.of(stack)
        tasks = (task for node in hosts if node in self._membership.present for task in hosts[node])
        if any(task.group == group.name and not task.stopping for task in tasks):
            return None
        means = (
            np.fmax(s.chart.declared, self._profiles.past_of(s.names).hearsay.stats[:, 0]) for s in specs
        )
        needs = self._reservations.needs(stack, group, map(exactly, means))
        return Offer(self._reservations.total, needs, Caveat.LAST_COPY)

    def _has_larger_node(self, group: Group, need: Floats) -> bool:
        own = amounts_of(self._membership.own.record.capacity)
        others = (self._membership.members[node] for node in self._membership.present)
        sizes = (
            amounts_of(each.record.capacity) for each in others if not check_constraints(each.facts, group)
        )
        return any(
            (need <= _USABLE * size).all()
            and (size > own)[need > _USABLE * own].all()
            and (size != own).any()
            for size in sizes
        )
