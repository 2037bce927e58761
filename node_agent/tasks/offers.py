"""What a node takes work to need when it bids. That is its estimate, but for a few exceptions.

They are for work that would otherwise not run. A bid that rests on one ranks behind those that do not.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fogorch.learning.arrays import Floats, Mask
from fogorch.learning.estimator.charts import LEVEL_0, MEMORY, amounts_of
from fogorch.learning.estimator.forecasts import Forecast, exactly
from fogorch.learning.estimator.quantiles import CHANCES
from fogorch.learning.estimator.summaries import FIRST_LOOK
from fogorch.learning.profiling import ZONE_VOICE
from fogorch.records.bids import Bid, BidRequest, Caveat, Score
from fogorch.records.node_view import NodeView
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.profiles import Profiles
from node_agent.estimate.reservations import Reservations
from node_agent.estimate.specs import ServiceSpec, Specs
from node_agent.membership.members import Membership
from node_agent.scheduler.exclusions import check_constraints
from node_agent.scheduler.planners import Planners
from node_agent.store.instances import Instances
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
    _instances: Instances
    _planners: Planners
    _specs: Specs
    _profiles: Profiles
    _estimator: Estimator
    _reservations: Reservations

    def usual(self, stack: str, group: Group, replacing: LocalTask | None) -> Offer:
        """Limits stand for a missing chart, unless no node of the zone could ever take the group by them."""
        need, axes = self._reservations.too_large(stack, group)
        if axes.any() and not replacing and self._has_larger_node(group, need, axes):
            axes = np.zeros_like(axes)
        return Offer(
            *self._reservations.offer(stack, group, replacing, axes), Caveat.OVERSIZED if axes.any() else None
        )

    def instead(self, old: Sequence[LocalTask], new: Mapping[Slot, Group]) -> tuple[Resources, Resources]:
        """What is reserved without `old`, and what all of `new` would add to that."""
        return self._reservations.offer_instead(old, new)

    def last_resort(self, asked: BidRequest) -> Offer | None:
        """For one copy of work that does not fit by its estimate, and that would otherwise stay down.

        If it flees from kills, those are certain and this node's peaks are not, so only the present counts.
        If no copy runs and a kill has raised its estimate, it goes by its mean. If it has never run and only
        a few peers speak against it, it goes by its chart, since nothing else could ever correct them.
        """
        stack, group, specs = asked.stack, asked.group, self._specs.of(asked.stack, asked.group)
        if asked.is_fleeing:
            return Offer(self._reservations.declared, iter([group.declared]), Caveat.REFUGE)
        if any(self._profiles.floor_of(spec.names)[MEMORY] for spec in specs):
            caveat, forecasts = Caveat.LAST_COPY, map(self._by_mean, specs)
        elif self._may_be_tried(specs):
            caveat, forecasts = Caveat.TRIAL, map(self._estimator.by_chart, specs)
        else:
            return None
        if asked.shed or self._has_copy(stack, group):
            return None
        return Offer(self._reservations.total, self._reservations.needs(stack, group, forecasts), caveat)

    def on_admitting(self, slot: Slot, score: Score) -> None:
        if Caveat.TRIAL in score.taints:
            self._reservations.on_trial = slot

    def _has_copy(self, stack: str, group: Group) -> bool:
        """A slot of another zone is taken to run there, unless the stack's home has found otherwise."""
        hosts, instance = self._instances.zone_tasks.of(stack), self._instances.get(stack)
        tasks = (task for node in hosts if node in self._membership.present for task in hosts[node])
        if any(task.group == group.name and not task.stopping for task in tasks):
            return True
        if not (instance and instance.takes_part) or group.name in instance.assignment.down:
            return False
        planner = self._planners.of(instance, group)
        return not all(map(planner.has, range(planner.replicas)))

    def _by_mean(self, spec: ServiceSpec) -> Forecast:
        mean = self._profiles.past_of(spec.names).hearsay.stats[:, 0]
        by_chart = self._estimator.by_chart(spec).quantiles @ CHANCES
        return exactly(np.maximum(spec.chart.declared, np.where(np.isnan(mean), by_chart, mean)))

    def _may_be_tried(self, specs: Sequence[ServiceSpec]) -> bool:
        """One at a time, so that each is measured before the next comes."""
        peers = max(self._profiles.peers_of(spec.names.identity).hearsay.services for spec in specs)
        if not 0 < peers <= ZONE_VOICE or any(self._profiles.past_of(s.names).hearsay.samples for s in specs):
            return False
        trials = (subject for subject, spec in self._estimator.held.items() if spec.is_on_trial)
        return all(len(self._estimator.samples_of(subject).series) >= FIRST_LOOK for subject in trials)

    def _has_larger_node(self, group: Group, need: Floats, axes: Mask) -> bool:
        own = amounts_of(self._membership.own.record.capacity)
        others = (self._membership.members[node] for node in self._membership.present)
        sizes = (
            amounts_of(each.record.capacity) for each in others if not check_constraints(each.facts, group)
        )
        return any((need <= _USABLE * size).all() and (size > own)[axes].all() for size in sizes)
