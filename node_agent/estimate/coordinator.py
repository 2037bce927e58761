"""Speaks for the zone to the controller, and sees to it that each round has a leader.

The gateway keeps nothing of its own. It elects the node
with the most to spare, watches it, and elects the next if that one dies or cannot reach the controller.
"""

from fogorch.learning import calls
from fogorch.learning.messages import MAX_COUNT, Brief, Briefing, Phase, Update
from fogorch.rpc.messages import Nothing
from fogorch.spec.ranking import weight
from node_agent.estimate.controller_client import ControllerClient
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.model_selector import ModelSelector
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.membership.knowledge import Knowledge

_PAUSES_BETWEEN_CHECK_INS = 30
_DEADLINE_ALONE_S = 300


class Coordinator:
    def __init__(
        self,
        knowledge: Knowledge,
        sync: AntiEntropy,
        learner: FederatedLearner,
        selector: ModelSelector,
        controller: ControllerClient,
        every_s: float,
    ) -> None:
        self._k = knowledge
        self._sync = sync
        self._learner = learner
        self._selector = selector
        self._controller = controller
        self._every_s = every_s
        self._tried_at = knowledge.clock.now()
        self._failed: set[str] = set()
        """These go last in the next election, whatever they claim to have."""

    async def run(self) -> None:
        k = self._k
        while True:
            pause_s = min(_PAUSES_BETWEEN_CHECK_INS * k.timing.retry_s, self._every_s / 4)
            if not self._sync.settled:
                pause_s = 0
            elif k.membership.is_gateway:
                briefing = await self._controller.attend()
                pause_s = min(pause_s, await self._follow(briefing) if briefing else await self._go_alone())
            await k.clock.wait(self._controller.news, until=k.clock.now() + max(pause_s, k.timing.retry_s))

    async def _follow(self, briefing: Briefing) -> float:
        """Returns how long there is no need to ask again."""
        self._tried_at = self._k.clock.now()
        if not briefing.is_due:
            return briefing.remaining_s / (1 if briefing.phase is Phase.CLOSED else 20)
        if (
            not await self._conduct(briefing.round, briefing.remaining_s, alone=False)
            and self._selector.release
        ):
            await self._controller.call(
                calls.REPORT, Update(briefing.round, self._selector.release.record.model.checksum, nodes=0)
            )
        return 0

    async def _go_alone(self) -> float:
        now, last, release = self._k.clock.now(), self._selector.last_round, self._selector.release
        is_due = now - max(self._tried_at, self._learner.concluded_at) >= self._every_s
        if is_due and not (release and release.record.pinned):
            self._tried_at = now
            await self._conduct(
                last.round % MAX_COUNT + 1 if last else 1, min(_DEADLINE_ALONE_S, self._every_s), alone=True
            )
        return self._every_s

    async def _conduct(self, number: int, remaining_s: float, *, alone: bool) -> bool:
        """False if no node has anything to learn from."""
        k = self._k
        found, _ = await k.ask_each(k.membership.present, calls.READ_CANDIDACY, Nothing())
        brief = Brief(number, alone, tuple(node for node in found if found[node].has_samples), remaining_s)

        def claim(node: str) -> tuple[bool, bool, float, int]:
            # One that is leading already was elected by an earlier gateway.
            return (
                node not in self._failed,
                found[node].is_leading,
                round(found[node].spare, 1),
                weight(str(number), node),
            )

        ranked, self._failed = sorted(found, key=claim, reverse=True), set()
        give_up_at = k.clock.now() + 3 * remaining_s + k.timing.settle_s
        for leader in ranked if brief.learners else ():
            if await k.try_call(leader, calls.LEAD, brief) and await self._outcome(leader, give_up_at):
                break
            self._failed.add(leader)
            if k.clock.now() >= give_up_at or not (alone or await self._controller.attend()):
                break
        return bool(brief.learners)

    async def _outcome(self, leader: str, give_up_at: float) -> bool:
        k, pause_s = self._k, self._k.timing.retry_s / 2
        while leader in k.membership.present and k.clock.now() < give_up_at:
            await k.clock.sleep(pause_s)
            pause_s = min(1.2 * pause_s, k.timing.refill_interval_s)
            state = await k.try_call(leader, calls.READ_CANDIDACY, Nothing())
            if state and not state.is_leading:
                return state.has_led
        return False
