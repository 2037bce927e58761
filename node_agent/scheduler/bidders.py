"""Asks the nodes of this zone for bids, and chooses whom to ask first in a large one."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

from fogorch.learning.plugins import Plugin
from fogorch.records.bids import Bid, BidRequest, Refusal
from fogorch.records.members import Liveness
from fogorch.records.node_view import NodeView
from fogorch.records.taints import untolerated
from fogorch.rpc import calls
from fogorch.rpc.messages import Answer
from fogorch.spec.ranking import weight
from fogorch.spec.resources import Resources
from node_agent.gossip.loads import Loads
from node_agent.membership.members import Membership
from node_agent.scheduler import scoring
from node_agent.scheduler.exclusions import check_affinity, check_constraints
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers

BEST = 8
AT_RANDOM = 8
_SILENT = Refusal("not answering")
_ABSENT = {
    Liveness.SUSPECT: _SILENT,
    Liveness.AWAY: Refusal("stopped for now"),
    Liveness.LOST: Refusal("down or cut off"),
}


@dataclass(eq=False, repr=False)
class Bidders:
    _plugin: Plugin
    _rng: Random
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _loads: Loads

    def shortlist(self, asked: BidRequest, candidates: Sequence[str]) -> list[str]:
        """Returns the nodes that look best by gossip, at least one for each slot, and a few at random.

        Gossip does not say which node is near what, so work with anchors asks every node.
        """
        best, group = max(BEST, asked.slots), asked.group
        if len(candidates) <= best + AT_RANDOM or asked.anchors:
            return list(candidates)
        zone_tasks = self._records.instances.zone_tasks
        hosts = zone_tasks.of(asked.stack)

        def priority(node: str) -> tuple[bool, int, float, int]:
            member, published = self._membership.members[node], zone_tasks.lists.get(node)
            view = NodeView(
                member.facts,
                member.record.capacity,
                reserved=published.record.reserved if published else Resources(),
                used=self._loads.of(node) or Resources(),
                copies=sum(task.group == group.name for task in hosts.get(node, ())),
            )
            is_eligible = (
                member.state is Liveness.ALIVE
                and not check_constraints(view.facts, group)
                and not check_affinity([task.group for task in hosts.get(node, ())], group)
                and (view.reserved + group.declared).fits_within(view.capacity)
            )
            purity = -len(untolerated(published.record.taints, group.tolerates)) if published else 0
            # Coarse, so that stewards with the same view do not all pick the same few.
            score = round(scoring.score(view, group, self._plugin).total, 1)
            return is_eligible, purity, score, weight(asked.stack, node)

        ranked = sorted(candidates, key=priority, reverse=True)
        return ranked[:best] + self._rng.sample(ranked[best:], AT_RANDOM)

    async def ask(self, asked: BidRequest, nodes: Iterable[str], *, patient: bool = False) -> list[Bid]:
        async def ask_one(node: str) -> Bid:
            if absence := _ABSENT.get(self._membership.state_of(node)):
                return Bid(node, refusal=absence)
            instance = self._records.instances.get(asked.stack)
            if instance and instance.request.protocol > self._membership.members[node].record.protocol:
                return Bid(node, refusal=Refusal("with too old a release of fogorch"))
            known = self._records.instances.zone_tasks.lists.get(node)
            question = replace(asked, known_tasks=known.record.number if known else 0)
            answer = await self._peers.try_call(node, calls.ASK, question, patient=patient)
            return self.accept_answer(node, answer)

        return await asyncio.gather(*map(ask_one, nodes))

    def accept_answer(self, node: str, answer: Answer | None) -> Bid:
        if not answer or answer.bid.node != node:
            return Bid(node, refusal=_SILENT)
        self._records.receive(answer.records, node)
        return answer.bid
