"""`models`: the state of learning on each node."""

from dataclasses import dataclass

from fogorch.learning import calls
from fogorch.learning.reports import LearnerInfo, LearnerReport
from fogorch.rpc.messages import Nothing
from node_agent.estimate.calibrator import Calibrator
from node_agent.estimate.leader import ZoneLeader
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.model_selector import ModelSelector
from node_agent.transport.peers import Peers


@dataclass(eq=False, repr=False)
class LearnerReporter:
    _me: str
    _zone: str
    _peers: Peers
    _learner: FederatedLearner
    _leader: ZoneLeader
    _selector: ModelSelector
    _calibrator: Calibrator

    async def on_list_learners(self, caller: str, _: Nothing) -> LearnerReport:
        found, silent = await self._peers.ask_each(self._peers.members, calls.READ_LEARNER, Nothing())
        return LearnerReport(tuple(found.values()), silent)

    async def on_read_learner(self, caller: str, _: Nothing) -> LearnerInfo:
        selector = self._selector
        version = selector.release.record.number if selector.release else 0
        state = (selector.uses, selector.losses, version, self._leader.is_leading, selector.last_round)
        return LearnerInfo(self._me, self._zone, self._learner.samples, *state, self._calibrator.info)
