"""Speaks for the zone to the controller, and sees to it that each round has a leader.

The gateway keeps nothing of its own. It elects the node with the most to spare, watches it, and elects the
next if that one dies or cannot reach the controller.
"""

from dataclasses import dataclass

from fogorch.learning import calls
from fogorch.learning.messages import MAX_COUNT, LeadRequest, Phase, RoundStatus, Update
from fogorch.rpc.messages import Nothing
from fogorch.spec.ranking import weight
from node_agent.clock import Clock, sleep
from node_agent.estimate.controller_client import ControllerClient
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.model_selector import ModelSelector
from node_agent.estimate.profiles import Profiles
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.membership.members import Membership
from node_agent.settings import Learning, Scope, Timing
from node_agent.transport.peers import Peers

_PAUSES_BETWEEN_CHECK_INS = 30
_DEADLINE_ALONE_S = 300


@dataclass(eq=False, repr=False)
class Coordinator:
    _timing: Timing
    _clock: Clock
    _membership: Membership
    _peers: Peers
    _sync: AntiEntropy
    _learner: FederatedLearner
    _selector: ModelSelector
    _profiles: Profiles
    _controller: ControllerClient
    _settings: Learning

    def __post_init__(self) -> None:
        self._every_s = self._settings.round_every_s
        self._tried_at = self._clock.now()
        self._failed: set[str] = set()
        """These go last in the next election, whatever they claim to have."""

    async def run(self) -> None:
        scope = self._settings.scope
        while True:
            pause_s = min(_PAUSES_BETWEEN_CHECK_INS * self._timing.retry_s, self._every_s / 4)
            if not self._sync.settled:
                pause_s = 0
            elif scope is Scope.NODE or (self._membership.is_gateway and scope is not Scope.NONE):
                status = await self._controller.check_in() if scope is Scope.FLEET else None
                pause_s = min(pause_s, await self._follow(status) if status else await self._run_alone())
            await self._controller.news.wait(until=self._clock.now() + max(pause_s, self._timing.retry_s))

    async def _follow(self, status: RoundStatus) -> float:
        """Returns how long there is no need to ask again."""
        self._tried_at = self._clock.now()
        if not status.is_due:
            return status.remaining_s / (1 if status.phase is Phase.CLOSED else 20)
        has_learners = await self._elect_and_watch(status.round, status.remaining_s, alone=False)
        if not has_learners and (release := self._selector.release):
            nothing = Update(
                status.round, release.record.model.checksum, nodes=0, profiles=self._profiles.to_share()
            )
            await self._controller.call(calls.REPORT, nothing)
        return 0

    async def _run_alone(self) -> float:
        now, last, release = self._clock.now(), self._selector.last_round, self._selector.release
        is_due = now - max(self._tried_at, self._learner.concluded_at) >= self._every_s
        if is_due and not (release and release.record.pinned):
            self._tried_at = now
            await self._elect_and_watch(
                last.round % MAX_COUNT + 1 if last else 1, min(_DEADLINE_ALONE_S, self._every_s), alone=True
            )
        return self._every_s

    async def _elect_and_watch(self, number: int, remaining_s: float, *, alone: bool) -> bool:
        """False if no node has anything to learn from."""
        nodes = (
            [self._membership.own.record.node]
            if self._settings.scope is Scope.NODE
            else self._membership.present
        )
        found, _ = await self._peers.ask_each(nodes, calls.READ_CANDIDACY, Nothing())
        request = LeadRequest(
            number, alone, tuple(node for node in found if found[node].has_samples), remaining_s
        )

        def priority(node: str) -> tuple[bool, bool, float, int]:
            # One that is leading already was elected by an earlier gateway.
            return (
                node not in self._failed,
                found[node].is_leading,
                round(found[node].spare, 1),
                weight(str(number), node),
            )

        ranked, self._failed = sorted(found, key=priority, reverse=True), set()
        give_up_at = self._clock.now() + 3 * remaining_s + self._timing.settle_s
        for leader in ranked if request.learners else ():
            has_agreed = await self._peers.try_call(leader, calls.LEAD, request)
            if has_agreed and await self._has_led(leader, give_up_at):
                break
            self._failed.add(leader)
            if self._clock.now() >= give_up_at or not (alone or await self._controller.check_in()):
                break
        return bool(request.learners)

    async def _has_led(self, leader: str, give_up_at: float) -> bool:
        pause_s = self._timing.retry_s / 2
        while leader in self._membership.present and self._clock.now() < give_up_at:
            await sleep(pause_s)
            pause_s = min(1.2 * pause_s, self._timing.refill_interval_s)
            state = await self._peers.try_call(leader, calls.READ_CANDIDACY, Nothing())
            if state and not state.is_leading:
                return state.has_led
        return False
