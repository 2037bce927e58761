"""Leads one round for the zone: gathers its updates, merges them, and has the results judged.

It keeps nothing that the next leader would need. Each step can be repeated.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fogorch.learning import calls, judging, models
from fogorch.learning.messages import (
    Brief,
    Briefing,
    Candidacy,
    Model,
    Phase,
    TrainRequest,
    Trial,
    Update,
    Verdicts,
    ZoneRound,
)
from fogorch.learning.plugins import Plugin
from fogorch.learning.reasons import DropReason
from fogorch.learning.rounds import Reply, Round
from fogorch.rpc.messages import Nothing
from fogorch.security.signing import Signed
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.estimate import model_transfer
from node_agent.estimate.controller_client import ControllerClient
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.load_detector import LoadDetector
from node_agent.estimate.model_selector import ModelSelector
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.store.keyring import Keyring
from node_agent.transport.peers import Peers


@dataclass(eq=False, repr=False)
class ZoneLeader:
    _me: str
    _zone: str
    _keyring: Keyring
    _timing: Timing
    _plugin: Plugin
    _clock: Clock
    _routines: Routines
    _events: EventLog
    _membership: Membership
    _peers: Peers
    _learner: FederatedLearner
    _load_detector: LoadDetector
    _selector: ModelSelector
    _controller: ControllerClient

    def __post_init__(self) -> None:
        self._leading: asyncio.Task[None] | None = None
        self._has_led = False
        self._round: Round[Reply] | None = None
        self._stale = 0
        """Updates for no open round, which are reported with the next one."""
        self._arrived = Wakeup()

    @property
    def is_leading(self) -> bool:
        return self._leading is not None and not self._leading.done()

    def on_member(self, *_: object) -> None:
        self._arrived.set()

    async def on_read_candidacy(self, caller: str, _: Nothing) -> Candidacy:
        can_learn = self._load_detector.is_willing and self._learner.samples > 0
        return Candidacy(self._load_detector.spare, can_learn, self.is_leading, self._has_led)

    async def on_lead(self, caller: str, brief: Brief) -> Nothing:
        if not self.is_leading:
            self._has_led = False
            self._leading = self._routines.spawn(self._lead(brief))
        return Nothing()

    async def _lead(self, brief: Brief) -> None:
        self._events.record("leading", f"{self._me} leads round {brief.round} in zone {self._zone}")
        if brief.alone:
            base = models.pack(self._selector.base)
            await self._conclude(brief, await self._gather(brief, base, brief.remaining_s))
            self._has_led = True
        else:
            self._has_led = await self._lead_for_controller(brief)

    async def _lead_for_controller(self, brief: Brief) -> bool:
        def is_in(briefing: Briefing | None, phase: Phase) -> bool:
            return briefing is not None and (briefing.round, briefing.phase) == (brief.round, phase)

        controller, briefing = self._controller, await self._controller.attend(wants_candidate=True)
        if briefing and is_in(briefing, Phase.TRAINING) and self._selector.release:
            # The other half is for the way to the controller, or for the next leader if this one dies.
            update = await self._gather(brief, self._selector.release.record.model, briefing.remaining_s / 2)
            briefing = await controller.call(calls.REPORT, update)
            await self._conclude(brief, update)
        while briefing and is_in(briefing, Phase.TRAINING):
            await sleep(max(self._timing.retry_s, briefing.remaining_s / 20))
            briefing = await controller.attend(wants_candidate=True)
        if briefing and is_in(briefing, Phase.JUDGING) and briefing.candidate:
            verdicts = await self._try(brief.learners, Trial(brief.round, briefing.candidate, is_global=True))
            briefing = await controller.call(calls.VOTE, Verdicts(brief.round, verdicts))
        return briefing is not None

    async def _gather(self, brief: Brief, base: Model, patience_s: float) -> Update:
        patience_s = min(patience_s, model_transfer.LONGEST_PHASE_S)
        learners = sorted({*brief.learners} & {*self._membership.present})
        key, deadline = (brief.round, base.checksum), self._clock.now() + patience_s
        current = self._round = Round(self._selector.unpack(base), learners, key=key, deadline=deadline)
        inviting = self._routines.spawn(self._invite(current, TrainRequest(brief.round, base, patience_s)))
        while not current.is_over(self._clock.now(), self._peers.is_present):
            await self._arrived.wait(until=deadline)
        inviting.cancel()
        result, self._round = current.aggregate(self._plugin.merge), None
        dropped = Counter(map(str, result.dropped.values())) + Counter({DropReason.STALE.value: self._stale})
        self._stale = 0
        model = models.pack(result.weights) if current.updates else None
        nodes = len(result.scores.keys() - result.dropped.keys())
        return Update(brief.round, base.checksum, result.samples, model, nodes, dropped)

    async def _invite(self, current: Round[Reply], request: TrainRequest) -> None:
        learners = current.invited
        while learners:
            reached = await model_transfer.send_model(self._peers, learners, calls.TEACH, request)
            learners = [node for node in learners if node not in reached and current.awaits(node)]
            await sleep(self._timing.refill_interval_s)

    async def on_contribute(self, caller: str, update: Update) -> Nothing:
        reason = self._round.receive(caller, update) if self._round else DropReason.STALE
        if reason is DropReason.STALE:
            self._stale += 1
        elif reason is not DropReason.UNEXPECTED:
            self._arrived.set()
        return Nothing()

    async def _conclude(self, brief: Brief, update: Update) -> None:
        model, outcome = None, "no node trained"
        if update.model:
            signed = await self._try(brief.learners, Trial(brief.round, update.model, is_global=False))
            verdicts = judging.genuine(
                self._keyring.trust, signed, self._zone, brief.round, update.model.checksum
            )
            found = judging.judge(verdicts.values(), update.nodes)
            model = update.model if found.is_accepted else None
            outcome = f"{'a new zone model' if model else 'the zone model stays'}: {found}"
        ended = ZoneRound(brief.round, brief.alone, self._me, update.nodes, update.dropped, outcome, model)
        self._events.record(
            "round", f"round {brief.round} in zone {self._zone}{' alone' * brief.alone}: {outcome}"
        )
        await model_transfer.send_model(self._peers, self._membership.present, calls.CONCLUDE, ended)

    async def _try(self, learners: Sequence[str], trial: Trial) -> tuple[Signed, ...]:
        replies = await model_transfer.send_model(self._peers, learners, calls.JUDGE, trial)
        return tuple(verdict for reply in replies.values() for verdict in reply.verdicts[:1])
