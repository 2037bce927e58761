"""Leads one round for the zone: gathers its updates, merges them, and has the results judged.

It keeps nothing that the next leader would need. Each step can be repeated.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from fogorch.errors import ProtocolError
from fogorch.learning import aggregation, calls, judging, models
from fogorch.learning.aggregation import OUTLIER, STALE, Contribution
from fogorch.learning.arrays import Arrays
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
from fogorch.rpc.messages import Nothing
from fogorch.security.signing import Signed
from node_agent.clock import Wakeup
from node_agent.estimate import model_transfer
from node_agent.estimate.controller_client import ControllerClient
from node_agent.estimate.learner import FederatedLearner
from node_agent.estimate.load_detector import LoadDetector
from node_agent.estimate.model_selector import ModelSelector
from node_agent.membership.knowledge import Knowledge

_LATE = "no update in time"


@dataclass(slots=True)
class _Gathering:
    request: TrainRequest
    base: Arrays
    awaited: set[str]
    contributions: dict[str, Contribution] = field(default_factory=dict)


class ZoneLeader:
    def __init__(
        self,
        knowledge: Knowledge,
        learner: FederatedLearner,
        load_detector: LoadDetector,
        selector: ModelSelector,
        controller: ControllerClient,
    ) -> None:
        self._k = knowledge
        self._learner = learner
        self._load_detector = load_detector
        self._selector = selector
        self._controller = controller
        self._leading: asyncio.Task[None] | None = None
        self._has_led = False
        self._gathering: _Gathering | None = None
        self._dropped: Counter[str] = Counter()
        self._arrived = Wakeup()
        knowledge.router.add(calls.READ_CANDIDACY, self._on_read_candidacy)
        knowledge.router.add(calls.LEAD, self._on_lead)
        knowledge.router.add(calls.CONTRIBUTE, self._on_contribute)
        knowledge.membership.on_change.append(lambda *_: self._arrived.set())

    @property
    def is_leading(self) -> bool:
        return self._leading is not None and not self._leading.done()

    async def _on_read_candidacy(self, caller: str, _: Nothing) -> Candidacy:
        can_learn = self._load_detector.is_willing and self._learner.samples > 0
        return Candidacy(self._load_detector.spare, can_learn, self.is_leading, self._has_led)

    async def _on_lead(self, caller: str, brief: Brief) -> Nothing:
        if not self.is_leading:
            self._has_led = False
            self._leading = self._k.routines.spawn(self._lead(brief))
        return Nothing()

    async def _lead(self, brief: Brief) -> None:
        self._k.events.record(
            "leading", f"{self._k.me} leads round {brief.round} in zone {self._k.identity.zone}"
        )
        if brief.alone:
            base = models.pack(self._selector.base)
            await self._conclude(brief, await self._gather(brief, base, brief.remaining_s))
            self._has_led = True
        else:
            self._has_led = await self._lead_for_controller(brief)

    async def _lead_for_controller(self, brief: Brief) -> bool:
        def is_in(briefing: Briefing | None, phase: Phase) -> bool:
            return briefing is not None and (briefing.round, briefing.phase) == (brief.round, phase)

        k, controller, briefing = (
            self._k,
            self._controller,
            await self._controller.attend(wants_candidate=True),
        )
        if briefing and is_in(briefing, Phase.TRAINING) and self._selector.release:
            # The other half is for the way to the controller, or for the next leader if this one dies.
            update = await self._gather(brief, self._selector.release.record.model, briefing.remaining_s / 2)
            briefing = await controller.call(calls.REPORT, update)
            await self._conclude(brief, update)
        while briefing and is_in(briefing, Phase.TRAINING):
            await k.clock.sleep(max(k.timing.retry_s, briefing.remaining_s / 20))
            briefing = await controller.attend(wants_candidate=True)
        if briefing and is_in(briefing, Phase.JUDGING) and briefing.candidate:
            verdicts = await self._try(brief.learners, Trial(brief.round, briefing.candidate, is_global=True))
            briefing = await controller.call(calls.VOTE, Verdicts(brief.round, verdicts))
        return briefing is not None

    async def _gather(self, brief: Brief, base: Model, patience_s: float) -> Update:
        k, patience_s = self._k, min(patience_s, model_transfer.LONGEST_PHASE_S)
        deadline, learners = k.clock.now() + patience_s, sorted({*brief.learners} & {*k.membership.present})
        gathering = self._gathering = _Gathering(
            TrainRequest(brief.round, base, patience_s), self._selector.unpack(base), {*learners}
        )
        teaching = k.routines.spawn(self._teach(learners, gathering))
        while k.clock.now() < deadline and not gathering.awaited.isdisjoint(k.membership.present):
            await k.clock.wait(self._arrived, until=deadline)
        teaching.cancel()
        self._gathering = None
        dropped, self._dropped = self._dropped + Counter({_LATE: len(gathering.awaited)}), Counter()
        if not gathering.contributions:
            return Update(brief.round, base.checksum, nodes=0, dropped=dropped)
        merged = k.plugin.merge(gathering.base, gathering.contributions)
        nodes = len(gathering.contributions) - len(merged.outliers)
        dropped += Counter({OUTLIER: len(merged.outliers)})
        return Update(brief.round, base.checksum, merged.samples, models.pack(merged.weights), nodes, dropped)

    async def _teach(self, learners: Sequence[str], gathering: _Gathering) -> None:
        while learners:
            reached = await model_transfer.send_model(self._k, learners, calls.TEACH, gathering.request)
            learners = [node for node in learners if node not in reached and node in gathering.awaited]
            await self._k.clock.sleep(self._k.timing.refill_interval_s)

    async def _on_contribute(self, caller: str, update: Update) -> Nothing:
        gathering = self._gathering
        if not gathering or (update.round, update.base) != (
            gathering.request.round,
            gathering.request.base.checksum,
        ):
            self._dropped[STALE] += 1
        elif caller in gathering.awaited:
            gathering.awaited.remove(caller)
            self._arrived.set()
            try:
                if contribution := aggregation.contribution_of(update, gathering.base):
                    gathering.contributions[caller] = contribution
            except ProtocolError as error:
                self._dropped[str(error)] += 1
        return Nothing()

    async def _conclude(self, brief: Brief, update: Update) -> None:
        k, model, outcome = self._k, None, "no node trained"
        if update.model:
            signed = await self._try(brief.learners, Trial(brief.round, update.model, is_global=False))
            verdicts = judging.genuine(k.trust, signed, k.identity.zone, brief.round, update.model.checksum)
            found = judging.judge(verdicts.values(), update.nodes)
            model = update.model if found.is_accepted else None
            outcome = f"{'a new zone model' if model else 'the zone model stays'}: {found.reason}"
        ended = ZoneRound(brief.round, brief.alone, k.me, update.nodes, update.dropped, outcome, model)
        k.events.record(
            "round", f"round {brief.round} in zone {k.identity.zone}{' alone' * brief.alone}: {outcome}"
        )
        await model_transfer.send_model(k, k.membership.present, calls.CONCLUDE, ended)

    async def _try(self, learners: Sequence[str], trial: Trial) -> tuple[Signed, ...]:
        replies = await model_transfer.send_model(self._k, learners, calls.JUDGE, trial)
        return tuple(verdict for reply in replies.values() for verdict in reply.verdicts[:1])
