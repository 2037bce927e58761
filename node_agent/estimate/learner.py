"""What every node does in a round: it trains when a leader asks, and judges the result."""

import asyncio
from contextlib import suppress

from fogorch.learning import calls, models
from fogorch.learning.arrays import Arrays
from fogorch.learning.drift import Drift
from fogorch.learning.estimator import training
from fogorch.learning.messages import TrainRequest, Trial, Update, Verdict, Verdicts, ZoneRound
from fogorch.rpc.messages import Nothing
from node_agent.estimate import model_transfer
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.load_detector import LoadDetector
from node_agent.estimate.model_selector import GLOBAL, ZONE, ModelSelector
from node_agent.membership.knowledge import Knowledge
from node_agent.worker import WorkerError


class FederatedLearner:
    """Samples stay here. What leaves is weights, a count of samples, and two losses for each trial."""

    def __init__(
        self, knowledge: Knowledge, estimator: Estimator, load_detector: LoadDetector, selector: ModelSelector
    ) -> None:
        self.concluded_at = knowledge.clock.now()
        self._k = knowledge
        self._estimator = estimator
        self._load_detector = load_detector
        self._selector = selector
        self._drift = Drift()
        self._base: Arrays | None = None
        self._update: Update | None = None
        self._studying: asyncio.Task[None] | None = None
        knowledge.router.add(calls.TEACH, self._on_teach)
        knowledge.router.add(calls.JUDGE, self._on_judge)
        knowledge.router.add(calls.CONCLUDE, self._on_conclude)

    @property
    def samples(self) -> int:
        return sum(training.count_known(life.series) for life in self._estimator.lives())

    async def _on_teach(self, caller: str, request: TrainRequest) -> Nothing:
        self._base = self._selector.unpack(request.base)
        if self._studying:
            self._studying.cancel()
        self._studying = self._k.routines.spawn(self._study(caller, request, self._base))
        return Nothing()

    async def _study(self, leader: str, request: TrainRequest, base: Arrays) -> None:
        """A leader that takes over gets the update that was made for the last one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(request.remaining_s, model_transfer.LONGEST_PHASE_S)):
                if not self._update or (self._update.round, self._update.base) != (
                    request.round,
                    request.base.checksum,
                ):
                    self._update = await self._train(request, base)
                while not await model_transfer.send_model(self._k, [leader], calls.CONTRIBUTE, self._update):
                    await self._k.clock.sleep(self._k.timing.refill_interval_s)

    async def _train(self, request: TrainRequest, base: Arrays) -> Update:
        k, nothing = self._k, Update(request.round, request.base.checksum)
        if not self._load_detector.is_willing or not (lives := self._estimator.lives()):
            return nothing
        work = training.training_input(
            base, self._drift.lean_for(request.round, base), lives, k.rng.getrandbits(32)
        )
        try:
            weights, held_back = await self._load_detector.train(work)
        except WorkerError as error:
            k.events.record("training-failed", str(error))
            return nothing
        self._drift.note(request.round, base, weights)
        self._selector.hold_back(held_back)
        return Update(request.round, request.base.checksum, self.samples, models.pack(weights))

    async def _on_judge(self, caller: str, trial: Trial) -> Verdicts:
        k, selector = self._k, self._selector
        old = selector.weights.get(GLOBAL) if trial.is_global else selector.weights.get(ZONE, self._base)
        before, after = selector.loss_of(old) if old else None, selector.loss_of(selector.unpack(trial.model))
        if before is None or after is None:
            return Verdicts(trial.round)
        verdict = Verdict(trial.round, trial.model.checksum, before, after)
        return Verdicts(trial.round, (k.trust.sign(verdict, k.credentials),))

    async def _on_conclude(self, caller: str, ended: ZoneRound) -> Nothing:
        self._selector.conclude(ended)
        self.concluded_at = self._k.clock.now()
        return Nothing()
