"""`models`: how learning stands on each node."""

from fogorch.learning import calls
from fogorch.learning.reports import LearnerInfo, LearnerReport
from fogorch.rpc.messages import Nothing
from node_agent.estimate.leader import ZoneLeader
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.model_selector import ModelSelector
from node_agent.membership.knowledge import Knowledge


class LearnerReporter:
    def __init__(
        self, knowledge: Knowledge, learner: FederatedLearner, leader: ZoneLeader, selector: ModelSelector
    ) -> None:
        self._k = knowledge
        self._learner = learner
        self._leader = leader
        self._selector = selector
        knowledge.for_zone.add(calls.LIST_LEARNERS, self._on_list_learners)
        knowledge.router.add(calls.READ_LEARNER, self._on_read_learner)

    async def _on_list_learners(self, caller: str, _: Nothing) -> LearnerReport:
        k = self._k
        found, silent = await k.ask_each(k.membership.members, calls.READ_LEARNER, Nothing())
        return LearnerReport(tuple(found.values()), silent)

    async def _on_read_learner(self, caller: str, _: Nothing) -> LearnerInfo:
        k, selector = self._k, self._selector
        version = selector.release.record.number if selector.release else 0
        state = (selector.uses, selector.losses, version, self._leader.is_leading, selector.last_round)
        return LearnerInfo(k.me, k.identity.zone, self._learner.samples, *state)
