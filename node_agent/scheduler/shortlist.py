"""Whom to ask first in a large zone."""

from collections.abc import Sequence

from fogorch.records.bids import BidRequest
from fogorch.records.members import Liveness
from fogorch.records.node_view import NodeView, facts_of
from fogorch.records.taints import untolerated
from fogorch.spec.ranking import weight
from fogorch.spec.resources import Resources
from node_agent.gossip.loads import Loads
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler import scoring
from node_agent.scheduler.exclusions import check_company, check_constraints

BEST = 8
AT_RANDOM = 8


def shortlist(k: Knowledge, loads: Loads, bid_request: BidRequest, candidates: Sequence[str]) -> list[str]:
    """The most promising by gossip, at least one for each slot, and some that it may have misjudged.

    Gossip does not say who is near what, so for such work it is everyone.
    """
    best, group = max(BEST, bid_request.slots), bid_request.group
    if len(candidates) <= best + AT_RANDOM or bid_request.anchors:
        return list(candidates)
    hosts = k.records.tasks_of(bid_request.stack)

    def promise(node: str) -> tuple[bool, int, float, int]:
        member, published = k.membership.members[node], k.records.task_lists.get(node)
        view = NodeView(
            facts_of(member.record, member.identity),
            member.record.capacity,
            reserved=published.record.reserved if published else Resources(),
            used=loads.of(node) or Resources(),
            copies=sum(task.group == group.name for task in hosts.get(node, ())),
        )
        is_eligible = (
            member.state is Liveness.ALIVE
            and not check_constraints(view.facts, group)
            and not check_company([task.group for task in hosts.get(node, ())], group)
            and (view.reserved + group.declared).fits_within(view.capacity)
        )
        purity = -len(untolerated(published.record.taints, group.tolerates)) if published else 0
        # Coarse, so that stewards with the same view do not all pick the same few.
        return (
            is_eligible,
            purity,
            round(scoring.score(view, group, k.plugin).total, 1),
            weight(bid_request.stack, node),
        )

    ranked = sorted(candidates, key=promise, reverse=True)
    return ranked[:best] + k.rng.sample(ranked[best:], AT_RANDOM)
