"""Leads one round for the zone: gathers its updates, merges them, and has the results judged.

It keeps nothing that the next leader would need. Each step can be repeated.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fogorch.learning import calls, judging, models
from fogorch.learning.estimator import network
from fogorch.learning.messages import (
    Candidacy,
    EvaluateRequest,
    LeadRequest,
    Model,
    Phase,
    RoundStatus,
    TrainRequest,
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
from node_agent.estimate.profiles import Profiles
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Scope, Timing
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
    _profiles: Profiles
    _controller: ControllerClient
    _scope: Scope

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

    async def on_lead(self, caller: str, request: LeadRequest) -> Nothing:
        if not self.is_leading:
            self._has_led = False
            self._leading = self._routines.spawn(self._lead(request))
        return Nothing()

    async def _lead(self, request: LeadRequest) -> None:
        self._events.record("leading", f"{self._me} leads round {request.round} in zone {self._zone}")
        if request.alone:
            base = models.pack(self._selector.base)
            await self._conclude(request, await self._gather(request, base, request.remaining_s))
            self._has_led = True
        else:
            self._has_led = await self._lead_for_controller(request)

    async def _lead_for_controller(self, request: LeadRequest) -> bool:
        def is_in(status: RoundStatus | None, phase: Phase) -> bool:
            return status is not None and (status.round, status.phase) == (request.round, phase)

        controller, status = self._controller, await self._controller.check_in(wants_candidate=True)
        if status and is_in(status, Phase.TRAINING) and self._selector.release:
            # The other half is for the way to the controller, or for the next leader if this one dies.
            update = await self._gather(request, self._selector.release.record.model, status.remaining_s / 2)
            status = await controller.call(calls.REPORT, replace(update, profiles=self._profiles.to_share()))
            await self._conclude(request, update)
        while status and is_in(status, Phase.TRAINING):
            await sleep(max(self._timing.retry_s, status.remaining_s / 20))
            status = await controller.check_in(wants_candidate=True)
        if status and is_in(status, Phase.JUDGING) and status.candidate:
            verdicts = await self._evaluate(
                request.learners, EvaluateRequest(request.round, status.candidate, is_global=True)
            )
            status = await controller.call(calls.SEND_VERDICTS, Verdicts(request.round, verdicts))
        return status is not None

    async def _gather(self, request: LeadRequest, base: Model, patience_s: float) -> Update:
        patience_s = min(patience_s, model_transfer.LONGEST_PHASE_S)
        learners = sorted({*request.learners} & {*self._membership.present})
        key, deadline = (request.round, base.checksum), self._clock.now() + patience_s
        current = self._round = Round(network.weights_in(base), learners, key=key, deadline=deadline)
        inviting = self._routines.spawn(self._invite(current, TrainRequest(request.round, base, patience_s)))
        while not current.is_over(self._clock.now(), self._peers.is_present):
            await self._arrived.wait(until=deadline)
        inviting.cancel()
        result, self._round = current.aggregate(self._plugin.merge), None
        dropped = Counter(map(str, result.dropped.values())) + Counter({DropReason.STALE.value: self._stale})
        self._stale = 0
        model = models.pack(result.weights) if current.updates else None
        nodes = len(result.scores.keys() - result.dropped.keys())
        return Update(request.round, base.checksum, result.samples, model, nodes, dropped)

    async def _invite(self, current: Round[Reply], request: TrainRequest) -> None:
        learners = current.invited
        while learners:
            reached = await model_transfer.send_model(self._peers, learners, calls.TRAIN, request)
            learners = [node for node in learners if node not in reached and current.awaits(node)]
            await sleep(self._timing.refill_interval_s)

    async def on_update(self, caller: str, update: Update) -> Nothing:
        reason = self._round.receive(caller, update) if self._round else DropReason.STALE
        if reason is DropReason.STALE:
            self._stale += 1
        elif reason is not DropReason.UNEXPECTED:
            self._arrived.set()
        return Nothing()

    async def _conclude(self, request: LeadRequest, update: Update) -> None:
        model, outcome = None, "no node trained"
        if update.model:
            signed = await self._evaluate(
                request.learners, EvaluateRequest(request.round, update.model, is_global=False)
            )
            verdicts = judging.genuine(
                self._keyring.trust, signed, self._zone, request.round, update.model.checksum
            )
            found = judging.judge(verdicts.values(), update.nodes)
            model = update.model if found.is_accepted else None
            outcome = f"{'a new zone model' if model else 'the zone model stays'}: {found}"
        ended = ZoneRound(
            request.round, request.alone, self._me, update.nodes, update.dropped, outcome, model
        )
        where = f"in zone {self._zone} alone" if request.alone else f"in zone {self._zone}"
        self._events.record("round", f"round {request.round} {where}: {outcome}")
        nodes = [self._me] if self._scope is Scope.NODE else self._membership.present
        await model_transfer.send_model(self._peers, nodes, calls.END_ROUND, ended)

    async def _evaluate(self, learners: Sequence[str], request: EvaluateRequest) -> tuple[Signed, ...]:
        replies = await model_transfer.send_model(self._peers, learners, calls.EVALUATE, request)
        return tuple(verdict for reply in replies.values() for verdict in reply.verdicts[:1])
